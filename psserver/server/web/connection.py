"""HTTP/1.1 on one socket, under deadlines. httptools does the parsing. Greenlets only."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from email.utils import formatdate
from http import HTTPStatus
from typing import Any

import gevent
import httptools

from psserver import limits

SLOWEST = 50_000  # bytes a second, of a body

_READ_BYTES, _TICK_SECONDS = 1 << 16, 0.5
_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}


class Malformed(OSError):
    pass


@dataclass(slots=True)
class Message:
    """A request, as far as it has arrived."""

    method: str = ""  # empty until the head is whole
    target: bytes = b""
    headers: dict[bytes, bytes] = field(default_factory=dict)  # named in lower case
    body: bytearray = field(default_factory=bytearray)
    is_whole: bool = False
    keeps_alive: bool = False


@functools.lru_cache(1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


class Connection:
    def __init__(self, sock: Any) -> None:
        self.sock = sock
        self._parser, self._is_broken = httptools.HttpRequestParser(self), False
        self._message, self._arrived = Message(), deque[Message]()
        self._deadline = math.inf

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Within it, a deadline that passes raises TimeoutError. A timer for each would cost more than a request."""

        def check(greenlet: Any) -> None:
            if time.monotonic() > self._deadline:
                self._deadline = math.inf
                greenlet.throw(TimeoutError())

        timer = gevent.get_hub().loop.timer(_TICK_SECONDS, _TICK_SECONDS)
        timer.start(check, gevent.getcurrent())
        try:
            yield
        finally:
            timer.stop()
            timer.close()

    def allow(self, seconds: float) -> None:
        """For a whole part of a request, so that a peer cannot hold a connection by a byte now and then."""
        self._deadline = time.monotonic() + seconds

    def next_request(self) -> Message:
        """Returns once it has the head."""
        if self._arrived:  # a peer that sends many at once must not keep the hub to itself
            gevent.sleep(0)
        self.allow(limits.HTTP_SECONDS)
        size = 0
        while not self._arrived:
            if size > limits.HTTP_HEAD_BYTES:
                raise Malformed(f"the request's head has over {limits.HTTP_HEAD_BYTES:,} bytes")
            size += self.receive()
        self.allow(math.inf)
        return self._arrived.popleft()

    def receive(self) -> int:
        """Parses what comes next, and returns its size."""
        if self._is_broken:
            raise Malformed("the request is not HTTP/1.1")
        if not (data := self.sock.recv(_READ_BYTES)):
            raise ConnectionError
        self._parse(data)
        return len(data)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserError:
                self._is_broken = True
                return
            except httptools.HttpParserUpgrade as offer:
                # Java's client offers HTTP/2 by default, and the parser then skips the body. So it gets the head again.
                message, self._parser = self._arrived.pop(), httptools.HttpRequestParser(self)
                if message.headers.pop(b"upgrade", None) is None:  # CONNECT
                    self._is_broken = True
                    return
                lines = (b"%s %s HTTP/1.1" % (message.method.encode(), message.target),)
                data = b"\r\n".join([*lines, *map(b": ".join, message.headers.items()), b"", data[offer.args[0] :]])

    def reply(self, status: int, headers: Sequence[tuple[str, str]], body: bytes, *, is_last: bool) -> None:
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers])
        ending = f"Date: {_date(int(time.time()))}\r\nConnection: {'close' if is_last else 'keep-alive'}\r\n\r\n"
        whole = (_LINES[status] + fields + ending).encode() + body
        self.allow(limits.HTTP_SECONDS + len(body) / SLOWEST)
        if (sent := self.sock.send(whole)) < len(whole):
            self.sock.sendall(memoryview(whole)[sent:])

    def drain(self) -> None:
        """To close with input unread would reset the connection, and the peer might lose the reply."""
        self.allow(limits.HTTP_SECONDS)
        while self.sock.recv(_READ_BYTES):
            gevent.sleep(0)

    # The parser calls these.

    def on_message_begin(self) -> None:
        self._message = Message()

    def on_url(self, part: bytes) -> None:
        self._message.target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._message.method:  # or it is a trailer
            self._message.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._message.method = self._parser.get_method().decode()
        self._message.keeps_alive = self._parser.should_keep_alive()
        self._arrived.append(self._message)

    def on_body(self, part: bytes) -> None:
        self._message.body += part

    def on_message_complete(self) -> None:
        self._message.is_whole = True
