"""A job as Kubeflow starts it. It looks a name up and listens on all addresses, so it needs the namespace."""

import json
import re
import signal
from pathlib import Path

import pytest
import yaml

from psserver import Client
from psserver.cli.main import parser
from psserver.config.addresses import free_address
from tests.daemons import until
from tests.files import idx_folder

pytestmark = pytest.mark.engines


def test_dynamic_workers_end_after_the_model_is_written_and_say_when_a_signal_ended_them(
    daemons, tmp_path, monkeypatch
):
    port, data = free_address().port, idx_folder(tmp_path / "data", 2000)
    monkeypatch.setenv("PSSERVER_TOKEN", "from a secret")

    def start(role, index, cluster):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"sparseCluster": cluster, "task": {"type": role, "index": index}}))
        return daemons.start("psctl", "run", "--model=sparse", "--data", data, "--epochs=20", "--out=out")

    def worker(index):
        return start("worker", index, {"ps": [f"127.0.0.1:{port}"], "worker": {str(index): "job-worker:2222"}})

    ps = start("ps", 0, {"ps": [f"job-ps-0.invalid:{port}"], "worker": {}}).expect(f"listening on 0.0.0.0:{port}")
    first = worker(7)
    with Client(f"127.0.0.1:{port}") as client:
        until(lambda: "worker-7" in [each["name"] for each in client.get_global_status().workers])
    first.signal(signal.SIGTERM)
    assert first.wait() == 143
    assert worker(8).wait() == 0
    ps.kill()
    assert (tmp_path / "out" / "model.keras").exists()
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["samples_applied"] == 40_000


def test_manifest_restarts_every_task_with_a_command_that_can_resume():
    page = (Path(__file__).parents[2] / "docs" / "engines.md").read_text()
    for tasks in yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])["spec"]["tfReplicaSpecs"].values():
        (container,) = tasks["template"]["spec"]["containers"]
        assert (tasks["restartPolicy"], container["name"]) == ("OnFailure", "tensorflow")
        assert parser().parse_args(container["command"][1:]).out
