"""Trains embeddings that live in laneway-ps, fetching each step's rows while the step before it computes."""

import struct
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import laneway

Keys = NDArray[np.uint64]
Rows = NDArray[np.float32]

SHARDS, KEYS, DIM, BATCH, STEPS, RATE = 2, 500, 16, 256, 300, 0.05
CREATE, GET, PUT, UPDATE = 1, 3, 4, 5


def shard_of(keys: Keys) -> Keys:
    """As laneway-ps routes: by SplitMix64."""
    mixed = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    high: Keys = (mixed ^ (mixed >> np.uint64(31))) >> np.uint64(32)
    return high * np.uint64(SHARDS) >> np.uint64(32)


class Table:
    """Each method starts its calls, and returns a function that waits for them."""

    def __init__(self, me: laneway.Member, name: str) -> None:
        self.shards = [me.peer("ps", rank) for rank in range(SHARDS)]
        naming = [struct.pack("<II", SHARDS, DIM), name.encode()]
        self.ids = [struct.unpack_from("<I", shard.call(CREATE, naming).result())[0] for shard in self.shards]

    def start(self, op: int, keys: Keys, rows: Rows | None = None) -> Callable[[], Rows]:
        owners, calls = shard_of(keys), []
        for rank, shard in enumerate(self.shards):
            mine = np.flatnonzero(owners == rank)
            header = struct.pack("<IfQ", self.ids[rank], RATE, len(mine))
            calls.append((mine, shard.call(op, [header, keys[mine], b"" if rows is None else rows[mine]])))

        def wait() -> Rows:
            found = np.empty((len(keys), DIM if op == GET else 0), np.float32)
            for mine, call in calls:
                found[mine] = np.frombuffer(call.result(), np.float32).reshape(len(mine), found.shape[1])
            return found

        return wait


def train(start: Callable[..., Callable[[], Rows]]) -> Rows:
    """Fits the dot products of pairs of rows to those of a hidden table, and returns the table."""
    random, everything = np.random.default_rng(0), np.arange(KEYS, dtype=np.uint64)
    hidden, initial = random.standard_normal((2, KEYS, DIM), np.float32) / np.float32(4)
    start(PUT, everything, initial)()

    batches = random.integers(KEYS, size=(STEPS + 1, 2 * BATCH), dtype=np.uint64)
    rows = start(GET, batches[0])()
    for step, keys in enumerate(batches[:-1]):
        prefetch = start(GET, batches[step + 1])

        left, right = rows.reshape(2, BATCH, DIM)
        error = (left * right).sum(1) - hidden[keys].reshape(2, BATCH, DIM).prod(0).sum(1)
        gradients = np.concatenate([error[:, None] * right, error[:, None] * left])

        # Calls are unordered. Waiting here makes the rows exactly one step old, so that every run ends alike.
        rows = prefetch()
        # An update is not idempotent, and needs no retry: it runs once, whatever breaks.
        start(UPDATE, keys, gradients)()
        if step % 50 == 0 or step == STEPS - 1:
            print(f"step {step}: loss {np.mean(error**2):.4f}")
    return start(GET, everything)()


if __name__ == "__main__":
    with laneway.join("train") as me:
        train(Table(me, "items").start)
