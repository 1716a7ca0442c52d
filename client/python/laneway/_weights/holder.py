"""What a publisher and a subscriber both do: tell subscribers of the version that they hold, from a thread."""

import contextlib
import json
import logging
import math
import threading
import zlib
from collections.abc import Iterator
from typing import Any

from .. import Cancelled, Error, Event, Future, Member, Peer
from .version import Version

# The thread cannot wait for a message and an event at once, so it looks for events this often.
_EVENT_POLL = 0.05

Message = dict[str, Any]


def tag_of(name: str, *, publisher: bool) -> int:
    return 0xFFFF_4C57_0000_0000 | zlib.crc32(name.encode()) & ~1 | publisher


def seconds(timeout: float | None) -> float:
    """As a lock takes it."""
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, or None, not {timeout}")
    return min(math.inf if timeout is None else timeout, threading.TIMEOUT_MAX / 2)


class Holder:
    """Its state belongs to whoever holds `_changed`."""

    def __init__(self, me: Member, name: str, *, publisher: bool) -> None:
        self._me = me
        self._name = name
        self._inbox = tag_of(name, publisher=publisher)
        self._changed = threading.Condition()
        self._closed = False
        self._gone: set[Peer] = set()
        self._offer: Message = {"kind": "offer", "version": None}
        self._offer_body = json.dumps(self._offer).encode()
        # Those who have subscribed, each with the send of the last offer.
        self._audience: dict[Peer, Future[None] | None] = {}
        self._events = me.events()
        self._receive = me.recv(self._inbox, timeout=math.inf)
        self._thread = threading.Thread(target=self._serve, name="laneway-weights", daemon=True)

    def _send(self, peer: Peer, message: Message | bytes, *, publisher: bool = False) -> "Future[None] | None":
        body = message if isinstance(message, bytes) else json.dumps(message).encode()
        with contextlib.suppress(Error):
            return peer.send(tag_of(self._name, publisher=publisher), body, timeout=math.inf)
        return None

    def _send_offer(self, peer: Peer) -> None:
        # One that has not left yet is out of date.
        if last := self._audience.get(peer):
            last.cancel()
        self._audience[peer] = self._send(peer, self._offer_body)

    def _hold(self, version: Version | None, handle: bytes = b"") -> None:
        with self._changed:
            if version is not None or self._offer["version"] is not None:
                self._offer = {"kind": "offer", "version": version, "handle": handle.hex()}
                self._offer_body = json.dumps(self._offer).encode()
                for peer in self._audience:
                    self._send_offer(peer)

    def _on_event(self, event: Event) -> None:
        if event.kind == "gone":
            self._gone.add(event.peer)
            self._forget(event.peer)

    def _forget(self, peer: Peer) -> None:
        self._audience.pop(peer, None)

    def _on_message(self, peer: Peer, message: Message) -> None:
        if message["kind"] == "subscribe":
            self._send_offer(peer)
        elif message["kind"] == "leave":
            self._forget(peer)

    def _messages(self) -> Iterator[tuple[Peer, bytes] | None]:
        while True:
            try:
                message = self._receive.result(_EVENT_POLL)
            except TimeoutError:
                yield None
                continue
            with self._changed:
                is_last = self._closed
                if not is_last:
                    self._receive = self._me.recv(self._inbox, timeout=math.inf)
            yield message.peer, message.body
            if is_last:
                return

    def _serve(self) -> None:
        try:
            with contextlib.suppress(Error):
                for received in self._messages():
                    with self._changed:
                        while event := self._events.poll():
                            self._on_event(event)
                        if received:
                            self._dispatch(*received)
                        self._changed.notify_all()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify_all()

    def _dispatch(self, peer: Peer, body: bytes) -> None:
        try:
            message = json.loads(body)
            # The news that a peer has gone can overtake its last messages, and that it has finished still holds.
            if peer not in self._gone or message["kind"] == "done":
                self._on_message(peer, message)
        except (KeyError, TypeError, ValueError):
            logging.getLogger("laneway").warning("%s sent something else under the tag of the weights", peer)

    def _check_open(self) -> None:
        if self._closed:
            raise Cancelled(f"this {type(self).__name__} or its member has been closed")

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            with contextlib.suppress(Error):
                self._receive.cancel()
        self._thread.join()
        for peer in self._audience:
            self._send(peer, {"kind": "leave"})
        self._audience.clear()
