"""The Python twin of member.rs, which describes the traffic. It uses only what the first release's package has.

Usage: member.py MEMBERS STOP_FILE
"""

import itertools
import os
import sys
import threading
import traceback
from dataclasses import dataclass
from pathlib import Path

import laneway

EXPORT_SIZE = 1100 << 10
MESSAGE_SIZES = [100_000, 0, 3000, 40]
REQUEST_SIZES = [70_000, 24]
REPLY_SIZES = [900, 150_000]
PERIOD = 65_521
FROM_OWNER = 1 << 63
LAST = 1 << 62
ECHO = 2**32 - 1


def make_noise() -> bytes:
    state = 1
    period = bytearray()
    for _ in range(PERIOD):
        state = (state * 1_664_525 + 1_013_904_223) % 2**32
        period.append(state >> 24)
    return bytes(period) * (EXPORT_SIZE // PERIOD + 2)


NOISE = make_noise()


@dataclass
class Round:
    sender: int
    number: int

    def part(self, part: int, size: int) -> bytes:
        start = (self.sender * 7919 + self.number * 16 + part) % PERIOD
        return NOISE[start : start + size]

    def data(self) -> bytes:
        return self.part(0, EXPORT_SIZE >> (self.number % 5))

    def message(self, index: int) -> tuple[int, bytes]:
        return self.number << 8 | index, self.part(1 + index, MESSAGE_SIZES[index])

    def request(self, index: int) -> bytes:
        return self.part(5 + index, REQUEST_SIZES[index])

    def reply(self, index: int) -> bytes:
        return self.part(7 + index, REPLY_SIZES[index])

    def encoded(self) -> bytes:
        return self.number.to_bytes(4, "little")


def say(line: str) -> None:
    """Writes a line at one go, so that those of two threads cannot mix."""
    os.write(sys.stdout.fileno(), f"{line}\n".encode())


def send(me: laneway.Member, peer: laneway.Peer, stop_file: Path) -> None:
    def from_owner() -> bytes:
        return me.recv(FROM_OWNER, mask=FROM_OWNER, peer=peer).result().body

    handle = from_owner()
    this = Round(me.rank, 0)
    while not stop_file.exists():
        sends = [peer.send(*this.message(index)) for index in range(3)]
        calls = [peer.call(2 * this.number + index, this.request(index)) for index in range(2)]
        write_and_read_back(me, handle, this)
        for sent in sends:
            sent.result()
        for index, call in enumerate(calls):
            assert call.result() == this.reply(index), f"a reply of {peer} is wrong"
        assert from_owner() == this.encoded()
        say(f"checked a round with rank {peer.rank}")
        this.number += 1
    peer.send(LAST, this.encoded()).result()


def write_and_read_back(me: laneway.Member, handle: bytes, this: Round) -> None:
    data = this.data()
    with me.alloc(len(data)) as buffer:
        if this.number % 2 == 0:
            buffer[:] = data
            me.write(handle, buffer, notify=this.message(3)).result()
            ordinary = bytearray(len(data))
            me.read(handle, ordinary).result()
            read = bytes(ordinary)
        else:
            ranges = [(1000, 1000, len(data) - 1000), (0, 0, 1000)]
            me.write_many(handle, data, ranges, notify=this.message(3)).result()
            me.read_many(handle, buffer, ranges).result()
            read = bytes(buffer)
    assert read == data, f"{this} read back other bytes than it wrote"


def receive(me: laneway.Member, peer: laneway.Peer) -> None:
    memory = me.alloc(EXPORT_SIZE)
    with me.export(memory, writable=True, to=peer) as export:
        peer.send(FROM_OWNER, export.handle).result()
        for number in itertools.count():
            this = Round(peer.rank, number)
            for index in range(len(MESSAGE_SIZES)):
                message = me.recv(0, mask=FROM_OWNER, peer=peer).result()
                if message.tag == LAST:
                    assert (index, message.body) == (0, this.encoded())
                    return
                assert (message.tag, message.body) == this.message(index), f"{message} came in {this}"
            assert bytes(memory).startswith(this.data()), f"{this} was notified before its data"
            peer.send(FROM_OWNER, this.encoded()).result()


def serve(me: laneway.Member) -> None:
    ran = set()
    for request in me.requests():
        if request.op == ECHO:
            request.reply(request.body)
            continue
        number, index = divmod(request.op, 2)
        this = Round(request.peer.rank, number)
        assert (this.sender, request.op) not in ran, f"{request} ran twice"
        ran.add((this.sender, request.op))
        assert request.body == this.request(index), f"{request} is wrong"
        request.reply(this.reply(index))
    raise AssertionError("the membership has ended")


def fail(failure: threading.ExceptHookArgs) -> None:
    say(f"failed: {''.join(traceback.format_exception(failure.exc_value))}")
    os._exit(1)


def main(members: int, stop_file: Path) -> None:
    threading.excepthook = fail
    me = laneway.join("compat")
    server = threading.Thread(target=serve, args=(me,), daemon=True)
    server.start()
    threads = []
    for peer in [me.peer(me.role, rank) for rank in range(members) if rank != me.rank]:
        threads.append(threading.Thread(target=receive, args=(me, peer)))
        threads.append(threading.Thread(target=send, args=(me, peer, stop_file)))
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    say("finished")
    server.join()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
