"""The protocol of laneway.torch, with NumPy. test_model.py runs it on a real model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import laneway
from laneway._weights import pieces
from laneway._weights import publisher as publisher_module
from laneway._weights import subscriber as subscriber_module
from laneway._weights.publisher import Publisher
from laneway._weights.subscriber import Subscriber
from laneway._weights.version import Layout
from rig import PATIENCE, ROOT, SHORT, Dev, until

MANIFEST = (ROOT / "examples/python/sync_weights.yaml").read_text().replace("replicas: 3", "replicas: 8")
MANIFEST = MANIFEST.replace("replicas: 1", "replicas: 2")
MANIFEST += f"  requestTimeout: {PATIENCE}s\n"
PIECE = 64 << 10


class Arrays(dict):
    def layouts(self):
        return {name: Layout(str(it.dtype), list(it.shape), it.nbytes) for name, it in self.items()}

    def place(self, name):
        return self[name].ctypes.data

    def memory(self, name):
        return self[name].reshape(-1).view(np.uint8)

    def save(self, name, into):
        into[:] = self.memory(name)

    def load(self, name, source):
        self.memory(name)[:] = np.frombuffer(source, np.uint8)

    def copy(self, name, source):
        self[name][...] = self[source]

    def synchronize(self):
        pass

    def randomize(self):
        for name in self:
            self.memory(name)[:] = np.random.default_rng().integers(256, size=self[name].nbytes)
        return self.contents()

    def contents(self):
        return {name: array.tobytes() for name, array in self.items()}


def model(*, tied=True):
    embedding = np.zeros((1000, 300), np.float16)
    layers = {f"layer.{n}": np.zeros((100 + n, 101), np.float32) for n in range(10)}
    odd = {"empty": np.zeros((0, 3)), "step": np.zeros((), np.int64)}
    return Arrays({"embedding": embedding, **layers, **odd, "head": embedding if tied else embedding.copy()})


class Job(Dev):
    def publisher(self, arrays, rank=0):
        publisher = Publisher(self.join(f"trainer-{rank}", "sync-weights"), lambda: arrays, "")
        return self.enter_context(publisher)

    def subscriber(self, rank, arrays=None, atomic=False, source=0):
        arrays = model() if arrays is None else arrays
        me = self.join(f"server-{rank}", "sync-weights")
        subscriber = self.enter_context(Subscriber(me, lambda: arrays, "", ("trainer", source), atomic=atomic))
        subscriber.arrays = arrays
        return subscriber

    def subscribers(self, count):
        everyone = [self.subscriber(rank) for rank in range(count)]
        until(lambda: all(len(it._siblings) == count - 1 and it._source_is_open for it in everyone))
        return everyone


@pytest.fixture(autouse=True)
def no_timers(monkeypatch):
    """So that a slow machine changes nothing. A test of a timer sets its own."""
    monkeypatch.setattr(subscriber_module, "_STALL", PATIENCE)
    monkeypatch.setattr(publisher_module, "_TIME_TO_BEGIN", 0)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE", PIECE)
    with Job(tmp_path, MANIFEST, "--nodes", "2") as job:
        yield job


@pytest.fixture
def pool():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def halt(monkeypatch):
    """Has a subscriber's pull stop after three pieces, and gives functions that wait for that and resume it."""
    gates, advance = {}, pieces.Pieces.advance

    def gated(self, *args, **options):
        if self.filled >= 3 * PIECE and (gate := gates.pop(self._me.id, None)):
            gate[0].set()
            assert gate[1].wait(PATIENCE)
        advance(self, *args, **options)

    def halt(subscriber):
        reached, resumed = gates[subscriber._me.id] = threading.Event(), threading.Event()
        return lambda: until(reached.is_set), resumed.set

    monkeypatch.setattr(pieces.Pieces, "advance", gated)
    return halt


def test_eight_subscribers_relay_each_version_and_only_one_reads_from_the_source(job, pool, monkeypatch):
    trained, reads, advance = model(), [], pieces.Pieces.advance
    publisher, subscribers = job.publisher(trained), job.subscribers(8)
    monkeypatch.setattr(
        pieces.Pieces,
        "advance",
        lambda it, *args, **options: (reads.append((it, args[0])), advance(it, *args, **options)),
    )
    for step in range(3):
        expected = trained.randomize()
        pulls = [pool.submit(subscriber.pull, PATIENCE) for subscriber in subscribers]
        publisher.publish(step)
        trained.randomize()
        assert [pull.result() for pull in pulls] == [step] * 8
        assert all(it.arrays.contents() == expected and it.version == step and it.poll() is None for it in subscribers)
        publisher.wait(8, PATIENCE)
        assert len({reader for reader, handle in reads if handle.hex() == publisher._offer["handle"]}) == 1


@pytest.mark.parametrize("where", ["here", pytest.param("guest", marks=pytest.mark.guest)])
def test_a_pull_goes_on_through_the_death_of_an_agent_a_relay_and_the_source(job, pool, halt, where):
    trained = model()
    publisher, (first, second, third) = job.publisher(trained), job.subscribers(3)
    expected = trained.randomize()
    publisher.publish(1)
    assert first.pull(PATIENCE) == 1

    has_halted, resume = halt(second)
    doomed = pool.submit(second.pull, PATIENCE)
    has_halted()
    behind = pool.submit(third.pull, PATIENCE)
    until(lambda: third._relay and third._relay.filled == 3 * PIECE)
    job.kill_agent(0)
    second._me.close()
    resume()
    with pytest.raises(laneway.Cancelled):
        doomed.result()
    assert (behind.result(), third.arrays.contents(), second.version) == (1, expected, None)

    publisher._me.close()
    late = job.subscriber(3)
    assert (late.pull(PATIENCE), late.arrays.contents()) == (1, expected)


@pytest.mark.parametrize("atomic", [False, True])
def test_with_no_holder_left_the_model_is_never_mixed_unseen(job, pool, halt, atomic):
    trained = model()
    publisher, subscriber = job.publisher(trained), job.subscriber(0, atomic=atomic)
    old = trained.randomize()
    publisher.publish("old")
    assert subscriber.pull(PATIENCE) == "old"
    trained.randomize()
    publisher.publish("new")
    has_halted, resume = halt(subscriber)
    pull = pool.submit(subscriber.pull, PATIENCE)
    has_halted()
    publisher._me.close()
    resume()
    with pytest.raises(laneway.PeerGone, match="nobody is left who holds version 'new'"):
        pull.result()
    assert (subscriber.version, subscriber.arrays.contents() == old) == (("old", True) if atomic else (None, False))

    job.publisher(trained).publish("old")
    assert (subscriber.pull(PATIENCE), subscriber.arrays.contents()) == ("old", trained.contents())


@pytest.mark.parametrize("copy", [True, False])
def test_a_slow_pull_finishes_its_snapshot_or_moves_on_from_live_tensors(job, pool, halt, copy):
    trained = model()
    publisher, subscriber = job.publisher(trained), job.subscriber(0)
    contents = [trained.randomize()]
    publisher.publish(0, copy=copy)
    has_halted, resume = halt(subscriber)
    pull = pool.submit(subscriber.pull, PATIENCE)
    has_halted()
    if not copy:
        publisher.retract()
    contents.append(trained.randomize())
    publisher.publish(1, copy=copy)
    resume()
    assert pull.result() == (0 if copy else 1)
    assert subscriber.arrays.contents() == contents[subscriber.version]


def test_a_model_that_differs_is_refused_by_name_and_keeps_its_weights(job, capsys):
    trained = model(tied=False)
    trained.randomize()
    publisher = job.publisher(trained)
    publisher.publish(1)
    ours = Arrays()
    subscriber = job.subscriber(0, ours)
    for change, words in [
        ({"layer.3": None}, "the published model has 'layer.3'"),
        ({"more": np.zeros(1)}, "this model has 'more'"),
        ({"step": np.zeros(1, np.int64)}, r"'step' is int64 \(1,\) here, and int64 \(\)"),
        ({"step": np.zeros((), np.float64)}, "'step' is float64"),
        (model(), "'embedding' and 'head' are tied here"),
    ]:
        ours.clear()
        ours.update({name: it for name, it in (model(tied=False) | change).items() if it is not None})
        with pytest.raises(ValueError, match=words):
            subscriber.pull(PATIENCE)
        assert not any(array.any() for array in ours.values())

    ours.update(model(tied=False))
    trained["head"] = trained["embedding"]
    publisher.publish(2)
    until(lambda: subscriber.poll() == 2)
    assert (subscriber.pull(progress=True), ours.contents()) == (2, trained.contents())
    assert capsys.readouterr().err.endswith(f"[{'#' * 30}] 0 of 0 MiB\n")
    with pytest.raises(laneway.Timeout, match="trainer-0 has published no newer version"):
        subscriber.pull(SHORT)


def test_a_pull_that_fails_never_falls_back_to_an_older_version(job, pool, halt):
    trained = model()
    publisher, (slow, subscriber) = job.publisher(trained), job.subscribers(2)
    for version, puller in (3, slow), (4, subscriber):
        publisher.publish(version)
        until(lambda: puller.poll() == version)  # noqa: B023
        assert puller.pull(PATIENCE) == version
    publisher.publish(5)
    until(lambda: subscriber.poll() == 5)
    with pytest.raises(laneway.Timeout, match="no time left"):
        subscriber.pull(0)
    assert subscriber.version == 4
    has_halted, resume = halt(subscriber)
    pull = pool.submit(subscriber.pull, PATIENCE)
    has_halted()
    publisher._me.close()
    resume()
    with pytest.raises(laneway.PeerGone):
        pull.result()


@pytest.mark.parametrize(("nodes", "provider", "direct"), [("1", "Local", 3), ("9", "Tcp", 1)])
def test_subscribers_on_the_sources_node_read_from_it_and_not_from_a_relay(
    tmp_path, monkeypatch, nodes, provider, direct
):
    trained, handles, advance = model(), [], pieces.Pieces.advance
    monkeypatch.setattr(
        pieces.Pieces,
        "advance",
        lambda it, *args, **options: (handles.append(args[0].hex()), advance(it, *args, **options)),
    )
    with Job(tmp_path, MANIFEST.replace("[Verbs, Tcp]", "[Local, Tcp]"), "--nodes", nodes) as job:
        publisher, subscribers = job.publisher(trained), job.subscribers(3)
        expected = trained.randomize()
        publisher.publish(1)
        assert [it.pull(PATIENCE) for it in subscribers] == [1] * 3
        assert [(it._source.provider, it.arrays.contents()) for it in subscribers] == [(provider, expected)] * 3
        assert (len(handles), handles.count(publisher._offer["handle"])) == (3, direct)


def test_a_subscriber_takes_no_shard_from_a_sibling_that_follows_another_source(job):
    shards = [model(), model()]
    publishers = [job.publisher(shard, rank) for rank, shard in enumerate(shards)]
    first, second = (job.subscriber(rank, source=rank) for rank in range(2))
    expected = [shard.randomize() for shard in shards]
    seen, on_offer = [], second._on_offer
    second._on_offer = lambda peer, message: (on_offer(peer, message), seen.append(message["version"]))
    publishers[0].publish(1)
    assert first.pull(PATIENCE) == 1
    until(lambda: any(seen))
    assert second.poll() is None
    publishers[1].publish(1)
    assert (second.pull(PATIENCE), second.arrays.contents()) == (1, expected[1])


def test_a_publisher_that_closes_at_once_serves_those_who_have_subscribed_and_then_they_serve_others(
    job, pool, monkeypatch
):
    monkeypatch.setattr(publisher_module, "_TIME_TO_BEGIN", PATIENCE)
    trained = model()
    expected = trained.randomize()
    publisher, [subscriber] = job.publisher(trained), job.subscribers(1)
    publisher.publish(1)
    closing = pool.submit(publisher.close)
    until(closing.running)
    assert subscriber.pull(PATIENCE) == 1
    closing.result()
    # The source's member is still there, and gives no turn.
    late = job.subscriber(1)
    until(lambda: late._source)
    assert (late.pull(PATIENCE), late.arrays.contents()) == (1, expected)


def test_a_pull_ends_when_its_publisher_closes_though_that_member_stays(job, pool, halt, monkeypatch):
    monkeypatch.setattr(publisher_module, "_LINGER", 0)
    publisher, subscriber = job.publisher(model()), job.subscriber(0)
    publisher.publish(1)
    has_halted, resume = halt(subscriber)
    pull = pool.submit(subscriber.pull, PATIENCE)
    has_halted()
    publisher.close()
    resume()
    with pytest.raises(laneway.PeerGone):
        pull.result()


def test_a_slow_pull_finishes_however_many_versions_follow_and_at_most_two_are_held(job, pool, halt):
    trained = model()
    publisher, [subscriber] = job.publisher(trained), job.subscribers(1)
    expected = trained.randomize()
    publisher.publish(0)
    has_halted, resume = halt(subscriber)
    pull = pool.submit(subscriber.pull, PATIENCE)
    has_halted()
    for version in range(1, 5):
        trained.randomize()
        publisher.publish(version)
        assert len(publisher._published) == 2
    resume()
    assert (pull.result(), subscriber.arrays.contents()) == (0, expected)


def test_a_pull_from_a_source_that_dies_in_its_middle_goes_on_from_a_sibling(job, pool, halt, monkeypatch):
    trained = model()
    publisher, (first, second) = job.publisher(trained), job.subscribers(2)
    expected = trained.randomize()
    publisher.publish(1)
    has_halted, resume = halt(first)
    pull = pool.submit(first.pull, PATIENCE)
    has_halted()
    # The second is behind the first, and passes over that relay once it has stalled.
    with monkeypatch.context() as patch:
        patch.setattr(subscriber_module, "_STALL", SHORT)
        assert second.pull(PATIENCE) == 1
    until(lambda: len(first._offers) == 2)
    publisher._me.close()
    resume()
    assert (pull.result(), first.arrays.contents(), second.arrays.contents()) == (1, expected, expected)


def test_a_relay_that_cannot_stage_is_passed_over(job, monkeypatch):
    trained, advance = model(), pieces.Pieces.advance
    publisher, (first, second) = job.publisher(trained), job.subscribers(2)
    expected = trained.randomize()
    publisher.publish(1)
    assert first.pull(PATIENCE) == 1
    refused = []

    def refusing(self, handle, *args, **options):
        if handle == first._relay.export.handle:
            refused.append(handle)
            raise laneway.LimitExceeded("server-0 cannot stage its export")
        advance(self, handle, *args, **options)

    monkeypatch.setattr(pieces.Pieces, "advance", refusing)
    assert (second.pull(PATIENCE), second.arrays.contents(), len(refused)) == (1, expected, 1)


def test_a_subscriber_that_pulls_and_leaves_is_counted_though_the_publisher_hears_of_its_end_first(job):
    publisher, [subscriber] = job.publisher(model()), job.subscribers(1)
    events = publisher._me.events()
    publisher.publish(1)
    send = subscriber._send

    def held_up(peer, message, **options):
        if isinstance(message, dict) and message["kind"] == "done":
            publisher._changed.acquire()
            send(peer, {"kind": "nothing"}, **options)
        return send(peer, message, **options)

    subscriber._send = held_up
    assert subscriber.pull(PATIENCE) == 1
    subscriber.close()
    subscriber._me.close()
    assert any(event.kind == "gone" for event in events)
    publisher._changed.release()
    publisher.wait(1, PATIENCE)
    assert len(publisher._filled) == 1


@pytest.mark.parametrize("atomic", [False, True])
def test_tensors_that_overlap_are_refused_by_name(job, atomic):
    job.publisher(Arrays(a=np.ones(8), b=np.ones(8), c=np.ones(8))).publish(1)
    shared = np.zeros(15)
    subscriber = job.subscriber(0, Arrays(a=shared[:8], b=np.zeros(8), c=shared[7:]), atomic=atomic)
    with pytest.raises(ValueError, match="'a' and 'c' overlap"):
        subscriber.pull(PATIENCE)
    assert not shared.any()
