"""The program's own memory: exports of it, lists, and tensors by DLPack. test_verbs.py also runs some in a guest."""

import weakref

import numpy as np
import pytest

import laneway
from rig import echo, until

MIB = 1 << 20
here_and_on_verbs = pytest.mark.parametrize("where", ["here", pytest.param("guest", marks=pytest.mark.guest)])


def noise(size):
    return np.random.default_rng().integers(256, size=size, dtype=np.uint8)


class Tensor:
    """It has its bytes by DLPack alone."""

    def __init__(self, array, device=(1, 0)):
        self.array = array
        self.kind = device
        self.device = f"number {device[0]}"

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.kind


class OldTensor(Tensor):
    def __dlpack__(self):
        return self.array.__dlpack__()


@here_and_on_verbs
def test_a_list_of_any_memory_moves_as_one_with_one_notify(ps, trainer, to_ps, where):
    pooled = np.frombuffer(ps.alloc(100_000), np.uint8)
    theirs = [np.zeros(2 * MIB + 1, np.uint8), np.zeros(0, np.uint8), pooled, np.zeros(7, np.uint8)]
    data = noise(sum(map(len, theirs)))
    with ps.export([Tensor(theirs[0]), *theirs[1:]], writable=True) as export:
        assert not export.zero_copy
        write = trainer.write(export.handle, np.array_split(data, 1000), notify=(1, b"all"))
        assert ps.recv(1).result().body == b"all"
        assert (np.concatenate(theirs) == data).all()
        assert (write.result(), write.bytes_moved) == (None, len(data))

        back = (trainer.alloc(MIB), np.zeros(len(data) - MIB, np.uint8))
        trainer.read(export.handle, back).result()
        assert b"".join(back) == data.tobytes()
    assert ps.export([pooled[:10], ps.alloc(5)]).zero_copy


@here_and_on_verbs
def test_pages_of_all_layers_of_a_pool_move_in_one_transfer(ps, trainer, to_ps, where):
    layers, pages, page = 4, 32, 4096
    theirs = [noise((pages, page)) for _ in range(layers)]
    ours = [np.zeros((pages, page), np.uint8) for _ in range(layers)]
    order = np.random.default_rng().permutation(pages)
    rows = [
        (layer * pages + order[index], layer * pages + index, 1) for layer in range(layers) for index in range(pages)
    ]
    with ps.export(theirs) as export:
        trainer.read_many(export.handle, ours, np.array(rows) * page).result()
    assert all((mine == source[order]).all() for mine, source in zip(ours, theirs, strict=True))


def test_oneself_and_nothing_are_like_any_other(ps, trainer, to_ps):
    for me in ps, trainer:
        with ps.export(b"shard") as shard, ps.export([], writable=True) as empty:
            got = bytearray(5)
            me.read(shard.handle, got).result()
            assert got == b"shard"
            me.write_many(empty.handle, np.zeros((0, 3)), np.array([]) * 4096, notify=(1, b"none")).result()
            assert ps.recv(1).result().peer.id == me.id
            me.read(empty.handle, []).result()
        with pytest.raises(laneway.Revoked):
            me.read(empty.handle, []).result()


@pytest.mark.parametrize("kind", [Tensor, OldTensor])
def test_a_tensor_is_a_body_a_destination_and_a_pooled_buffer(ps, trainer, to_ps, kind):
    echo(ps)
    source, into = np.arange(24.0).reshape(2, 3, 4)[1:], np.zeros(13)
    assert to_ps.call(0, kind(source), into=kind(into)).result() == source.nbytes
    assert (into == [*source.flat, 0]).all()
    parts = [bytearray(3), kind(np.zeros(2, np.uint8))]
    assert to_ps.call(0, b"abcd", into=parts).result() == 4
    assert (parts[0], parts[1].array.tobytes()) == (b"abc", b"d\0")
    assert trainer.export(kind(np.frombuffer(trainer.alloc(8), np.uint8))).zero_copy


def test_a_tensor_that_cannot_be_used_is_refused_by_name(ps):
    fixed = np.zeros(4)
    fixed.flags.writeable = False
    for tensor, error, words in [
        (Tensor(np.zeros(4), device=(8, 0)), TypeError, "part 1 of the list is on the device number 8"),
        (Tensor(np.zeros(4), device=(2, 0)), TypeError, "part 1 of the list is on a GPU"),
        (Tensor(fixed), ValueError, "part 1 of the list is read-only"),
        (Tensor(np.zeros((4, 4)).T), ValueError, "part 1 of the list is not C-contiguous"),
        (Tensor(np.array([None])), ValueError, "part 1 of the list is no dense tensor"),
    ]:
        with pytest.raises(error, match=words):
            ps.export([bytearray(1), tensor], writable=True)


def test_the_advice_for_memory_that_is_not_contiguous_works(ps, trainer, to_ps):
    square = np.arange(16).reshape(4, 4)
    export = ps.export(np.zeros_like(square), writable=True)
    with pytest.raises(ValueError, match=r"pass numpy\.ascontiguousarray\(array\)"):
        trainer.write(export.handle, square.T)
    trainer.write(export.handle, np.ascontiguousarray(square.T)).result()

    destination = np.zeros_like(square).T
    with pytest.raises(ValueError, match="have a contiguous one of its shape filled, and then copy that into it"):
        trainer.read(export.handle, destination)
    filled = np.empty(destination.shape, destination.dtype)
    trainer.read(export.handle, filled).result()
    destination[:] = filled
    assert (destination == square.T).all()


def test_an_export_keeps_its_memory_in_place_until_it_is_revoked(ps):
    resizable, array = bytearray(9), np.zeros(9)
    alive, export = weakref.ref(array), ps.export([resizable, Tensor(array)])
    del array
    with pytest.raises(BufferError):
        resizable.clear()
    assert alive() is not None
    export.revoke().result()
    resizable.clear()
    assert alive() is None


def test_the_copies_of_many_transfers_share_one_bound(ps, trainer, to_ps):
    data = noise(128 * MIB)
    ours = np.zeros_like(data)
    with ps.export(data) as export:
        reads = [
            trainer.read(export.handle, part, index * len(part)) for index, part in enumerate(ours.reshape(64, -1))
        ]
        for read in reads:
            assert max(ps.stats().copy_bytes, trainer.stats().copy_bytes) <= 32 * MIB
            read.result()
    assert (ours == data).all()
    until(lambda: ps.stats().copy_bytes == trainer.stats().copy_bytes == 0)


def test_a_closed_member_gives_its_idle_memory_back_though_the_program_keeps_it(ps, trainer, to_ps):
    # A block is kept only once its pages are there, which a peer's read waits for.
    with ps.alloc(32 << 20) as buffer, ps.export(buffer) as export:
        trainer.read(export.handle, bytearray(1)).result()
    del buffer, export
    assert ps.stats().pool_bytes == 32 << 20
    ps.close()
    assert ps.stats().pool_bytes == 0
