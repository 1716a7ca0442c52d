"""Polls, callbacks and awaitable waits, and seeing what is stuck."""

import asyncio
import logging
import queue
import signal

import pytest

import laneway
from rig import PATIENCE, SHORT, echo, is_stopped, until


def test_requests_and_events_can_be_polled(dev, ps):
    requests, events = ps.requests(), ps.events()
    assert (requests.poll(), requests.poll(SHORT), events.poll()) == (None, None, None)
    call = dev.join("trainer-0").peer("ps", 0).call(1, b"ping")
    [request] = requests.batches(8).poll(PATIENCE)
    request.reply(request.body)
    assert call.result() == b"ping"
    assert events.poll(PATIENCE).peer.role == "trainer"


def test_a_callback_runs_once_the_future_has_ended_and_its_error_is_logged(ps, trainer, to_ps, caplog):
    ended = queue.Queue()
    trainer.recv(1).add_done_callback(lambda future: ended.put(future.result().body))
    call = to_ps.call(0, b"")
    call.add_done_callback(lambda _: 1 / 0)
    call.add_done_callback(ended.put)
    assert ended.empty()
    echo(ps)
    assert ended.get(timeout=PATIENCE) is call
    until(lambda: "ZeroDivisionError" in caplog.text)
    call.add_done_callback(ended.put)
    assert ended.get_nowait() is call
    ps.peer("trainer", 0).send(1, b"kept")
    assert ended.get(timeout=PATIENCE) == b"kept"


def test_a_coroutine_joins_and_waits_for_a_peer(dev, ps):
    async def main():
        found = ps.find_peer("trainer", 0)
        with await laneway.join_async("embeddings", socket=dev.socket("trainer-0"), local_rank=0) as trainer:
            assert (await found).id == trainer.id

    asyncio.run(main())


@pytest.mark.parametrize("wait", ["me.find_peer('trainer', 0, timeout=1e6)", "laneway.join_async('no', timeout=1e6)"])
def test_ctrl_c_ends_a_coroutine_that_waits(dev, wait):
    code = f"""
        import asyncio, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        async def main():
            asyncio.get_running_loop().call_soon(lambda: print("waiting", flush=True))
            await {wait}
        asyncio.run(main())
    """
    process = dev.script("ps-0", code)
    assert process.stdout.readline() == "waiting\n"
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in process.communicate(timeout=PATIENCE)[1]


def test_an_unknown_role_has_no_peers_and_one_warning(trainer, caplog):
    assert trainer.peers("typo") == trainer.peers("typo") == []
    assert [record.getMessage() for record in caplog.records] == [
        'there are no peers of the role "typo": this member\'s role is connected only to ["ps"]'
    ]


def test_what_waits_on_a_frozen_peer_is_listed_logged_and_named_in_its_timeout(dev, trainer, caplog):
    caplog.set_level(logging.INFO, "laneway")
    code = "export = me.export(bytes(4 << 20)); me.peer('trainer', 0).send(1, export.handle); sys.stdin.read()"
    process = dev.script("ps-0", code)
    message = trainer.recv(1).result()
    process.send_signal(signal.SIGSTOP)
    dev.callback(process.send_signal, signal.SIGCONT)
    until(lambda: is_stopped(process.pid))

    calls = [message.peer.call(0, b"") for _ in range(20)]
    with pytest.raises(laneway.Timeout, match="with 0 of 4194304 bytes moved") as timeout:
        trainer.read(message.body, bytearray(4 << 20), timeout=SHORT).result()
    assert timeout.value.bytes_moved == 0
    oldest, *others = trainer.pending()
    assert (oldest.kind, oldest.peer, oldest.reason, len(others)) == ("call", message.peer, "ps-0 did not answer", 19)
    assert oldest.age >= SHORT
    assert (trainer.stats().pending, trainer.stats().timeouts) == (len(calls), 1)
    until(lambda: trainer.stats() and "for ps-0, with 20 pending in all: ps-0 did not answer" in caplog.text)
    assert "the lanes to ps-0 are ready" in caplog.text


def test_status_top_and_the_metrics_name_the_peer_that_operations_wait_for(dev, ps, trainer, to_ps):
    calls = [to_ps.call(0, b"") for _ in range(20)]
    [waiting] = until(lambda: dev.laneway("status")[0]["waitingMembers"])
    assert (waiting["member"], waiting["operations"], waiting["peer"]) == ("trainer-0", 20, "ps-0")
    row = next(row for row in dev.laneway("top", "--interval", "100ms") if row["role"] == "trainer")
    assert (row["pendingOperations"], row["oldestPendingPeer"]) == (20, "ps-0")
    assert row["oldestPendingSeconds"] >= waiting["oldestSeconds"] >= 1
    echo(ps)
    laneway.wait(calls)
    until(lambda: not dev.laneway("status")[0]["waitingMembers"])
