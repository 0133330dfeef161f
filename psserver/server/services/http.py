"""The page, /metrics and /healthz, on the hub. All of it is read-only."""

import base64
import binascii
import contextlib
import hmac
import socket
from collections.abc import Callable
from typing import Any

from gevent.pywsgi import WSGIServer

from psserver.observe import metrics, page
from psserver.observe.status import Status
from psserver.server.job.results import Results
from psserver.server.options import Options
from psserver.server.rpc import listener

_CONNECTIONS, _SILENCE_SECONDS = 64, 10.0
_TEXT = "text/plain; charset=utf-8"

Response = tuple[str, str, bytes]  # status, content type, body


class _Server(WSGIServer):
    def do_handle(self, sock: Any, *arguments: Any) -> None:
        sock.settimeout(_SILENCE_SECONDS)
        super().do_handle(sock, *arguments)

    def wrap_socket_and_handle(self, *arguments: Any) -> None:
        with contextlib.suppress(OSError):  # a peer that does not speak TLS
            super().wrap_socket_and_handle(*arguments)


def serve(sock: socket.socket, results: Results, options: Options) -> None:
    def application(request: dict[str, Any], start: Callable[..., Any]) -> list[bytes]:
        status, kind, body = _respond(request, results, options.credentials.token)
        headers = {
            "Content-Type": kind,
            "Content-Length": str(len(body)),
            "Cache-Control": "no-store",
            "Content-Security-Policy": page.POLICY + "; frame-ancestors 'none'",
            "X-Content-Type-Options": "nosniff",
            **({"WWW-Authenticate": 'Basic realm="psserver", charset="UTF-8"'} if status.startswith("401") else {}),
            **({"Allow": "GET, HEAD"} if status.startswith("405") else {}),
        }
        start(status, list(headers.items()))
        return [] if request["REQUEST_METHOD"] == "HEAD" else [body]

    listener.listen(sock)
    tls: dict[str, Any] = {} if options.policy.tls is None else {"ssl_context": options.policy.tls}
    _Server(sock, application, spawn=_CONNECTIONS, log=None, error_log=None, **tls).start()


def _respond(request: dict[str, Any], results: Results, token: str | None) -> Response:
    path = request["PATH_INFO"]
    if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
        return "405 Method Not Allowed", _TEXT, b"this port is read-only\n"
    trusted = token is None or hmac.compare_digest(_offered(request), token.encode(errors="surrogateescape"))
    if path == "/healthz":  # for probes, which hold no secrets, and so get no paths or names
        lines = [f"{p.kind}: {p.reason}\n" if trusted else f"{p.kind}\n" for p in results.status().problems or ()]
        return (
            ("503 Service Unavailable", _TEXT, "".join(lines).encode(errors="replace"))
            if lines
            else ("200 OK", _TEXT, b"ok\n")
        )
    if not trusted:
        return "401 Unauthorized", _TEXT, b"give the job's token as the password, or as a bearer token\n"
    if path == "/metrics":
        return "200 OK", metrics.CONTENT_TYPE, metrics.render(Status.of(results.status()))
    if path == "/":
        return (
            "200 OK",
            "text/html; charset=utf-8",
            page.render(results.document(), live=True).encode(errors="replace"),
        )
    return "404 Not Found", _TEXT, b"there are /, /metrics and /healthz\n"


def _offered(request: dict[str, Any]) -> bytes:
    scheme, _, value = request.get("HTTP_AUTHORIZATION", "").encode("latin-1", "replace").partition(b" ")
    if scheme.lower() == b"basic":
        with contextlib.suppress(binascii.Error):
            return base64.b64decode(value).partition(b":")[2]
    return bytes(value.strip()) if scheme.lower() == b"bearer" else b""
