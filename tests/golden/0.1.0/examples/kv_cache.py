"""A prefill worker writes paged KV cache into a decode worker, layer by layer. One request is aborted midway, and its
pages go straight to the next."""

import asyncio
import json

import numpy as np
from numpy.typing import NDArray

import laneway

LAYERS, PAGES, PAGE, PREFILL = 16, 24, 4096, 1


def cache_of(me: laneway.Member) -> NDArray[np.uint8]:
    return np.frombuffer(memoryview(me.alloc(LAYERS * PAGES * PAGE)), np.uint8).reshape(LAYERS, PAGES, PAGE)


def keys_and_values(number: int, layer: int, pages: int) -> NDArray[np.uint8]:
    return np.random.default_rng([number, layer]).integers(256, size=(pages, PAGE), dtype=np.uint8)


async def prefill(me: laneway.Member, request: laneway.Request) -> None:
    offer, cache = json.loads(request.body), cache_of(me)
    number, handle, theirs = offer["number"], bytes.fromhex(offer["handle"]), np.array(offer["pages"])
    ours = np.arange(len(theirs))
    try:
        for layer in range(LAYERS):
            await asyncio.sleep(0.01)  # The model's work.
            cache[layer, ours] = keys_and_values(number, layer, len(ours))
            ranges = PAGE * np.column_stack([layer * PAGES + theirs, layer * PAGES + ours, np.ones_like(ours)])
            await me.write_many(handle, cache, ranges, notify=(number, bytes([layer])))
    except laneway.Revoked:
        print(f"request {number} was revoked at layer {layer}", flush=True)
    request.reply(b"")


async def decode(me: laneway.Member, cache: NDArray[np.uint8], number: int, pages: list[int], abort: bool) -> None:
    worker = me.peer("prefill", 0)
    # Each request has an export of its own, so that revoking it ends that request's writes and no others.
    export = me.export(cache, writable=True, to=worker)
    worker.call(PREFILL, json.dumps({"number": number, "handle": export.handle.hex(), "pages": pages}).encode())

    for _ in range(2 if abort else LAYERS):
        await me.recv(number)  # One more layer is in place.
    await export.revoke()
    if abort:
        print(f"request {number} was aborted, and its pages are free")
    elif all((cache[layer, pages] == keys_and_values(number, layer, len(pages))).all() for layer in range(LAYERS)):
        print(f"request {number} has all its {LAYERS * len(pages)} pages")
    else:
        raise SystemExit(f"request {number} has wrong pages")


async def main(me: laneway.Member) -> None:
    if me.role == "prefill":
        tasks = set()
        async for request in me.requests():
            tasks.add(task := asyncio.create_task(prefill(me, request)))
            task.add_done_callback(tasks.discard)
        return

    cache = cache_of(me)

    async def abort_and_reuse(pages: list[int]) -> None:
        await decode(me, cache, 2, pages, abort=True)
        await decode(me, cache, 3, pages, abort=False)

    await asyncio.gather(decode(me, cache, 1, [5, 20, 3, 11], abort=False), abort_and_reuse([7, 0, 19, 4, 12]))


if __name__ == "__main__":
    with laneway.join("kv-cache") as member:
        asyncio.run(main(member))
