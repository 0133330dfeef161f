import secrets
import tempfile

import pytest

from tests.daemons import command, run, until
from tests.engines import jobs

pytestmark = pytest.mark.engines

HEAD = "127.0.0.2:6379"


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield from _two_nodes(tmp_path_factory.mktemp("home"), monkeypatch)


def _two_nodes(tmp_path, monkeypatch):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds' metadata services
    for name, value in {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(),
    }.items():
        monkeypatch.setenv(name, value)
    start = command("ray", "start", "--block", "--num-cpus=2", "--object-store-memory=100000000")
    with tempfile.TemporaryDirectory() as short:  # a socket's path is limited to about 100 characters
        head = (
            "--head",
            "--num-gpus=2",
            "--node-ip-address=127.0.0.2",
            "--include-dashboard=false",
            f"--temp-dir={short}",
        )
        with jobs.service(*start, *head):
            until(lambda: has_cpus(2))  # nodes that start together may pick the same ports
            with jobs.service(*start, f"--address={HEAD}", "--node-ip-address=127.0.0.3"):
                until(lambda: has_cpus(4))
                yield


def has_cpus(count):
    return f"/{count}.0 CPU" in run("ray", "status", f"--address={HEAD}").stdout


def test_job_on_two_nodes_survives_the_loss_of_a_ray_worker(two_nodes, daemons, tmp_path):
    flags = (*jobs.own_model(tmp_path), "--servers", 2, "--heartbeat-timeout", 3, "--out", "out")
    resources = ("--worker-cpus", 2, "--worker-memory", 500, "--ps-memory", 100, "--ps-gpus", 5)
    launcher = daemons.start("psctl", "run", "--engine", "ray", "--engine-address", HEAD, *resources, *flags)
    address, (victim, survivor) = jobs.training_workers(launcher, tmp_path / "out")
    names = jobs.name_of(victim), jobs.name_of(survivor)
    assert victim.parent().parent() != survivor.parent().parent()  # their raylets
    assert {worker.environ()["CUDA_VISIBLE_DEVICES"] for worker in (victim, survivor)} == {"-1"}
    victim.parent().kill()
    victim.kill()
    jobs.assert_done(launcher, tmp_path / "out", address, names[1])
    assert f"{names[0]} failed" in launcher.output
    assert "holding" in (tmp_path / "out" / "logs" / "ps-1.log").read_text()


def test_script_trains_and_each_worker_on_a_node_has_its_own_gpu(two_nodes, daemons, tmp_path):
    flags = ("--engine=ray", f"--engine-address={HEAD}", "--worker-gpus=1")
    assert jobs.cards_of_a_script(daemons, tmp_path, "psctl", "run", *flags) == ["0", "1"]
