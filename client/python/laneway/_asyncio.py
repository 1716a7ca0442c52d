"""Awaiting futures and streams. Each event loop watches one doorbell, which the library rings without the GIL."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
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


async def on_daemon_thread(work: Callable[[], _T]) -> _T:
    """Unlike asyncio.to_thread, it does not hold up the loop's end, or the interpreter's."""
    outcome: concurrent.futures.Future[_T] = concurrent.futures.Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="laneway-join", daemon=True).start()
    return await asyncio.wrap_future(outcome)


@functools.cache
def _callback_loop(pid: int) -> asyncio.AbstractEventLoop:
    """A forked child has another `pid`, and so starts a thread of its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="laneway-callbacks", daemon=True).start()
    return loop


def _call(callback: Callable[[Future[_T]], object], future: Future[_T]) -> None:
    try:
        callback(future)
    except Exception:
        logging.getLogger("laneway").exception("a future's callback raised")


def add_done_callback(future: Future[_T], callback: Callable[[Future[_T]], object]) -> None:
    async def call_when_done() -> None:
        await _watch().until(future, future.done)
        _call(callback, future)

    if future.done():
        _call(callback, future)
    else:
        asyncio.run_coroutine_threadsafe(call_when_done(), _callback_loop(os.getpid()))
