"""The release's own Client and worker-daemon, taken from git, against today's ps."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.daemons import PATIENCE, assert_one_line
from tests.files import idx_folder

CLIENT = """
import sys
import numpy as np
from psserver import Client

for codec in ("raw", "lossless", "bf16", "int8", "topk"):
    with Client(sys.argv[1], codec, "timed") as client:
        client.initialize({"w": np.zeros(2, "f4"), "items": np.zeros((4, 1), "f4")}, tables=["items"])
        client.download()
        client.non_blocking_upload({"items": [[1]]}, rows={"items": [2]}).result()
        weights = client.exchange({"w": [127, 0]})
        status = client.get_global_status()
print(weights["w"].tolist(), weights["items"].ravel().tolist(), status.updates_applied)
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Runs Python with the release ahead of this checkout on its path."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", "a8ff9ce"], cwd=Path(__file__).parents[2], capture_output=True)
    if archive.returncode:
        pytest.skip("needs the project's git history")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(folder)}
        command = [sys.executable, "-P", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=PATIENCE)

    assert python("-c", "import psserver; print(psserver.__file__)").stdout.startswith(str(folder))
    return python


@pytest.mark.parametrize("shards", [1, 2])
def test_released_client_trains_a_plain_store(released, daemons, shards):
    ps, *_ = daemons.shards(shards, "--model=none", "--learning-rate=1")
    result = released("-c", CLIENT, ps.address)
    assert (result.stderr, result.stdout) == ("", "[-635.0, 0.0] [0.0, 0.0, -5.0, 0.0] 10\n")


@pytest.mark.slow
def test_released_worker_and_shard_are_told_by_name_that_they_are_too_old_for_rounds(released, daemons):
    ps = daemons.ps("--model=logistic", "--servers=2").expect("listening on")
    shard = released("-m", "psserver.server.command", "--cluster-spec", ps.address, "--servers=2", "--index=1")
    assert_one_line(shard, 2, "ps 1 is too old for this job")
    worker = released("-m", "worker.command", "--cluster-spec", ps.address, "--index=7")
    assert_one_line(worker, 2, "worker-7 is too old for this job", "--mode async")


def test_released_worker_trains_a_job_and_is_waited_for(released, daemons, tmp_path):
    ps = daemons.ps("--model=sparse", "--data", idx_folder(tmp_path / "data"), "--epochs=5", "--exit-when-done")
    result = released("-m", "worker.command", "--cluster-spec", ps.address, "--model=sparse", "--index=7")
    assert (result.returncode, ps.wait()) == (0, 0), result.stderr
    assert json.loads((ps.out / "summary.json").read_text())["samples_applied"] == 1000
    assert "worker-7 (1,000 samples)" in ps.output
