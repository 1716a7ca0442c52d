"""Awaiting futures and streams. Each event loop watches one doorbell, which the library rings without the GIL."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from ._errors import Error, Unfenced
from ._native import Doorbell, Future, flush_log

_T = TypeVar("_T")
_Item = TypeVar("_Item", covariant=True)


class _Source(Protocol):
    def _listen(self, doorbell: Doorbell) -> int: ...


class _Stream(_Source, Protocol[_Item]):
    def _try_next(self) -> _Item | None: ...


class _Watch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._doorbell = Doorbell()
        self._sleepers: dict[int, set[asyncio.Future[None]]] = {}
        loop.add_reader(self._doorbell.fileno(), self._wake)

    def _wake(self) -> None:
        for number in self._doorbell.take():
            for sleeper in self._sleepers.get(number, ()):
                if not sleeper.done():
                    sleeper.set_result(None)
        flush_log()

    async def until(self, source: _Source, poll: Callable[[], _T | None]) -> _T:
        while True:
            # In this order, so that nothing can happen unheard between the poll and the sleep.
            number = source._listen(self._doorbell)
            if result := poll():
                return result
            sleeper: asyncio.Future[None] = asyncio.get_running_loop().create_future()
            sleepers = self._sleepers.setdefault(number, set())
            sleepers.add(sleeper)
            try:
                await sleeper
            finally:
                sleepers.remove(sleeper)
                if not sleepers:
                    del self._sleepers[number]


_watches: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Watch] = weakref.WeakKeyDictionary()


def _watch() -> _Watch:
    loop = asyncio.get_running_loop()
    if loop not in _watches:
        _watches[loop] = _Watch(loop)
    return _watches[loop]


async def result(future: Future[_T]) -> _T:
    """A task that is cancelled here cancels the operation, and goes on only when its buffers are free."""
    try:
        if not future.done():
            await _watch().until(future, future.done)
    except asyncio.CancelledError:
        future._abandon()
        while not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await _watch().until(future, future.done)
        try:
            future.result()
        except Error as error:
            # The caller would take a cancellation to mean that the buffer is its own again.
            if isinstance(error, Unfenced):
                raise
        raise
    return future.result()


async def next_item(stream: _Stream[Any]) -> Any:
    return stream._try_next() or await _watch().until(stream, stream._try_next)
