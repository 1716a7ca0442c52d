"""Buffers, exports, reads and writes."""

import gc
import weakref

import numpy as np
import pytest

import laneway
from rig import SHORT, until

SIZE = 6 << 20


def array(buffer):
    return np.frombuffer(buffer, np.uint8)


def noise(size=SIZE):
    return np.random.default_rng().integers(256, size=size, dtype=np.uint8)


def test_arrays_and_slices_are_the_buffers_own_bytes(ps):
    buffer = ps.alloc(10)
    array(buffer)[:] = range(10)
    part = buffer[2:-2][1:]
    part[0], part[-2:] = 99, b"ab"
    buffer[1:3] = buffer[0:2]
    assert list(array(buffer)) == [0, 0, 1, 99, 4, 5, 97, 98, 8, 9]
    assert (len(part), part[-1], bytes(buffer[7:3]), isinstance(part, laneway.Buffer)) == (5, 98, b"", True)


@pytest.mark.parametrize("wrap", [array, memoryview, lambda buffer: np.ndarray(SIZE, np.uint8, buffer), lambda b: b[:]])
def test_a_closed_buffer_is_not_given_out_under_a_live_view(ps, wrap):
    with ps.alloc(SIZE) as buffer:
        address, view = array(buffer[:]).ctypes.data, wrap(buffer)
    del buffer
    gc.collect()
    assert array(ps.alloc(SIZE)).ctypes.data != address
    del view
    assert array(ps.alloc(SIZE)).ctypes.data == address


def test_a_view_outlives_its_member(dev):
    with laneway.join("embeddings", socket=dev.socket("ps-0")) as me:
        view = array(me.alloc(SIZE))
    del me
    gc.collect()
    view[:] = 7
    assert view.sum() == 7 * SIZE


@pytest.mark.parametrize("kind", ["buffer", "view", "ordinary"])
def test_reads_and_writes_move_exactly_their_bytes(ps, trainer, to_ps, kind):
    theirs = array(ps.alloc(SIZE + 20))
    theirs[:] = before = noise(SIZE + 20)
    memory = {"buffer": trainer.alloc(SIZE), "view": array(trainer.alloc(SIZE + 3))[3:], "ordinary": noise()}[kind]
    with ps.export(theirs, writable=True, to=ps.peer("trainer", 0)) as export:
        assert trainer.read(export.handle, memory, offset=20).result() is None
        assert (array(memory) == before[20:]).all()
        trainer.write(export.handle, memory, 5, notify=(3, [b"do", b"ne"]))
        assert ps.recv(3).result().body == b"done"
        assert (theirs == np.concatenate([before[:5], before[20:], before[-15:]])).all()
    with pytest.raises(laneway.Revoked):
        trainer.read(export.handle, memory).result()
    assert export.revoke() is export.revoke()


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: rows,
        lambda rows: rows.astype(np.uint64),
        lambda rows: rows.astype(np.int32),
        np.asfortranarray,
        lambda rows: rows[::-1],
        lambda rows: rows.tolist(),
        lambda rows: (tuple(row) for row in rows),
    ],
)
def test_ranges_come_in_any_usual_form(ps, trainer, to_ps, form):
    theirs, ours = (array(me.alloc(64 * 512)).reshape(64, 512) for me in (ps, trainer))
    ours[:], order = noise((64, 512)), np.random.default_rng().permutation(64)
    rows = 512 * np.column_stack([order, np.arange(64), np.ones(64, int)])
    export, back = ps.export(theirs, writable=True), np.zeros_like(ours)
    trainer.write_many(export.handle, ours, form(rows)).result()
    trainer.read_many(export.handle, back, form(rows)).result()
    assert (theirs[order] == ours).all()
    assert (back == ours).all()


def test_an_operation_keeps_its_memory_until_it_ends_and_no_longer(dev, ps, trainer, to_ps):
    theirs = array(ps.alloc(2 * SIZE))
    export, ordinary, pooled = ps.export(theirs, writable=True), np.full(SIZE, 1, np.uint8), trainer.alloc(SIZE)
    pooled[:], resizable = bytes([2]) * SIZE, bytearray(9)
    with dev.stopped_agent(0):
        trainer.write(export.handle, ordinary, notify=(1, b""))
        trainer.write(export.handle, pooled, SIZE, notify=(1, b""))
        read, alive = trainer.read(export.handle, resizable), weakref.ref(ordinary)
        del ordinary
        pooled.close()
        array(trainer.alloc(SIZE))[:] = 3
        assert alive() is not None
        with pytest.raises(BufferError):
            resizable.clear()
    laneway.wait([ps.recv(1), ps.recv(1), read])
    assert (theirs.reshape(2, SIZE) == [[1], [2]]).all()
    resizable.clear()
    until(lambda: trainer.peers("ps") and alive() is None)


def test_a_dropped_export_is_revoked_unless_it_has_a_ttl(ps, trainer, to_ps):
    def is_revoked(handle):
        try:
            trainer.read(handle, bytearray(8)).result()
        except laneway.Revoked:
            return True
        return False

    lasting, brief, dropped = (ps.export(ps.alloc(8), ttl=ttl).handle for ttl in (3600, SHORT, None))
    until(lambda: is_revoked(brief) and is_revoked(dropped))
    assert not is_revoked(lasting)


def test_a_refused_transfer_is_a_typed_error(ps, trainer, to_ps):
    export = ps.export(ps.alloc(8))
    for error, future in [
        (laneway.Denied, trainer.write(export.handle, b"x")),
        (laneway.Denied, trainer.read(export.handle[:-1], bytearray(1))),
        (laneway.Denied, trainer.read(export.handle, ps.alloc(1))),
        (laneway.OutOfRange, trainer.read(export.handle, bytearray(9))),
        (laneway.OutOfRange, trainer.read_many(export.handle, bytearray(8), [(2**64 - 1, 0, 2)])),
    ]:
        with pytest.raises(error) as caught:
            future.result()
        assert not caught.value.may_have_run
