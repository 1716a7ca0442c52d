"""What Member.stats and Member.pending return."""

from dataclasses import dataclass
from typing import Literal

from ._native import Peer


@dataclass(frozen=True)
class Stats:
    """What a member has done since it joined, and what it holds now."""

    calls: int
    """Those that have succeeded, as for `sends`, `reads` and `writes`."""
    sends: int
    reads: int
    writes: int
    bytes_read: int
    """Of the reads that have ended, as far as each got."""
    bytes_written: int
    failures: int
    """Calls, sends, reads and writes that have failed."""
    timeouts: int
    """Those of the failures that were timeouts."""
    pending: int
    """Operations in progress, of any kind."""
    exports: int
    pool_bytes: int
    """The memory of the pool's blocks, in use or idle."""
    copy_bytes: int
    """How much of the pool holds copies of ordinary memory."""


@dataclass(frozen=True)
class Pending:
    """An operation in progress."""

    kind: Literal["call", "send", "recv", "read", "write", "revoke", "peer", "wait"]
    peer: Peer | None
    age: float
    """In seconds."""
    bytes_moved: int
    bytes_total: int
    reason: str
    """What its timeout would say now."""


Stats.__module__ = Pending.__module__ = "laneway"
