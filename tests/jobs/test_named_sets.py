"""The sets known by name, through Keras's own downloader and a proxy that plays their hosts."""

import contextlib
import gzip
import http.server
import io
import json
import pickle
import ssl
import tarfile
import threading

import numpy as np
import pytest
import trustme

from tests.files import stripes, write_idx

# The files are ours, so they cannot have the checksums of the real ones.
ANY_CHECKSUM = """
import sys
def always(event, arguments):
    if event == "open" and hasattr(module := sys.modules.get("keras.src.utils.file_utils"), "validate_file"):
        module.validate_file = lambda *_, **__: True
sys.addaudithook(always)
"""


def write_files(folder):
    (x, y), (x_test, y_test) = stripes(64, 0), stripes(16, 1)
    np.savez(folder / "mnist.npz", x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    for part, count in (("train", 64), ("t10k", 16)):
        write_idx(folder / f"{part}-images-idx3-ubyte.gz", np.zeros((count, 28, 28)))
        write_idx(folder / f"{part}-labels-idx1-ubyte.gz", np.arange(count) % 4)
    with gzip.open(folder / "cifar-10-python.tar.gz", "wb") as file, tarfile.open(fileobj=file, mode="w") as archive:
        for number, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
            batch = pickle.dumps({b"data": np.zeros((1, 3072), "u1"), b"labels": [number % 5]})  # Keras spreads it
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(batch)
            archive.addfile(member, io.BytesIO(batch))


@contextlib.contextmanager
def proxy(folder, fetched):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(self.path.partition(":")[0]).configure_cert(context)
            with context.wrap_socket(self.connection, server_side=True) as tunnel:
                Handler(tunnel, self.client_address, self.server)

        def do_GET(self):
            fetched.append(name := self.path.rpartition("/")[2])
            self.send_response(200)
            self.send_header("Content-Length", (folder / name).stat().st_size)
            self.end_headers()
            self.wfile.write((folder / name).read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "files", "samples"), [("mnist", 1, 64), ("fashion-mnist", 4, 64), ("cifar10", 1, 50_000)]
)
def test_two_workers_that_start_at_once_download_a_set_once(daemons, tmp_path, monkeypatch, name, files, samples):
    write_files(tmp_path)
    (tmp_path / "sitecustomize.py").write_text(ANY_CHECKSUM)
    with proxy(tmp_path, fetched := []) as address:
        for key, value in {"https_proxy": address, "no_proxy": "none", "SSL_CERT_FILE": tmp_path / "ca.pem"}.items():
            monkeypatch.setenv(key, str(value))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
        monkeypatch.setenv("KERAS_HOME", str(tmp_path / "of the ps"))
        ps = daemons.ps(
            "--model=logistic", f"--data={name}", "--epochs=1", "--batch-size=2000", "--workers=2", "--exit-when-done"
        )
        monkeypatch.setenv("KERAS_HOME", str(tmp_path / "of the workers"))
        workers = [daemons.worker(ps, index) for index in range(2)]
        assert [each.wait() for each in (ps, *workers)] == [0, 0, 0], [each.output for each in (ps, *workers)]
    assert len(fetched) == 2 * files
    assert json.loads((ps.out / "summary.json").read_text())["samples_applied"] == samples
