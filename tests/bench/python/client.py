"""Does from Python what `laneway bench --in-flight 1` does, against the same server, and checks the data likewise.

    client.py call|read|write|write_many BYTES SECONDS

It prints operations a second. For write_many those are pages. Writes alone are pipelined, 32 deep, from one buffer.
"""

import collections
import json
import random
import sys
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

import laneway

ECHO, ORDER, PAGES, WRITES_IN_FLIGHT = 1, 2, 4096, 32


def rate(operation: Callable[[], object], seconds: float, finish: Callable[[], object] = lambda: None) -> float:
    count, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        operation()
        count += 1
    finish()
    return count / (time.perf_counter() - start)


def pattern(size: int, seed: int) -> NDArray[np.uint64]:
    words: NDArray[np.uint64] = np.arange(seed, seed + size, 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return words ^ (words >> np.uint64(32))


def measure(me: laneway.Member, test: str, size: int, seconds: float) -> float:
    server, body = me.peer("server", 0), random.randbytes(size if test == "call" else 0)

    def call() -> None:
        if server.call(ECHO, body).result() != body:
            raise SystemExit("a reply is wrong")

    def order(name: str, seed: int) -> bytes:
        return server.call(ORDER, json.dumps({name: {"len": size * pages, "seed": seed}}).encode()).result()

    in_flight: collections.deque[laneway.Future[None]] = collections.deque()

    def await_all_but(count: int = 0) -> None:
        while len(in_flight) > count:
            in_flight.popleft().result()

    def transfer() -> None:
        if test == "write":
            in_flight.append(me.write(handle, buffer))
            await_all_but(WRITES_IN_FLIGHT - 1)
        else:
            (me.read(handle, buffer) if test == "read" else me.write_many(handle, buffer, ranges)).result()

    if test == "call":
        rate(call, seconds / 10)
        return rate(call, seconds)

    pages, theirs, ours = PAGES if test == "write_many" else 1, random.getrandbits(60), random.getrandbits(60)
    handle, buffer = order("Export", theirs), me.alloc(size * pages)
    places = np.random.default_rng().permutation(pages) * size
    ranges = np.column_stack([places, places, np.full(pages, size)])
    rate(transfer, seconds / 10, await_all_but)
    buffer[:] = pattern(len(buffer), ours)
    result = rate(transfer, seconds, await_all_but) * pages
    expected = theirs if test == "read" else ours
    order("Check", expected)
    if not np.array_equal(np.frombuffer(memoryview(buffer), np.uint64), pattern(len(buffer), expected)):
        raise SystemExit("the data is wrong")
    return result


if __name__ == "__main__":
    with laneway.join("bench") as member:
        print(measure(member, sys.argv[1], int(sys.argv[2]), float(sys.argv[3])))
