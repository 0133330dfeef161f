"""A stand-in for the WebHDFS operations that fsspec uses. Like HDFS, it does not rename over a file."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _reply(self, body=b"", code=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def _serve(self):
        url, root = urlsplit(self.path), self.server.root
        query, path = dict(parse_qsl(url.query)), root / unquote(url.path).removeprefix("/webhdfs/v1").lstrip("/")
        operation, body = query["op"], self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if operation in ("CREATE", "APPEND", "OPEN") and "node" not in query:
            return self._reply(code=307, Location=f"http://{self.headers['Host']}{self.path}&node=data")
        if operation in ("OPEN", "GETFILESTATUS", "LISTSTATUS", "RENAME") and not path.exists():
            return self._reply({"RemoteException": {"exception": "FileNotFoundException", "message": url.path}}, 404)
        return self._reply(self._do(operation, path, query, body))

    def _do(self, operation, path, query, body):
        def status(each, name=""):
            return {"pathSuffix": name, "length": each.stat().st_size, "type": "DIRECTORY" if each.is_dir() else "FILE"}

        if operation == "GETFILESTATUS":
            return {"FileStatus": status(path)}
        if operation == "LISTSTATUS":
            entries = [status(each, each.name) for each in path.iterdir()] if path.is_dir() else [status(path)]
            return {"FileStatuses": {"FileStatus": entries}}
        if operation == "OPEN":
            return path.read_bytes()[int(query.get("offset", 0)) :][: int(query.get("length", 1 << 40))]
        if operation == "RENAME":
            target = self.server.root / query["destination"].lstrip("/")
            return {"boolean": not target.exists() and bool(path.rename(target))}
        if operation == "MKDIRS":
            path.mkdir(parents=True, exist_ok=True)
        elif operation == "DELETE":
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("wb" if operation == "CREATE" else "ab") as file:
                file.write(body)
        return {"boolean": True}

    do_GET = do_PUT = do_POST = do_DELETE = _serve


@contextlib.contextmanager
def serving(root):
    """The URL of the folder `root`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root = root
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"webhdfs://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
