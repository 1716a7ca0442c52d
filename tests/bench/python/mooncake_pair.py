"""Mooncake's Transfer Engine over TCP, on blocks like those of tests/lab/nixl_pair.py, and with its output."""

import json
import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK_BYTES, BLOCKS, ROUNDS = 16 << 10, 4096, 5


def start() -> tuple[Any, NDArray[np.uint64]]:
    from mooncake.engine import TransferEngine

    engine = TransferEngine()
    pool = np.random.default_rng().integers(1 << 64, size=(2 * BLOCKS, BLOCK_BYTES // 8), dtype=np.uint64)
    if engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") or engine.register_memory(
        pool.ctypes.data, pool.nbytes
    ):
        raise SystemExit("Mooncake did not start")
    return engine, pool


def run_target(pipe: Connection) -> None:
    engine, pool = start()
    pipe.send((f"127.0.0.1:{engine.get_rpc_port()}", pool.ctypes.data))
    while True:
        pipe.send(pool[pipe.recv()].sum(axis=1))


def main() -> None:
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    context.Process(target=run_target, args=(far_end,), daemon=True).start()
    far_end.close()
    engine, pool = start()
    target, address = pipe.recv()

    def move(transfer: Any) -> float:
        here, there = (np.random.default_rng().permutation(2 * BLOCKS)[:BLOCKS] for _ in range(2))
        pool[:] += 1
        ours, theirs = (here * BLOCK_BYTES + pool.ctypes.data).tolist(), (there * BLOCK_BYTES + address).tolist()
        started = time.perf_counter()
        status = transfer(target, ours, theirs, [BLOCK_BYTES] * BLOCKS)
        seconds = time.perf_counter() - started
        pipe.send(there)
        if status or (pipe.recv() != pool[here].sum(axis=1)).any():
            raise SystemExit(f"a transfer gave {status}, or wrong bytes")
        return BLOCKS * BLOCK_BYTES / seconds

    transfers = {"READ": engine.batch_transfer_sync_read, "WRITE": engine.batch_transfer_sync_write}
    # The first of each connects.
    rates = {name: statistics.median([move(it) for _ in range(ROUNDS + 1)][1:]) for name, it in transfers.items()}
    print(json.dumps({"bytes a second": rates}))


if __name__ == "__main__":
    main()
