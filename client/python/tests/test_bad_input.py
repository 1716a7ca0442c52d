"""Each mistake raises an ordinary error that names its cause, and harms nothing."""

import math

import numpy as np
import pytest

import laneway
from rig import Dev, echo

MISTAKES = [
    ("peer.call(0, np.zeros((4, 4))[:, 1])", ValueError, "body is not C-contiguous"),
    ("peer.call(0, [b'', np.zeros((4, 4)).T])", ValueError, "part 1 of the body is not C-contiguous"),
    ("me.read(handle, np.zeros(8)[::-1])", ValueError, "buffer is not C-contiguous"),
    ("me.read(handle, b'fixed')", ValueError, "buffer is read-only"),
    ("me.read(handle, memoryview(me.alloc(4)).toreadonly())", ValueError, "read-only"),
    ("peer.call(0, b'', into=np.frombuffer(b'fixed', 'u1'))", ValueError, "into is read-only"),
    ("me.export(memoryview(me.alloc(4)).toreadonly(), writable=True)", ValueError, "read-only"),
    ("me.read(handle, np.array([None]))", TypeError, "Python objects"),
    ("me.read(handle, np.zeros(1, [('a', 'i4'), ('b', 'O')]))", TypeError, "Python objects"),
    ("me.read(handle, np.array(['x'], 'T'))", TypeError, "Python objects"),
    ("me.read(handle, closed)", ValueError, "buffer is closed"),
    ("me.export(closed)", ValueError, "buffer is closed"),
    ("peer.send(0, closed)", ValueError, "buffer is closed"),
    ("memoryview(closed)", ValueError, "buffer is closed"),
    ("closed[:1]", ValueError, "buffer is closed"),
    ("peer.call(0, b'', timeout=-1)", ValueError, "timeout must be 0 or more"),
    ("me.recv(0, timeout=math.nan)", ValueError, "timeout must be 0 or more seconds, or math.inf, not nan"),
    ("me.recv(0).result(-math.inf)", ValueError, "timeout must be"),
    ("me.peer('ps', 0, timeout='1s')", TypeError, "timeout must be a number of seconds, not str"),
    ("me.export(me.alloc(1), ttl=-1)", ValueError, "ttl must be"),
    ("laneway.wait([], math.nan)", ValueError, "timeout must be"),
    ("laneway.join('job', timeout=-1)", ValueError, "timeout must be"),
    ("laneway.join('job', local_rank=-1)", ValueError, "local_rank must be from 0"),
    ("laneway.join('job', near='gpu')", laneway.Denied, "gpu"),
    ("laneway.wait([1])", TypeError, "Future"),
    ("laneway.wait([], return_when='ANY')", ValueError, "return_when"),
    ("peer.call(0, 'text')", TypeError, "body must be a bytes-like object or a tensor, not str"),
    ("peer.call(0, [1, 2])", TypeError, "part 0 of the body must be a bytes-like object or a tensor, not int"),
    ("peer.call('get', b'')", TypeError, "op must be an integer, not str"),
    ("peer.call(2**32, b'')", ValueError, "op must be from 0 to 2"),
    ("peer.send(-1, b'')", ValueError, "tag must be from 0 to 2"),
    ("me.recv(0, peer='ps')", TypeError, "Peer"),
    ("ps.recv(0, peer=peer)", ValueError, "another member"),
    ("me.peer('pss', 0)", laneway.Denied, "not connected to a role"),
    ("me.alloc(-1)", ValueError, "size must be from 0"),
    ("me.alloc(1.5)", TypeError, "size must be an integer"),
    ("me.alloc(2**60)", laneway.LimitExceeded, "1 TiB"),
    ("me.alloc(8)[::2]", ValueError, "no step"),
    ("me.alloc(8)[8]", IndexError, "outside"),
    ("me.alloc(8).__setitem__(slice(2), b'abc')", ValueError, "3 bytes"),
    ("me.export([bytearray(1), b'fixed'], writable=True)", ValueError, "part 1 of the list is read-only"),
    ("me.export([me.alloc(8)] * 2, writable=True)", laneway.OutOfRange, "parts 0 and 1 of the list overlap"),
    ("me.read(handle, [bytearray(8)] * 2).result()", laneway.OutOfRange, "parts 0 and 1 of the list overlap"),
    ("me.read(handle, [[bytearray(8)]])", TypeError, "part 0 of the list must be"),
    ("me.role_size('pss')", laneway.Denied, "no role .pss."),
    ("me.recv(0).add_done_callback(1)", TypeError, "callback must be callable"),
    ("me.requests().poll(-1)", ValueError, "timeout must be"),
    ("me.read('handle', bytearray(1))", TypeError, "handle must be a bytes-like"),
    ("me.read(handle, bytearray(1), -1)", ValueError, "offset must be from 0"),
    ("me.write(handle, b'', notify=7)", TypeError, "notify must be a tuple"),
    ("me.write_many(handle, b'x', np.zeros((2, 2), int))", ValueError, "shape"),
    ("me.write_many(handle, b'x', np.zeros((2, 3)))", TypeError, "integers"),
    ("me.write_many(handle, b'x', np.zeros((2, 3), '>i8'))", TypeError, "byte order"),
    ("me.write_many(handle, b'x', np.array([[0, 0, 1], [0, -1, 1]]))", ValueError, "row 1 of ranges has a negative"),
    ("me.write_many(handle, b'x', [(0, 1)])", ValueError, "three integers"),
    ("me.write_many(handle, b'x', 3)", TypeError, "ranges must be rows"),
    ("me.requests().batches(0)", ValueError, "at least 1"),
    ("laneway.Buffer(8)", TypeError, "alloc"),
    ("laneway.Member()", TypeError, "Member"),
]


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    with Dev(tmp_path_factory.mktemp("dev")) as dev:
        ps, me = dev.join("ps-0"), dev.join("trainer-0")
        echo(ps)
        export, closed = ps.export(ps.alloc(64), writable=True), me.alloc(8)
        closed.close()
        modules = {"laneway": laneway, "math": math, "np": np}
        yield modules | {"ps": ps, "me": me, "peer": me.peer("ps", 0), "handle": export.handle, "closed": closed}


@pytest.mark.parametrize(("mistake", "error", "words"), MISTAKES, ids=[mistake for mistake, _, _ in MISTAKES])
def test_a_mistake_names_its_cause(names, mistake, error, words):
    with pytest.raises(error, match=words):
        eval(mistake, names)
    assert names["peer"].call(0, b"still here").result() == b"still here"


def test_unusual_arrays_of_plain_data_are_bodies(names):
    for body in np.array(["2026-01-01"], "M8[D]"), np.zeros(2, [("Odd", "i4")]), np.zeros((0, 3)), np.float32(1):
        assert names["peer"].call(np.uint8(0), body).result() == body.tobytes()


def test_a_closed_member_says_so(trainer, to_ps):
    buffer = trainer.alloc(1)
    trainer.close()
    trainer.close()
    for use in trainer.ready, lambda: trainer.alloc(1), lambda: trainer.export(buffer), lambda: to_ps.call(0, b""):
        with pytest.raises(laneway.Cancelled, match="has been closed"):
            use()


def test_a_bad_reply_leaves_the_request_to_be_answered_once(ps, to_ps):
    call, request = to_ps.call(0, b""), next(ps.requests())
    with pytest.raises(TypeError):
        request.reply("text")
    request.reply(b"bytes")
    with pytest.raises(ValueError, match="answered already"):
        request.fail(1, "")
    assert call.result() == b"bytes"
