"""Each trap that a peer can spring in thriftpy2, gevent or zstandard, on a ps with capped memory."""

import socket
import struct
import threading

import numpy as np
import pytest
import zstandard
from thriftpy2.thrift import TApplicationException, TMessageType

import idl
from psserver import Client, PSError, limits
from tests.daemons import Daemons, assert_one_line, run, until
from tests.psserver.wire.test_codecs import sealed
from tests.sockets import call_frame, connect, dial, framed, header, is_closed, parse

HUGE = struct.pack("!i", 2**31 - 1)


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with Daemons(tmp_path_factory.mktemp("hostile")) as daemons:
        yield daemons.plain_store("--stall-timeout", 0.5)


@pytest.fixture
def address(capped):
    """Whatever the test does, it changes nothing, and a healthy client is served after it."""
    with Client(capped.address, timeout=0) as healthy:
        healthy.initialize({"w": np.zeros(10, "f4")})
        before = healthy.download()
        yield capped.address
        after = healthy.exchange({"w": np.ones(10)})
    np.testing.assert_array_equal(after["w"], before["w"] - 1)
    assert "Traceback" not in capped.output


def upload_frame(data, codec=idl.Codec.RAW, tensor=0, total=None, **fields):
    piece = idl.Piece(total=len(data) if total is None else total, chunks=[bytes(data)])
    blob = idl.Blob(sections=[idl.Section(tensor=tensor, size=len(data), codec=codec)], piece=piece)
    return call_frame("upload", session="s", upload=idl.Upload(**{"sequence": 1, "blob": blob} | fields))


def lossless(frame):
    return upload_frame(sealed(bytes(30) + struct.pack("<Q", len(frame)) + frame), idl.Codec.LOSSLESS)


def bomb():
    compressor = zstandard.ZstdCompressor(1).compressobj(1 << 31)
    return b"".join(compressor.compress(bytes(1 << 24)) for _ in range(128)) + compressor.flush()


def echo(body):
    return framed(header("Store:echo") + body)


def piece(**fields):
    return call_frame("stage", piece=idl.Piece(**fields))


REFUSED = {
    "two billion voids": (lambda: echo(b"\x0f\x00\x09\x01" + HUGE + b"\0"), "more bytes"),
    "a few voids": (lambda: echo(b"\x0f\x00\x09\x01\x00\x00\x00\x01\0"), "not a Thrift type"),
    "huge map": (lambda: echo(b"\x0d\x00\x09\x0b\x0b" + HUGE + b"\0"), "more bytes"),
    "too many values": (lambda: echo(b"\x0f\x00\x09\x0c\x00\x10\x00\x00" + bytes(1 << 20) + b"\0"), "values"),
    "overstated length": (lambda: echo(b"\x0b\x00\x01\x00\x00\x10\x00ab\0"), "more bytes"),
    "negative length": (lambda: echo(b"\x0b\x00\x01\xff\xff\xff\xff\0"), "more bytes"),
    "deep nesting": (lambda: echo(b"\x0c\x00\x09" * 5000), "nests deeper"),
    "wrong field type": (lambda: echo(b"\x08\x00\x01\x00\x00\x00\x01\0"), "Thrift type 8"),
    "missing field": (lambda: framed(header("Store:upload") + b"\0"), "required"),
    "too much text": (lambda: call_frame("join", session="s" * 3_000_000), "bytes of text"),
    "long name": (lambda: call_frame("join", session="t", name="n" * 1000), "characters"),
    "bad UTF-8": (lambda: framed(header("Store:join") + b"\x0b\x00\x01\x00\x00\x00\x01\xff\0"), "UTF-8"),
    "unknown enum": (lambda: upload_frame(bytes(40), kind=99), "not a Kind"),
    "unknown session": (lambda: call_frame("claim", session="nobody"), "join first"),
    "wrong size": (lambda: upload_frame(bytes(1_000_000)), "expected 40"),
    "no such tensor": (lambda: upload_frame(bytes(40), tensor=-1), "no tensor -1"),
    "NaN": (lambda: upload_frame(np.full(10, np.nan, "f4").tobytes()), "NaN"),
    "NaN scale": (lambda: upload_frame(bytes(40), kind=idl.Kind.DELTA, scale=np.nan), "scale"),
    "no samples": (lambda: upload_frame(bytes(40), samples=0), "samples"),
    "unfinished blob": (lambda: upload_frame(bytes(40), total=80), "short"),
    "terabyte blob": (lambda: piece(total=1 << 40, chunks=[]), "limit"),
    "overfull blob": (lambda: piece(total=1, chunks=[b"ab"]), "more bytes than"),
    "piece out of turn": (lambda: piece(total=9, offset=4, chunks=[b"a"]), "starts at byte 4"),
    "nothing to fetch": (lambda: call_frame("fetch"), "no piece"),
    "zstd bomb": (lambda: lossless(bomb()), "would decompress to 2,147,483,648"),
    "truncated zstd": (lambda: lossless(zstandard.compress(bytes(range(10)))[:-3]), "corrupt"),
    "flipped bit": (lambda: upload_frame(bytes([1]) + bytes(sealed(bytes(20)))[1:], idl.Codec.BF16), "checksum"),
    "repeated tensor": (lambda: call_frame("download", session="s", download=idl.Download(tensors=[0, 0])), "twice"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_bad_call_gets_a_short_reason_and_its_connection_goes_on(address, name):
    frame, cause = REFUSED[name]
    with dial(address) as sock:
        sock.sendall(call_frame("join", session="s"))
        assert parse(sock, idl.Store.join_result).failure is None
        sock.sendall(frame())
        message = parse(sock, idl.Store.echo_result).failure.message
        assert cause in message
        assert len(message) < 200
        sock.sendall(call_frame("echo", payload=b"still here"))
        assert parse(sock, idl.Store.echo_result).success == b"still here"


@pytest.mark.parametrize("name", ["Store:nope", "Nope:echo", "echo", "Store:store", "a:b:c"])
def test_unknown_method_is_answered(address, name):
    with dial(address) as sock:
        sock.sendall(framed(header(name) + b"\0"))
        assert parse(sock, TApplicationException).type == TApplicationException.UNKNOWN_METHOD


def test_oversized_frame_is_refused_with_the_limit(address):
    with dial(address) as sock:
        sock.sendall(call_frame("echo", payload=bytes(limits.FRAME_BYTES)))
        assert "limit of 16,384,000" in parse(sock, idl.Store.echo_result).failure.message


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\n\r\n",
        header("Store:echo") + b"\0",  # unframed
        framed(header("Store:echo", TMessageType.ONEWAY) + b"\0"),
        framed(b""),
        call_frame("echo", payload=bytes(1000))[:500],  # and then silence
        piece(total=1_000_000, chunks=[b"a"]),  # and then silence
    ],
    ids=["http", "unframed", "oneway", "empty", "stalled frame", "stalled blob"],
)
def test_peer_that_makes_no_sense_or_stalls_is_dropped(address, data):
    with dial(address) as sock:
        sock.sendall(data)
        assert is_closed(sock)


def test_slow_reader_is_not_dropped_while_it_makes_progress(address):
    with dial(address) as sock:
        sock.sendall(call_frame("echo", payload=bytes(16_000_000)))
        received = 0
        while received < 16_000_000:
            threading.Event().wait(0.05)  # the pace is the point: in all, longer than the stall timeout
            data = sock.makefile("rb", 0).read(min(1 << 20, 16_000_000 - received))
            assert data
            received += len(data)


def test_second_ps_cannot_take_the_port(address, tmp_path):
    assert_one_line(run("ps-daemon", "--cluster-spec", address, "--model", "none", cwd=tmp_path), 1, "already in use")


def test_connections_are_limited_with_a_clear_refusal(daemons):
    ps = daemons.plain_store("--max-connections", 2)
    with connect(ps.address) as healthy:
        with connect(ps.address), pytest.raises(PSError, match="2 connections, its --max-connections"):
            Client(ps.address, timeout=0)
        assert healthy.call("echo", payload=b"a") == b"a"
    with Client(ps.address) as client:
        assert client.get_global_status().state == "serving"


def test_bytes_in_flight_make_a_caller_wait_and_then_refuse_it(daemons):
    ps = daemons.plain_store("--max-in-flight", 4, "--stall-timeout", 3)
    with connect(ps.address) as holder, connect(ps.address) as other:
        with pytest.raises(PSError, match="4,194,304 bytes in flight; raise its --max-in-flight"):
            other.call("echo", payload=bytes(5 << 20))
        holder.call("stage", piece=idl.Piece(total=3 << 20, chunks=[]))
        assert other.call("echo", payload=b"small calls pass") == b"small calls pass"
        with pytest.raises(PSError, match="in flight") as refusal:
            other.call("echo", payload=bytes(2 << 20))
        assert refusal.value.code == idl.ErrorCode.BUSY
        with dial(ps.address) as waiting:
            sender = threading.Thread(target=waiting.sendall, args=(call_frame("echo", payload=bytes(2 << 20)),))
            sender.start()
            holder.close()
            assert len(parse(waiting, idl.Store.echo_result).success) == 2 << 20
            sender.join()


def test_blob_beyond_the_memory_cap_is_refused(daemons):
    ps = daemons.plain_store()
    with connect(ps.address) as peer:
        with pytest.raises(PSError, match="no memory"):
            peer.call("stage", piece=idl.Piece(total=2 << 30, chunks=[]))
        assert peer.call("echo", payload=b"a") == b"a"


@pytest.mark.parametrize(
    "reply",
    [
        framed(header("challenge", TMessageType.REPLY) + b"\x0f\x00\x09\x01" + HUGE + b"\0"),
        framed(header("challenge", TMessageType.REPLY, 7) + b"\x0b\x00\x00\x00\x00\x00\x00\0"),
        framed(header("challenge", TMessageType.REPLY) + b"\0"),
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
    ],
    ids=["voids", "wrong sequence id", "empty", "http"],
)
def test_client_checks_replies_too(reply):
    accepted = []
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            accepted.append(server.accept()[0])
            accepted[0].sendall(reply)

        threading.Thread(target=answer, daemon=True).start()
        with pytest.raises(PSError, match="does not answer as a ps should"):
            Client(f"127.0.0.1:{server.getsockname()[1]}")
        until(lambda: accepted)[0].close()
