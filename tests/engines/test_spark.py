import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from psserver import spark
from psserver.errors import InputError
from tests.engines import jobs

pytestmark = pytest.mark.engines

EXAMPLES = Path(__file__).parents[2] / "examples"
TWO_EXECUTORS = ("--master", "local-cluster[2,1,1024]", "--driver-java-options", "-XX:TieredStopAtLevel=1")


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch, tmp_path):
    for name, value in {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}.items():
        monkeypatch.setenv(name, value)


def test_submitted_job_on_two_executors_survives_a_killed_worker(daemons, tmp_path):
    flags = (*jobs.own_model(tmp_path), "--heartbeat-timeout", 3, "--out", "out")
    launcher = daemons.start("spark-submit", *TWO_EXECUTORS, EXAMPLES / "spark_job.py", *flags)
    address, (victim, survivor) = jobs.training_workers(launcher, tmp_path / "out")
    names = jobs.name_of(victim), jobs.name_of(survivor)
    executors = {
        next(parent for parent in worker.parents() if parent.name() == "java") for worker in (victim, survivor)
    }
    assert len(executors) == 2
    victim.kill()
    jobs.assert_done(launcher, tmp_path / "out", address, names[1])
    assert f"{names[0]} failed (killed by SIGKILL); restart 1 of 3" in launcher.output


def test_dataframe_example_gives_back_a_trained_model(daemons):
    script = daemons.start("spark-submit", *TWO_EXECUTORS, EXAMPLES / "spark_dataframe.py")
    assert script.wait() == 0, script.output
    assert float(re.search(r"^accuracy (\S+)", script.output, re.MULTILINE)[1]) > 0.9


def test_script_trains(daemons, tmp_path):
    flags = ("--engine=spark", "--engine-address=local[2]")
    assert len(jobs.cards_of_a_script(daemons, tmp_path, "psctl", "run", *flags)) == 2


def test_dynamic_allocation_is_refused_before_anything_starts():
    class Frame:
        columns = ("features", "label")
        sparkSession = SimpleNamespace(
            sparkContext=SimpleNamespace(getConf=lambda: {"spark.dynamicAllocation.enabled": "true"})
        )

    with pytest.raises(InputError, match="dynamicAllocation"):
        spark.fit(Frame(), None)
