"""Members, calls, messages and futures, from threads."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import laneway
from rig import SHORT, echo, until


def test_members_know_themselves_and_each_other(ps, trainer, to_ps):
    assert (ps.role, ps.rank, to_ps.role, to_ps.rank, to_ps.id) == ("ps", 0, "ps", 0, ps.id)
    assert {to_ps} == {trainer.peer_by_id(ps.id), *trainer.peers("ps")}
    assert to_ps != "ps"
    assert "ps-0" in repr(ps)


def test_a_member_is_found_only_once_it_is_ready_and_events_follow_it(dev, trainer):
    ps, events = dev.join("ps-0", ready=False), trainer.events()
    kinds = (event.kind for event in events if event.peer.id == ps.id and event.kind not in ("up", "down"))
    with pytest.raises(laneway.Timeout, match="ps-0"):
        trainer.peer("ps", 0, timeout=SHORT)
    ps.ready()
    assert next(kinds) == "ready"
    to_ps = trainer.peer("ps", 0)
    ps.drain().result()
    assert next(kinds) == "draining"
    assert list(ps.requests()) == []
    with pytest.raises(laneway.Draining):
        to_ps.call(0, b"").result()
    ps.close()
    assert next(kinds) == "gone"
    with pytest.raises(laneway.PeerGone):
        to_ps.call(0, b"").result()
    trainer.close()
    assert list(kinds) == []


def test_a_taken_rank_and_a_missing_agent_are_typed_errors(dev, ps, tmp_path):
    with pytest.raises(laneway.RankTaken):
        dev.join("ps-0")
    with pytest.raises(laneway.Denied, match="LANEWAY_SOCKET"):
        laneway.join("embeddings", socket=tmp_path / "none")


@pytest.mark.parametrize("size", [0, 5, 16384, 70_000, 3 << 20])
def test_bodies_of_any_size_and_kind_come_back(ps, trainer, to_ps, size):
    echo(ps)
    body = np.random.default_rng(size).bytes(size)
    buffer = trainer.alloc(size)
    buffer[:] = body
    for form in body, bytearray(body), np.frombuffer(body, np.uint8), buffer, [body[:3], b"", memoryview(body)[3:]]:
        assert to_ps.call(1, form).result() == body
    for into in trainer.alloc(size + 7), np.zeros(size + 7, np.uint8):
        assert bytes(to_ps.call(1, body, into=into).result()) == bytes(into[:size]) == body


def test_into_may_have_no_rows(ps, to_ps):
    echo(ps)
    assert to_ps.call(1, b"", into=np.empty((0, 16))).result() == b""


def test_a_reply_that_is_longer_than_into_is_out_of_range(ps, trainer, to_ps):
    echo(ps)
    for into in trainer.alloc(3), bytearray(3):
        with pytest.raises(laneway.OutOfRange, match="4 bytes") as caught:
            to_ps.call(1, b"four", into=into).result()
        assert caught.value.may_have_run


def test_a_failed_or_dropped_request_is_remote(ps, to_ps):
    failed, requests = to_ps.call(9, b"x"), ps.requests()
    request = next(requests)
    assert (request.op, request.body, request.peer.role) == (9, b"x", "trainer")
    request.fail(404, "no such row")
    for _ in range(2):
        with pytest.raises(laneway.Remote, match="no such row") as caught:
            failed.result()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.code, copy.may_have_run) == (laneway.Remote, 404, True)

    dropped = to_ps.call(9, b"")
    next(requests)
    with pytest.raises(laneway.Remote, match="dropped"):
        dropped.result()


def test_bodies_stay_valid_and_holding_them_stalls_nothing(ps, to_ps):
    held, requests = [], ps.requests()
    for number in range(200):
        call = to_ps.call(0, bytes([number]) * 8000)
        request = next(requests)
        request.reply(request.body)
        laneway.wait([call])
        held.append((request, call))
    ps.close()
    assert all(request.body == call.result() == bytes([n]) * 8000 for n, (request, call) in enumerate(held))


def test_a_batch_holds_what_has_arrived_up_to_its_limit(ps, to_ps):
    calls = [to_ps.call(number, b"") for number in range(7)]
    # The barrier has a slot on each lane, behind the calls.
    laneway.wait([to_ps.send(0, b"") for _ in range(8)])
    sizes = []
    for batch in ps.requests().batches(3):
        sizes.append(len(batch))
        for request in batch:
            request.reply(bytes([request.op]))
        if sum(sizes) == 7:
            break
    assert max(sizes) == 3
    assert [call.result() for call in calls] == [bytes([number]) for number in range(7)]


def test_the_timeout_of_result_ends_only_the_wait(ps, to_ps):
    call = to_ps.call(0, b"", timeout=math.inf)
    with pytest.raises(TimeoutError, match="goes on") as caught:
        call.result(timeout=SHORT)
    assert not isinstance(caught.value, laneway.Error)
    assert not call.done()
    next(ps.requests()).reply(b"late")
    assert call.result() == call.result(0) == b"late"


def test_a_deadline_and_a_cancel_end_the_operation(to_ps):
    with pytest.raises(laneway.Timeout, match="did not"):
        to_ps.call(0, b"", timeout=SHORT).result()
    call = to_ps.call(0, b"")
    call.cancel()
    with pytest.raises(laneway.Cancelled):
        call.result()


def test_a_dropped_send_goes_on_and_a_dropped_recv_loses_nothing(ps, to_ps):
    matched = ps.recv(0x10, mask=0xF0)
    for number in range(100):
        to_ps.send(0x10 | number % 16, [b"n", bytes([number])])
    until(matched.done)
    del matched
    sender = ps.peer("trainer", 0)
    for number in range(100):
        message = ps.recv(0x10, mask=0xF0, peer=sender).result()
        assert (message.tag, message.body, message.peer) == (0x10 | number % 16, b"n" + bytes([number]), sender)


def test_wait_returns_when_it_is_told_to(ps, to_ps):
    calls = first, second, third = [to_ps.call(number, b"") for number in range(3)]
    requests = sorted((next(ps.requests()) for _ in calls), key=lambda request: request.op)
    assert laneway.wait(calls, SHORT) == (set(), set(calls))
    requests[1].reply(b"")
    assert laneway.wait(calls, return_when=laneway.FIRST_COMPLETED) == ({second}, {first, third})
    requests[2].fail(1, "")
    assert laneway.wait(calls, return_when=laneway.FIRST_EXCEPTION) == ({second, third}, {first})
    requests[0].reply(b"")
    assert laneway.wait(iter(calls)) == (set(calls), set())
    assert laneway.wait([], return_when=laneway.FIRST_COMPLETED) == (set(), set())


def test_many_threads_call_serve_and_wait_for_one_future(ps, trainer, to_ps):
    for _ in range(3):
        echo(ps)
    shared = trainer.recv(1)

    def work(thread):
        bodies = [bytes([thread, number]) * (number * 997 % 200_000) for number in range(100)]
        assert all(to_ps.call(0, body).result() == body for body in bodies)

    with ThreadPoolExecutor(12) as pool:
        waiters = [pool.submit(shared.result) for _ in range(4)]
        list(pool.map(work, range(8)))
        ps.peer("trainer", 0).send(1, bytes(1 << 20))
        assert len({id(waiter.result()) for waiter in waiters}) == 1


def test_closing_ends_what_is_in_flight(trainer, to_ps):
    call = to_ps.call(0, b"")
    trainer.close()
    assert trainer.closed
    with pytest.raises(laneway.Cancelled, match="closed"):
        call.result()


def test_requests_raise_when_the_transport_is_deleted(ps, tmp_path):
    manifest = tmp_path / "job.yaml"
    manifest.write_text(manifest.read_text().replace("embeddings", "other"))
    with pytest.raises(laneway.Denied, match="deleted"):
        next(ps.requests())


def test_a_full_receiver_is_warned_tells_its_sender_why_and_can_discard_a_gone_peers_messages(
    ps, trainer, to_ps, caplog
):
    events = ps.events()
    for send in [to_ps.send(1, bytes(2000)) for _ in range(1024)]:
        send.result()
    held_back = to_ps.send(1, b"")
    until(lambda: ps.peers("trainer") and "the sends of trainer-0 are waiting" in caplog.text)
    assert [record.name for record in caplog.records] == ["laneway"]

    def sender_is_told():
        with pytest.raises(laneway.Timeout) as timeout:
            to_ps.send(1, b"", timeout=SHORT).result()
        return "ps-0 takes no more messages from this member" in str(timeout.value)

    until(sender_is_told)
    assert not held_back.done()
    assert ps.discard_gone_messages() == 0
    trainer.close()
    assert any(event.kind == "gone" for event in events)
    assert ps.discard_gone_messages() > 1024
    with pytest.raises(laneway.Timeout):
        ps.recv(1, timeout=SHORT).result()
