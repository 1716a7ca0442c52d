"""The source of a model's versions."""

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .. import Error, Export, Member, Peer, Timeout
from .holder import Holder, Message, seconds
from .version import Tensors, Version, describe

# How long closing waits for the pulls that are under way.
_LINGER = 30
# How long after a publish it also waits for the subscribers that have not begun.
_TIME_TO_BEGIN = 5.0

_Self = TypeVar("_Self", bound="Publisher")


@dataclass
class _Published:
    export: Export
    is_snapshot: bool
    chain: list[Peer] = field(default_factory=list)
    """Those who pull it or have it, in the order of their turns."""
    pulling: set[Peer] = field(default_factory=set)


class Publisher(Holder):
    def __init__(self, me: Member, tensors: Callable[[], Tensors], name: str) -> None:
        super().__init__(me, name, publisher=True)
        self._tensors = tensors
        self._latest: Version | None = None
        self._published: dict[str, _Published] = {}
        self._filled: set[Peer] = set()
        self._begin_by = 0.0
        self._thread.start()

    def publish(self, version: Any, *, copy: bool = True) -> None:
        """Offers the model's weights as they are now. `version` is what pull() returns, such as the step.

        It takes a snapshot, so training can go on at once. With copy=False it serves the live tensors, which must
        then be left alone until retract().
        """
        self._check_open()
        label = json.loads(json.dumps(version))
        if label is None:
            raise ValueError("a version must not be None, which stands for no version")
        tensors = self._tensors()
        published_at = max(time.time_ns(), self._latest.published_at + 1 if self._latest else 0)
        new = Version(
            f"{self._me.id}.{published_at}", f"{self._me.role}-{self._me.rank}", published_at, label, describe(tensors)
        )
        live = [] if copy else [tensors.memory(names[0]) for names, _ in new.tensors]

        # The oldest snapshot that is being pulled stays, or slow subscribers might never finish one.
        with self._changed:
            kept = next((key for key, old in self._published.items() if old.is_snapshot and old.pulling), None)
        self._retract(lambda key, old: key != kept or not old.pulling)
        tensors.synchronize()
        export = self._snapshot(new, tensors) if copy else self._me.export(live)
        with self._changed:
            self._latest = new
            self._published[new.key] = _Published(export, copy)
            self._filled.clear()
            self._begin_by = time.monotonic() + _TIME_TO_BEGIN
            self._hold(new, export.handle)

    def _snapshot(self, version: Version, tensors: Tensors) -> Export:
        with self._me.alloc(version.size) as buffer:
            start = 0
            for names, layout in version.tensors:
                if layout.size:
                    tensors.save(names[0], buffer[start : start + layout.size])
                start += layout.size
            return self._me.export(buffer)

    def retract(self) -> None:
        """Stops serving. Once this returns, nothing reads the tensors. Subscribers that have them still relay them."""
        self._retract(lambda _key, _old: True)

    def _retract(self, is_ended: Callable[[str, _Published], bool]) -> None:
        with self._changed:
            self._hold(None)
            ended = [self._published.pop(key) for key, old in list(self._published.items()) if is_ended(key, old)]
        for old in ended:
            old.export.revoke().result()

    def wait(self, subscribers: int, timeout: float | None = None) -> None:
        """Waits until that many subscribers have pulled the latest version."""
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._filled) >= subscribers or self._closed, seconds(timeout)):
                raise Timeout(f"only {len(self._filled)} of {subscribers} subscribers have pulled after {timeout} s")
            if len(self._filled) < subscribers:
                self._check_open()

    def _forget(self, peer: Peer) -> None:
        super()._forget(peer)
        for key in list(self._published):
            self._end_turn(peer, key, filled=False)

    def _on_message(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "turn":
            published = self._published.get(message["key"])
            chain = [other for other in published.chain if other != peer] if published else []
            self._send(peer, {"kind": "ahead", "key": message["key"], "ids": [other.id for other in chain]})
            if published:
                published.chain = [*chain, peer]
                published.pulling.add(peer)
        elif message["kind"] == "done":
            self._end_turn(peer, message["key"], filled=message["filled"])
        else:
            super()._on_message(peer, message)

    def _end_turn(self, peer: Peer, key: str, *, filled: bool) -> None:
        is_latest = self._latest is not None and key == self._latest.key
        if filled and is_latest:
            self._filled.add(peer)
        if published := self._published.get(key):
            published.pulling.discard(peer)
            if not filled and peer in published.chain:
                published.chain.remove(peer)
            if not is_latest and not published.pulling:
                self._published.pop(key).export.revoke()

    def close(self) -> None:
        """Stops serving. Subscribers first get until 5 s after the publish to begin a pull, and 30 s to finish one."""
        with self._changed:
            self._changed.wait_for(
                lambda: self._closed or not self._published or self._filled.issuperset(self._audience),
                self._begin_by - time.monotonic(),
            )
            self._changed.wait_for(
                lambda: self._closed or not any(it.pulling for it in self._published.values()), _LINGER
            )
        self._stop()
        with contextlib.suppress(Error):
            self.retract()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()
