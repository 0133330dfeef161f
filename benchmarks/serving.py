"""Single samples over HTTP: `psctl serve` against a plain web handler around `predict_on_batch`.

The callers are one process of raw sockets on the same machine. Give it `cnn` or `mlp`, the built-in models.
"""

import http.server
import json
import selectors
import socket
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.harness import await_line, command, started
from psserver.config.addresses import free_address

_SECONDS, _TURNS = 4, 3
_SAMPLE = np.random.default_rng(0).integers(0, 256, (1, 28, 28, 1))


def plain(path: str, port: int) -> None:
    import keras

    model = keras.saving.load_model(path)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm, wbufsize = "HTTP/1.1", True, -1

        def do_POST(self) -> None:
            samples = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["instances"]
            body = json.dumps({"predictions": model.predict_on_batch(np.float32(samples)).tolist()}).encode()
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    model.predict_on_batch(np.zeros((1, *model.input_shape[1:]), "f4"))
    http.server.ThreadingHTTPServer.request_queue_size = 128
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print("listening on", port, flush=True)
        server.serve_forever()


def _load(port: int, callers: int, sample: np.ndarray) -> tuple[float, float, float]:
    """Requests a second, and the median and 99th percentile of their waits in ms."""
    body, waits = json.dumps({"instances": sample.tolist()}), []
    request = f"POST /v1/models/model:predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with selectors.DefaultSelector() as selector:
        for _ in range(callers):
            (sock := socket.create_connection(("127.0.0.1", port))).sendall(request)
            selector.register(sock, selectors.EVENT_READ, [time.perf_counter()])
        end = time.perf_counter() + _SECONDS
        while selector.get_map():
            for (sock, _, _, sent), _ in selector.select():
                if not (reply := sock.recv(1 << 16)).endswith(b"}"):
                    continue
                assert b"predictions" in reply, reply
                waits.append((now := time.perf_counter()) - sent[0])
                sent[0] = now
                sock.sendall(request) if now < end else selector.unregister(sock).fileobj.close()
    return len(waits) / _SECONDS, *np.percentile(waits, (50, 99)) * 1e3


def compare(name: str) -> None:
    from psserver.data.dataset import Dataset
    from psserver.data.samples import Samples
    from psserver.keras import builtin

    sample = _SAMPLE if name == "cnn" else np.random.default_rng(0).normal(size=(1, 100)).round(4)
    samples, ports = Samples(np.concatenate([sample, 0 * sample]), np.arange(2)), [free_address().port for _ in "ab"]
    with tempfile.TemporaryDirectory() as folder:
        builtin.build(name, Dataset(samples, samples, tuple("0123456789"))).save(path := f"{folder}/m.keras")
        with (
            started(command("psctl", "serve", path, "--http-port", ports[0]), stdout=subprocess.PIPE) as ours,
            started([sys.executable, "-m", __spec__.name, path, str(ports[1])], stdout=subprocess.PIPE) as theirs,
        ):
            for server in (ours, theirs):
                await_line(server, "listening on")
            for callers in (1, 32):
                turns = [[_load(port, callers, sample) for port in ports] for _ in range(_TURNS)]
                own, other = (
                    [statistics.median(f) for f in zip(*runs, strict=True)] for runs in zip(*turns, strict=True)
                )
                for label, a, b in zip(("requests/s", "median ms", "p99 ms"), own, other, strict=True):
                    print(f"{name}, {callers} caller(s), {label}: {a:,.2f} against {b:,.2f}, {a / b:.2f}x", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1].endswith(".keras"):
        plain(sys.argv[1], int(sys.argv[2]))
    else:
        for model_name in sys.argv[1:] or ("mlp", "cnn"):
            compare(model_name)
