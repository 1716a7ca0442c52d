"""Calls and bulk data between the pods of a Kubernetes job, over RDMA lanes that repair themselves.

    with laneway.join("embeddings") as me:
        reply = me.peer("ps", 0).call(1, b"hello").result()

A call that succeeds ran exactly once, whatever broke on the way. Each operation takes `timeout=` in seconds (by
default the Transport's requestTimeout; math.inf for none) and returns a Future. Everything is safe from many threads.
"""

import atexit
import os
from collections.abc import Iterable
from typing import Any, Final, Literal, TypeVar

from . import _native
from ._errors import (
    Cancelled,
    Denied,
    Draining,
    Error,
    Forked,
    LimitExceeded,
    OutOfRange,
    PeerGone,
    RankTaken,
    Remote,
    Revoked,
    Timeout,
    Unfenced,
    Unsupported,
)
from ._native import (
    Buffer,
    DeviceBuffer,
    Event,
    Events,
    Export,
    Future,
    Member,
    Message,
    Peer,
    Request,
    Requests,
    __version__,
)
from ._stats import Pending, Stats

__all__ = [
    "ALL_COMPLETED",
    "FIRST_COMPLETED",
    "FIRST_EXCEPTION",
    "Buffer",
    "Cancelled",
    "Denied",
    "DeviceBuffer",
    "Draining",
    "Error",
    "Event",
    "Events",
    "Export",
    "Forked",
    "Future",
    "LimitExceeded",
    "Member",
    "Message",
    "OutOfRange",
    "Peer",
    "PeerGone",
    "Pending",
    "RankTaken",
    "Remote",
    "Request",
    "Requests",
    "Revoked",
    "Stats",
    "Timeout",
    "Unfenced",
    "Unsupported",
    "__version__",
    "join",
    "join_async",
    "wait",
]

ALL_COMPLETED: Final = "ALL_COMPLETED"
FIRST_COMPLETED: Final = "FIRST_COMPLETED"
FIRST_EXCEPTION: Final = "FIRST_EXCEPTION"

# Whether one success, and whether one failure, ends the wait.
_ENOUGH = {ALL_COMPLETED: (False, False), FIRST_COMPLETED: (True, True), FIRST_EXCEPTION: (False, True)}

_F = TypeVar("_F", bound="Future[Any]")


def join(
    transport: str,
    *,
    socket: str | os.PathLike[str] | None = None,
    local_rank: int | Literal["any"] | None = None,
    near: object = None,
    ready: bool = True,
    timeout: float | None = None,
) -> Member:
    """Joins the Transport of that name in the pod's namespace.

    socket: the agent's. The default is LANEWAY_SOCKET, else /run/laneway/agent.sock.
    local_rank: which of its pod's processes this is, or "any" for the lowest that is free. The default is
        LANEWAY_LOCAL_RANK, else LOCAL_RANK, else 0.
    near: what its lanes should be close to: "cuda:3" or a torch.device, a PCI address, or "numa:1".
    ready: with False, peers keep waiting for this member until Member.ready().
    timeout: seconds to wait for the agent and the Transport. The default is 60.
    """
    place = None if near is None else str(near)
    if place is not None and place.startswith("cuda"):
        place = _native.pci_address(place)
    return _native.join(transport, socket, local_rank, place, ready, timeout)


async def join_async(transport: str, **options: Any) -> Member:
    """Like join, for a coroutine. If that is cancelled, a member that joins later leaves again at once."""
    from . import _asyncio

    return await _asyncio.on_daemon_thread(lambda: join(transport, **options))


def wait(
    futures: Iterable[_F],
    timeout: float | None = None,
    return_when: Literal["ALL_COMPLETED", "FIRST_COMPLETED", "FIRST_EXCEPTION"] = ALL_COMPLETED,
) -> tuple[set[_F], set[_F]]:
    """Waits for several futures, as concurrent.futures.wait does, and returns those that have ended and the rest.

    It raises none of their errors, and a timeout ends only the wait.
    """
    if return_when not in _ENOUGH:
        raise ValueError(f"return_when must be one of {', '.join(_ENOUGH)}, not {return_when!r}")
    given = list(futures)
    _native.wait(given, _ENOUGH[return_when], timeout)
    done = {future for future in given if future.done()}
    return done, set(given) - done


class _AfterExitHandlers:
    """atexit drops its handlers once all have run, so the others may still use members and join their threads."""

    exiting = False

    def __call__(self) -> None:
        self.exiting = True

    def __del__(self) -> None:
        if self.exiting:
            _native.at_exit()


atexit.register(_AfterExitHandlers())
os.register_at_fork(after_in_child=_native.after_fork)
