"""A trainer pushes each version of a state_dict to several servers, which switch to it only once they have it whole."""

import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import laneway

SERVERS, VERSIONS, LOAD = 3, 3, 1

Layout = dict[str, tuple[int, str, tuple[int, ...]]]
Weights = dict[str, NDArray[Any]]


def view(buffer: laneway.Buffer, layout: Layout) -> Weights:
    """Arrays over the buffer. torch.from_numpy makes tensors of them, also with no copy."""
    return {name: np.ndarray(shape, dtype, memoryview(buffer), at) for name, (at, dtype, shape) in layout.items()}


def checksum(weights: Weights) -> int:
    return zlib.crc32(b"".join(array.tobytes() for array in weights.values()))


def push(me: laneway.Member, servers: list[laneway.Peer], state_dict: Mapping[str, Any]) -> None:
    """Takes NumPy arrays, or PyTorch tensors on the CPU."""
    weights = {name: np.asarray(tensor) for name, tensor in state_dict.items()}
    layout: Layout = {}
    size = 0
    for name, array in weights.items():
        layout[name] = (size, array.dtype.str, array.shape)
        size += -(-array.nbytes // 64) * 64

    # Leaving the block revokes the export, so not even a server that timed out reads the memory later.
    with me.alloc(size) as buffer, me.export(buffer) as export:
        for name, place in view(buffer, layout).items():
            place[...] = weights[name]
        offer = json.dumps({"handle": export.handle.hex(), "size": size, "layout": layout}).encode()
        calls = [server.call(LOAD, offer) for server in servers]
        if {int(call.result()) for call in calls} != {checksum(weights)}:
            raise SystemExit("a server has other weights")


def load(me: laneway.Member, request: laneway.Request) -> Weights:
    offer = json.loads(request.body)
    buffer = me.alloc(offer["size"])
    me.read(bytes.fromhex(offer["handle"]), buffer).result()
    weights = view(buffer, offer["layout"])
    request.reply(b"%d" % checksum(weights))
    return weights


def main() -> None:
    with laneway.join("push-weights") as me:
        if me.role == "server":
            for request in me.requests():
                weights = load(me, request)
                print(f"serving {len(weights)} tensors with checksum {checksum(weights):08x}", flush=True)
        else:
            servers, random = [me.peer("server", rank) for rank in range(SERVERS)], np.random.default_rng()
            for version in range(VERSIONS):
                state_dict = {f"layers.{n}.weight": random.standard_normal((512, 512), np.float32) for n in range(8)}
                push(me, servers, state_dict)
                print(f"pushed version {version} with checksum {checksum(state_dict):08x}")


if __name__ == "__main__":
    main()
