"""Reading a version's bytes in order, a few pieces at a time."""

import bisect
import collections
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from .. import Error, Future, Member, Unfenced, wait

# A subscriber can relay only what it has whole, so each link of a chain lags by about IN_FLIGHT pieces.
PIECE = 8 << 20
IN_FLIGHT = 2


class Pieces:
    def __init__(self, me: Member, parts: Sequence[Any], sizes: Sequence[int]) -> None:
        self._me = me
        self._parts = parts
        self._starts = [0, *itertools.accumulate(sizes)]
        self._reads: collections.deque[tuple[Future[None], int]] = collections.deque()
        self.size = self._starts[-1]
        self.filled = 0
        """The bytes before this are in place."""

    def _slices(self, start: int, end: int) -> list[Any]:
        first = bisect.bisect_right(self._starts, start) - 1
        indexes = range(first, bisect.bisect_left(self._starts, end))
        return [self._parts[i][max(start - self._starts[i], 0) : end - self._starts[i]] for i in indexes]

    def advance(self, handle: bytes, available: int, timeout: float) -> None:
        """Waits for the next piece of the first `available` bytes. After an error, call stop()."""
        start = self._reads[-1][1] if self._reads else self.filled
        while len(self._reads) < IN_FLIGHT and start < available:
            end = min(start + PIECE, available)
            self._reads.append((self._me.read(handle, self._slices(start, end), start, timeout=timeout), end))
            start = end
        read, end = self._reads[0]
        read.result()
        self._reads.popleft()
        self.filled = end

    def stop(self) -> None:
        """Once this returns, nothing writes to the parts."""
        reads = [read for read, _ in self._reads]
        self._reads.clear()
        for read in reads:
            read.cancel()
        wait(reads)
        for read in reads:
            try:
                read.result()
            except Unfenced:
                raise
            except Error:
                pass

    def show(self, label: object) -> None:
        share = self.filled / self.size if self.size else 1
        bar = ("#" * round(30 * share)).ljust(30, ".")
        text = f"version {label} [{bar}] {self.filled >> 20} of {self.size >> 20} MiB"
        print(f"\r{text}", end="\n" if self.filled == self.size else "", file=sys.stderr, flush=True)
