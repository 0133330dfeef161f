"""Against SeaweedFS's S3 gateway."""

import json
import signal

import fsspec
import pytest

from psserver.config.addresses import free_address
from tests.daemons import assert_one_line, run, until
from tests.engines import jobs
from tests.files import idx_folder

pytestmark = pytest.mark.engines

ENDPOINT, KEY, SECRET = "http://127.0.0.1:8333", "test-key", "test-secret"


@pytest.fixture
def s3(tmp_path, monkeypatch):
    variables = {"FSSPEC_S3_ENDPOINT_URL": ENDPOINT, "AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}
    for name, value in (variables | {"AWS_EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "weed").mkdir()
    flags = (f"-dir={tmp_path}/weed", "-ip=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64")
    store = fsspec.filesystem("s3", endpoint_url=ENDPOINT, use_listings_cache=False)

    def takes_a_file():
        try:
            store.makedirs("bucket", exist_ok=True)
            store.pipe_file("bucket/probe", b"x" * 100_000)
        except Exception:
            return False
        return True

    with jobs.service("weed", "server", "-s3", "-volume.max=20", *flags):
        until(takes_a_file, "the S3 server")
        yield store


def test_job_reads_from_s3_is_killed_and_resumes_from_it(s3, daemons, tmp_path):
    s3.put(f"{idx_folder(tmp_path / 'data', 2000)}/", "bucket/data/", recursive=True)
    flags = ("--model", "sparse", "--data", "s3://bucket/data", "--epochs", 40, "--checkpoint-every", 0.2)
    ps = daemons.ps(*flags, "--exit-when-done", out="s3://bucket/job")
    worker = daemons.worker(ps, 0, "--model", "sparse")
    until(lambda: any(int(name[-13:-5]) > 2 for name in s3.glob("bucket/job/checkpoint-*")), "checkpoints")
    worker.signal(signal.SIGSTOP)
    second = run("ps-daemon", "--cluster-spec", free_address(), "--out", ps.out)
    assert_one_line(second, 2, "another ps-daemon is using s3://bucket/job")
    ps.kill()
    worker.signal(signal.SIGCONT)
    ps = daemons.again(ps).expect("resuming from step")
    assert (ps.wait(), worker.wait()) == (0, 0), ps.output
    summary = json.loads(s3.cat_file("bucket/job/summary.json"))
    assert (summary["samples_applied"], summary["test_accuracy"]) == (80_000, 1)
    assert len(s3.glob("bucket/job/checkpoint-*")) == 3
    assert (
        s3.exists("bucket/job/model.keras")
        and s3.glob("bucket/job/tensorboard/*")
        and not s3.exists("bucket/job/.lock")
    )
    for command, made in ((["report"], "report.html"), (["export", "--format=npz"], "step-*.npz")):
        assert run("psctl", *command, "s3://bucket/job").returncode == 0
        assert s3.glob(f"bucket/job/{made}")
