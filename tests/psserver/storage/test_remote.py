"""Remote data and folders, against a stand-in for WebHDFS. tests/engines has a real S3 server."""

import http.server
import threading
from pathlib import Path

import fsspec
import numpy as np
import pytest

from psserver import Client
from psserver.config.addresses import free_address
from psserver.config.job import Job
from psserver.data import load
from psserver.errors import InputError
from psserver.storage import places, remote
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import KEEP, Folder
from tests import webhdfs
from tests.daemons import run
from tests.files import idx_folder


@pytest.fixture
def url(tmp_path):
    with webhdfs.serving(tmp_path) as served:
        yield served


@pytest.mark.parametrize("source", ["data", "data/", "data/*.gz"])
def test_remote_data_reads_as_local_data_does(url, tmp_path, source):
    local = load.for_job(Job(data=str(idx_folder(tmp_path / "data")), seed=0))
    assert load.for_job(Job(data=f"{url}/{source}", seed=0)).signature == local.signature


def test_errors_name_the_url_and_never_a_password(url, tmp_path):
    (tmp_path / "bad.csv").write_text("1,2,3\n0,4\n1,2,3\n")
    for source, cause in (
        (f"{url}/bad.csv", f"^{url}/bad.csv line 2"),
        (f"{url}/absent", "there is nothing at"),
        (url.replace("//", "//me:secret@"), "^the webhdfs:// URL holds a password"),
    ):
        with pytest.raises(InputError, match=cause):
            load.for_job(Job(data=source, seed=0))


def test_ps_checkpoints_to_a_url_and_resumes_from_it(url, daemons):
    for expected in (-1, -2):
        ps = daemons.ps("--model", "none", "--learning-rate", 1, out=f"{url}/job")
        with Client(ps.address) as client:
            client.initialize({"w": np.zeros(3)})
            assert client.exchange({"w": np.ones(3)})["w"][0] == expected
        assert run("psctl", "stop", "--cluster-spec", ps.address).returncode == ps.wait() == 0


def test_half_written_checkpoint_never_takes_the_place_of_a_whole_one(url, tmp_path):
    folder = Folder(f"{url}/job")
    (tmp_path / "job").mkdir()
    for step in range(5):
        folder.save(Checkpoint({"step": step}, []))
    newest = tmp_path / "job" / "checkpoint-00000005.ckpt"
    assert len(list(newest.parent.iterdir())) == KEEP
    newest.write_bytes(newest.read_bytes()[:40])  # as a store that renames by copying may leave it
    assert folder.load().state == {"step": 3}
    for text in ("old", "new"):
        with folder.place.replacing("summary.json") as path:
            path.write_text(text)
    assert (tmp_path / "job" / "summary.json").read_text() == "new"


def test_lock_that_is_renewed_is_respected_and_one_that_is_not_is_taken_over():
    holder = places.RemotePlace("memory://locks/job", sleep=lambda _: None)
    holder.claim()
    with pytest.raises(places.Taken):
        places.RemotePlace(holder.name, sleep=lambda _: holder.renew()).claim()
    successor = places.RemotePlace(holder.name, sleep=lambda _: None)
    successor.claim()
    with pytest.raises(places.Taken), holder.replacing("summary.json") as path:
        path.write_text("from the ps that was thought dead")
    holder.release()
    assert successor.names() == [".lock"]
    successor.release()


def test_only_one_of_two_that_find_the_lock_free_together_gets_it():
    second = places.RemotePlace("memory://locks/race", sleep=lambda _: None)
    second.is_claimed = lambda: False  # it looked before the first one wrote
    with pytest.raises(places.Taken):
        places.RemotePlace(second.name, sleep=lambda _: second.claim()).claim()
    second.renew()
    second.release()


def test_files_of_a_folder_are_copied_side_by_side(monkeypatch):
    store, together = fsspec.filesystem("memory"), threading.Barrier(8, timeout=30)
    store.pipe({f"/side-by-side/{number}": b"x" for number in range(8)})
    get_file = type(store).get_file
    monkeypatch.setattr(type(store), "get_file", lambda *arguments: (together.wait(), get_file(*arguments)))
    with remote.local_copy("memory://side-by-side") as copy:
        assert len(list(Path(copy).iterdir())) == 8


def test_download_goes_through_the_proxy_and_has_no_end_while_bytes_come(monkeypatch):
    pytest.importorskip("aiohttp")

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(self.path.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        for name, value in {"http_proxy": f"http://127.0.0.1:{proxy.server_port}", "no_proxy": "none"}.items():
            monkeypatch.setenv(name, value)
        url = f"http://{free_address()}/rows.csv"
        with remote.local_copy(url) as copy:
            assert Path(copy).read_text() == url
        proxy.shutdown()
    assert remote.open_store(url)[0].client_kwargs["timeout"].total is None
