"""Pulling a model's versions, and relaying them."""

import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from .. import (
    Buffer,
    Error,
    Event,
    Export,
    LimitExceeded,
    Member,
    OutOfRange,
    Peer,
    PeerGone,
    Revoked,
    Timeout,
    Unfenced,
    Unsupported,
)
from .holder import Holder, Message, seconds
from .pieces import Pieces
from .version import Tensors, Version, check

# A relay that gives nothing for this many seconds is passed over, and so is a source that does not give a turn.
_STALL = 5.0

_Self = TypeVar("_Self", bound="Subscriber")


class _Offer(NamedTuple):
    version: Version
    handle: bytes


@dataclass
class _Relay:
    """The version that this subscriber pulls or has, as others can read it."""

    key: str
    export: Export
    filled: int = 0
    followers: set[Peer] = field(default_factory=set)


class Subscriber(Holder):
    version: Any
    """The version that the model holds whole. None before the first pull, and after one that stopped half way."""

    def __init__(
        self, me: Member, tensors: Callable[[], Tensors], name: str, source: tuple[str, int], *, atomic: bool
    ) -> None:
        # Refuses a role that is not connected to this one.
        with contextlib.suppress(Timeout):
            me.peer(*source, timeout=0)
        super().__init__(me, name, publisher=False)
        self.version = None
        self._tensors = tensors
        self._source_rank = source
        self._atomic = atomic
        self._source: Peer | None = None
        # It has a Publisher, which answers. Its member may outlive that.
        self._source_is_open = False
        self._siblings: dict[int, Peer] = {}
        self._held: Version | None = None
        # Of the last version that was filled. It outlasts a pull that fails, so that no older one counts as newer.
        self._published_at = 0
        self._unfenced: Unfenced | None = None
        self._relay: _Relay | None = None
        self._offers: dict[Peer, _Offer] = {}
        # For the pull under way: who had a turn before ours, and each relay's handle and progress.
        # A relay that cannot help has None.
        self._ahead: list[int] | None = None
        self._progress: dict[Peer, tuple[bytes, int] | None] = {}
        if source == (me.role, me.rank):
            self._subscribe_to_source(me.peer(*source))
        self._thread.start()

    def poll(self) -> Any:
        """The version that pull() would fetch now, or None if there is no newer one."""
        with self._changed:
            newer = self._newer()
            return newer.label if newer else None

    def pull(self, timeout: float | None = None, *, progress: bool = False) -> Any:
        """Waits for a newer version, fills the model in place, and returns that version.

        It raises Timeout, or PeerGone if nobody is left who holds the version. `version` then says what the model
        holds. With `progress` it draws a bar on standard error.
        """
        deadline = time.monotonic() + seconds(timeout)
        if self._unfenced:
            raise Unfenced(f"an earlier pull may still write to the model: {self._unfenced}")
        lost: Version | None = None

        def is_decided() -> bool:
            return bool(self._newer()) or self._closed or (lost is not None and not self._source_is_open)

        while True:
            with self._changed:
                self._changed.wait_for(is_decided, deadline - time.monotonic())
                self._check_open()
                version = self._newer()
                if version is None and lost is not None and not self._source_is_open:
                    raise PeerGone(f"nobody is left who holds version {lost.label!r}")
            if version is None:
                role, rank = self._source_rank
                raise Timeout(f"timed out after {timeout} s: {role}-{rank} has published no newer version")
            if time.monotonic() >= deadline:
                raise Timeout(f"timed out after {timeout} s, with no time left to read version {version.label!r}")
            if self._fill(version, deadline, progress):
                return self.version
            lost = version

    def _newer(self) -> Version | None:
        # The source decides, since its successor may have gone back to an earlier step, on another clock.
        if self._source in self._offers:
            latest = self._offers[self._source].version
            return None if self._held and self._held.key == latest.key else latest
        oldest = self._published_at + (self._held is not None)
        versions = [offer.version for offer in self._offers.values() if offer.version.published_at >= oldest]
        return max(versions, key=lambda version: version.published_at, default=None)

    def _fill(self, version: Version, deadline: float, show: bool) -> bool:
        """False if no holder is left."""
        tensors = self._tensors()
        copies = check(version, tensors)
        names = [names[0] for names, _ in version.tensors]
        sizes = [layout.size for _, layout in version.tensors]
        buffer = self._me.alloc(version.size) if self._atomic else None
        parts = [tensors.memory(name) for name in names] if buffer is None else [buffer]
        pieces = Pieces(self._me, parts, sizes if buffer is None else [version.size])
        self._check_destinations(_contiguous(tensors, names) if self._atomic else dict(zip(names, parts, strict=True)))
        with self._changed:
            first_offers = dict(self._offers)

        self._stop_relaying()
        tensors.synchronize()
        relay = _Relay(version.key, self._me.export(parts))
        filled = False
        try:
            if self._fetch(version, relay, pieces, first_offers, deadline, show):
                self._held = self.version = None
                if buffer is not None:
                    _load(tensors, names, sizes, buffer)
                for name, source in copies:
                    tensors.copy(name, source)
                self._held = version
                self._published_at = version.published_at
                self.version = version.label
                self._hold(version, relay.export.handle)
                filled = True
        except Unfenced as error:
            self._unfenced = None if self._atomic else error
            raise
        finally:
            if (source_peer := self._source) and self._source_is_open:
                self._send(source_peer, {"kind": "done", "key": version.key, "filled": filled}, publisher=True)
            if not filled:
                self._stop_relaying()
        return filled

    def _check_destinations(self, parts: dict[str, Any]) -> None:
        """A writable export refuses parts that overlap or are read-only, and names them by their index."""
        try:
            only_us = self._me.peer_by_id(self._me.id)
            self._me.export(list(parts.values()), writable=True, to=only_us).revoke().result()
        except OutOfRange as error:
            first, second = (list(parts)[int(index)] for index in re.findall(r"\d+", str(error))[:2])
            raise ValueError(f"{first!r} and {second!r} overlap, and both would be written to") from None

    def _fetch(
        self,
        version: Version,
        relay: _Relay,
        pieces: Pieces,
        first_offers: dict[Peer, _Offer],
        deadline: float,
        show: bool,
    ) -> bool:
        with self._changed:
            self._relay = relay
            self._ahead = None
            self._progress.clear()
            if self._source and self._source_is_open:
                self._send(self._source, {"kind": "turn", "key": version.key}, publisher=True)
            self._wait(lambda: self._ahead is not None or not self._source_is_open, deadline)
            # On one node a relay spares no link, and costs a copy.
            relays = [] if self._source and self._source.provider == "Local" else self._relays_ahead()

        tried: set[Peer] = set()
        while pieces.filled < pieces.size:
            with self._changed:
                # The source goes on serving a version that it no longer offers.
                offers = [*first_offers.items(), *self._offers.items()]
                whole = {peer: offer.handle for peer, offer in offers if offer.version.key == version.key}
                others = sorted(whole.keys() - tried, key=self._preference)
            if not relays and not others:
                return False
            peer = relays.pop() if relays else others[-1]
            tried.add(peer)
            is_last = not relays and not whole.keys() - tried
            try:
                self._read_from(
                    peer, whole.get(peer), relay, pieces, deadline, is_last, version.label if show else None
                )
            except (PeerGone, Revoked):
                # The news of that may come later.
                with self._changed:
                    if peer in self._offers and self._offers[peer].version.key == version.key:
                        del self._offers[peer]
            except (LimitExceeded, Unsupported):
                # That holder may be out of memory, or unable to copy from its GPU.
                if is_last:
                    raise
            except Timeout:
                if time.monotonic() >= deadline:
                    message = f"timed out with {pieces.filled} of {pieces.size} bytes of version {version.label!r}"
                    raise Timeout(f"{message}, reading from {peer.role}-{peer.rank}") from None
            finally:
                pieces.stop()
        return True

    def _preference(self, holder: Peer) -> tuple[bool, bool, int]:
        """Highest for one on this node. Of those the source is best, and of the others worst. Ties are spread."""
        is_local = holder.provider == "Local"
        return is_local, (holder == self._source) == is_local, hash((holder, self._me.id))

    def _relays_ahead(self) -> list[Peer]:
        return [self._siblings[other] for other in self._ahead or [] if other in self._siblings]

    def _read_from(
        self,
        peer: Peer,
        handle: bytes | None,
        relay: _Relay,
        pieces: Pieces,
        deadline: float,
        is_last: bool,
        label: Any,
    ) -> None:
        """Returns early if the peer cannot help. `handle` is given if it has the version whole."""
        source = None if handle is None else (handle, pieces.size)
        if handle is None:
            self._send(peer, {"kind": "follow", "key": relay.key})

        def has_more_or_never() -> bool:
            known = self._progress.get(peer, (b"", 0))
            return known is None or known[1] > pieces.filled

        while pieces.filled < pieces.size:
            if handle is None:
                with self._changed:
                    source = self._progress.get(peer) if self._wait(has_more_or_never, deadline) else None
            if source is None:
                raise Timeout("the relay has stalled")
            if (left := deadline - time.monotonic()) <= 0:
                raise Timeout("no time is left")
            if not self._atomic:
                self._held = self.version = None
            pieces.advance(*source, timeout=left if is_last else min(left, _STALL))
            with self._changed:
                relay.filled = pieces.filled
                for follower in relay.followers:
                    self._send_progress(follower, relay.key)
            if label is not None:
                pieces.show(label)

    def _wait(self, condition: Callable[[], bool], deadline: float) -> bool:
        met = self._changed.wait_for(lambda: condition() or self._closed, min(_STALL, deadline - time.monotonic()))
        self._check_open()
        return met

    def _send_progress(self, peer: Peer, key: str) -> None:
        relay = self._relay if self._relay and self._relay.key == key else None
        progress = relay and [relay.export.handle.hex(), relay.filled]
        self._send(peer, {"kind": "progress", "key": key, "progress": progress})

    def _stop_relaying(self) -> None:
        """Once this returns, nobody reads the model, so it may change."""
        with self._changed:
            relay = self._relay
            self._relay = None
            self._hold(None)
            if relay is None:
                return
            for follower in relay.followers:
                self._send_progress(follower, relay.key)
        relay.export.revoke().result()

    def _subscribe_to_source(self, peer: Peer) -> None:
        self._source = peer
        self._source_is_open = False
        self._send(peer, {"kind": "subscribe"}, publisher=True)

    def _on_event(self, event: Event) -> None:
        peer = event.peer
        if event.kind == "ready" and (peer.role, peer.rank) == self._source_rank:
            self._subscribe_to_source(peer)
        elif event.kind == "ready" and peer.role == self._me.role:
            self._siblings[peer.id] = peer
            self._send(peer, {"kind": "subscribe"})
        elif event.kind == "gone":
            self._siblings.pop(peer.id, None)
            if peer == self._source:
                self._source = None
                self._source_is_open = False
        super()._on_event(event)

    def _forget(self, peer: Peer) -> None:
        super()._forget(peer)
        if peer == self._source:
            self._source_is_open = False
        self._offers.pop(peer, None)
        self._progress[peer] = None
        if self._relay:
            self._relay.followers.discard(peer)

    def _on_offer(self, peer: Peer, message: Message) -> None:
        self._source_is_open |= peer == self._source
        self._offers.pop(peer, None)
        if (fields := message["version"]) is None:
            return
        # Every sibling offers the same, which is kept once.
        known = (offer.version for offer in self._offers.values() if offer.version.key == fields[0])
        version = next(known, None) or Version.from_json(fields)
        if version.source == "{}-{}".format(*self._source_rank):
            self._offers[peer] = _Offer(version, bytes.fromhex(message["handle"]))

    def _on_message(self, peer: Peer, message: Message) -> None:
        kind = message["kind"]
        is_for_this_pull = self._relay is not None and message.get("key") == self._relay.key
        if kind == "offer":
            self._on_offer(peer, message)
        elif kind == "ahead" and is_for_this_pull:
            self._ahead = message["ids"]
        elif kind == "follow":
            if self._relay and is_for_this_pull:
                self._relay.followers.add(peer)
            self._send_progress(peer, message["key"])
        elif kind == "progress" and is_for_this_pull:
            progress = message["progress"]
            self._progress[peer] = progress and (bytes.fromhex(progress[0]), progress[1])
        else:
            super()._on_message(peer, message)
        if kind == "leave":
            # This waits in the peer's member for its next Publisher or Subscriber.
            self._send(peer, {"kind": "subscribe"}, publisher=peer == self._source)

    def close(self) -> None:
        """Stops relaying. The model keeps its weights."""
        source = None if self._closed else self._source
        # It follows the news of the last pull, which would be lost if the member were closed next.
        if left := source and self._send(source, {"kind": "leave"}, publisher=True):
            with contextlib.suppress(Error, TimeoutError):
                left.result(_STALL)
        self._stop()
        with contextlib.suppress(Error):
            self._stop_relaying()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()


def _contiguous(tensors: Tensors, names: list[str]) -> dict[str, Any]:
    parts = {}
    for name in names:
        with contextlib.suppress(ValueError):
            parts[name] = tensors.memory(name)
    return parts


def _load(tensors: Tensors, names: list[str], sizes: list[int], buffer: Buffer) -> None:
    start = 0
    for name, size in zip(names, sizes, strict=True):
        if size:
            tensors.load(name, buffer[start : start + size])
        start += size
