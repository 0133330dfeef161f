"""The HTTP server, on the hub: its limits, the token, and which route answers."""

import base64
import binascii
import contextlib
import hmac
import json
import logging
import socket
from collections.abc import Callable, Sequence
from http import HTTPStatus
from http.client import HTTPException
from typing import Any, NamedTuple

import gevent
from gevent.pywsgi import WSGIHandler, WSGIServer

import idl
from psserver import limits
from psserver.errors import PSError
from psserver.server.options import Options
from psserver.server.rpc import listener
from psserver.server.rpc.budget import Budget

log = logging.getLogger(__name__)

TEXT = "text/plain; charset=utf-8"

_SLOWEST = 50_000  # bytes a second, of a body
_STATUS_OF = {idl.ErrorCode.INVALID: 400, idl.ErrorCode.LIMIT: 413, idl.ErrorCode.INTERNAL: 500}
_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
_ALWAYS = [("Cache-Control", "no-store"), ("X-Content-Type-Options", "nosniff")]


class Response(NamedTuple):
    status: int
    kind: str
    body: bytes
    headers: Sequence[tuple[str, str]] = ()

    @classmethod
    def of(cls, document: object, status: int = 200) -> "Response":
        return cls(status, "application/json", json.dumps(document, separators=(",", ":")).encode())


class Refusal(Exception):
    """Both protocols have one form for an error."""

    def __init__(self, status: int, message: str, *headers: tuple[str, str]) -> None:
        super().__init__(message)
        self.response = Response.of({"error": message}, status)._replace(headers=headers)


class Request:
    def __init__(self, environ: dict[str, Any], token: bytes | None, budget: Budget) -> None:
        self.path: str = environ["PATH_INFO"].encode("latin-1").decode(errors="replace")
        self.is_trusted = token is None or hmac.compare_digest(_offered(environ), token)
        self._environ, self._budget, self.reserved = environ, budget, 0

    def header(self, name: str) -> str | None:
        return self._environ.get("HTTP_" + name.upper().replace("-", "_"))

    def require(self, method: str, *, token: bool = True) -> None:
        if token and not self.is_trusted:
            challenge = "WWW-Authenticate", 'Basic realm="psserver", charset="UTF-8"'
            raise Refusal(401, "give the token as the password, or as a bearer token", challenge)
        if self._environ["REQUEST_METHOD"] not in (allowed := ("GET", "HEAD") if method == "GET" else (method,)):
            raise Refusal(405, f"this route takes {method}", ("Allow", ", ".join(allowed)))

    def body(self) -> bytes:
        if self.header("Content-Encoding") not in (None, "identity"):
            raise Refusal(415, "the body must not be compressed")
        size = int(
            self._environ.get("CONTENT_LENGTH") or limits.HTTP_BODY_BYTES * bool(self.header("Transfer-Encoding"))
        )
        too_large = f"the body has over {limits.HTTP_BODY_BYTES:,} bytes; send fewer samples"
        if size > limits.HTTP_BODY_BYTES:
            raise Refusal(413, too_large, ("Connection", "close"))
        deadline, parts = self._environ["psserver.deadline"], list[bytes]()
        try:
            while part := self._environ["wsgi.input"].read(limits.MIB):
                if parts or len(part) == limits.MIB:  # the limit on connections bounds the small ones
                    self._budget.acquire(len(part))
                    self.reserved += len(part)
                    deadline.restart(limits.HTTP_SECONDS + limits.MIB / _SLOWEST)
                parts.append(part)
                if self.reserved > limits.HTTP_BODY_BYTES:
                    raise Refusal(413, too_large, ("Connection", "close"))
        except _TooSlow:
            deadline.restart(1)
            raise Refusal(408, "the body came too slowly", ("Connection", "close")) from None
        except OSError:
            raise Refusal(400, "the body is cut short or malformed", ("Connection", "close")) from None
        deadline.stop()
        return b"".join(parts)


Route = Callable[[Request], Response | None]  # None where the path is not its own


class _TooSlow(ConnectionError):
    pass


class _Deadline:
    """For a whole part of a request, so that a peer cannot hold a connection by a byte now and then."""

    def __init__(self) -> None:
        self._timeout: gevent.Timeout | None = None

    def restart(self, seconds: float) -> None:
        self.stop()
        self._timeout = gevent.Timeout.start_new(seconds, _TooSlow())

    def stop(self) -> None:
        if self._timeout is not None:
            self._timeout.close()
            self._timeout = None


class _Handler(WSGIHandler):
    def handle(self) -> None:
        self._deadline = _Deadline()
        with contextlib.suppress(OSError):
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                super().handle()
            finally:
                self._deadline.stop()

    def handle_one_request(self) -> Any:
        self._deadline.restart(limits.HTTP_SECONDS)
        return super().handle_one_request()

    def read_request(self, line: str) -> bool:
        """False is answered with 400, and prints no traceback."""
        try:
            return bool(super().read_request(line))
        except (OSError, ValueError, HTTPException):
            return False

    def get_environ(self) -> Any:
        return super().get_environ() | {"psserver.deadline": self._deadline}

    def log_request(self) -> None:
        pass

    def handle_error(self, *_: Any) -> None:
        """The application raises nothing, so this is a peer that went away or stalled."""
        self.close_connection = True


class _Server(WSGIServer):
    handler_class = _Handler

    def do_handle(self, sock: Any, *arguments: Any) -> None:
        sock.settimeout(limits.HTTP_SECONDS)
        super().do_handle(sock, *arguments)

    def wrap_socket_and_handle(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # a peer that does not speak TLS
            super().wrap_socket_and_handle(*arguments)


def serve(sock: socket.socket, routes: Sequence[Route], options: Options) -> None:
    token = None if options.credentials.token is None else options.credentials.token.encode(errors="surrogateescape")
    budget = Budget(limits.PREDICT_BYTES, limits.HTTP_SECONDS / 2)

    def application(environ: dict[str, Any], start: Callable[..., Any]) -> list[bytes]:
        request = Request(environ, token, budget)
        try:
            status, kind, body, headers = _respond(
                request, routes, environ["psserver.deadline"], environ["REQUEST_METHOD"]
            )
        finally:
            budget.release(request.reserved)
        environ["psserver.deadline"].restart(limits.HTTP_SECONDS + len(body) / _SLOWEST)
        start(_LINES[status], [("Content-Type", kind), ("Content-Length", str(len(body))), *_ALWAYS, *headers])
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    listener.listen(sock)
    tls: dict[str, Any] = {} if options.policy.tls is None else {"ssl_context": options.policy.tls}
    _Server(sock, application, spawn=limits.HTTP_CONNECTIONS, log=None, error_log=None, **tls).start()


def _respond(request: Request, routes: Sequence[Route], deadline: _Deadline, method: str) -> Response:
    if method != "POST":
        deadline.stop()
    try:
        for route in routes:
            if (response := route(request)) is not None:
                return response
        request.require(method)
        raise Refusal(404, "there is no such route")
    except Refusal as refusal:
        return refusal.response
    except PSError as error:
        return Refusal(_STATUS_OF.get(error.code, 503), str(error)).response
    except Exception as error:
        log.exception("warning: %r failed", request.path[:100])
        return Refusal(500, f"the server failed ({type(error).__name__}); see its log").response


def _offered(environ: dict[str, Any]) -> bytes:
    scheme, _, value = environ.get("HTTP_AUTHORIZATION", "").encode("latin-1", "replace").partition(b" ")
    if scheme.lower() == b"basic":
        with contextlib.suppress(binascii.Error):
            return base64.b64decode(value).partition(b":")[2]
    return bytes(value.strip()) if scheme.lower() == b"bearer" else b""
