"""Whole jobs with evaluation, early stopping, shards and roles from the environment."""

import json
import signal

import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from psserver import Client, PredictClient
from psserver.config.addresses import free_address
from tests import models
from tests.daemons import run, until
from tests.files import idx_folder, stripes

pytestmark = pytest.mark.slow

DATA = '''
import numpy as np

def noise():
    """Nothing to learn, so the test loss can only rise."""
    random = np.random.default_rng(0)
    return random.normal(0, 100, (120, 40)), random.normal(size=120)
'''


def test_regression_that_gets_worse_stops_early_and_keeps_its_best_model(tmp_path):
    (tmp_path / "source.py").write_text(DATA)
    flags = ("--model", f"{models.__file__}:regressor", "--data", "source.py:noise", "--epochs", 10**5, "--workers", 1)
    result = run("psctl", "run", *flags, "--max-loss-increase", 0.2, "--timeline", "--out", "out", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    out = tmp_path / "out"
    summary = json.loads((out / "summary.json").read_text())
    best = min(summary["evaluations"], key=lambda point: point["test_loss"])
    assert (summary["stopped_early"], summary["test_accuracy"], summary["best"]) == (True, None, best)
    assert summary["test_mean_absolute_error"] > 0
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    assert min(event.value for event in events.Scalars("test/loss")) == pytest.approx(best["test_loss"])
    trace = json.loads((out / "timeline.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in trace if event["name"] == "process_name"} == {"ps 0", "worker-0"}
    last, kept = (keras.saving.load_model(out / name).get_weights()[0] for name in ("model.keras", "best.keras"))
    assert np.abs(last - kept).max() > 0
    scores = json.loads(run("psctl", "evaluate", out, "--json").stdout)
    assert scores["test_loss"] == pytest.approx(summary["test_loss"])


def test_one_command_line_takes_every_role_and_the_job_survives_each_shard_being_killed(daemons, tmp_path, monkeypatch):
    cluster = {"ps": [str(free_address()) for _ in range(2)], "chief": ["localhost:1"], "worker": ["localhost:2"]}
    flags = ("--model", "sparse", "--data", idx_folder(tmp_path / "data", 2000), "--epochs", 40, "--out", "out")

    def start(role, index):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": role, "index": index}}))
        return daemons.start("psctl", "run", *flags, "--mode", "sync", "--checkpoint-every", 0.1)

    shards, evaluator = [start("ps", 0), start("ps", 1)], start("evaluator", 0).expect("evaluates")
    workers = [start("chief", 0), start("worker", 0)]
    with Client(cluster["ps"][0]) as client:
        for victim in (1, 0):
            goal = client.get_global_status().version.step + 100
            until(lambda goal=goal: client.get_global_status().version.step > goal)
            for worker in workers:
                worker.signal(signal.SIGSTOP)
            with PredictClient(cluster["ps"][0]) as predictor:
                assert predictor.predict(stripes(4, 0)[0]).outputs.argmax(axis=1).tolist() == [0, 1, 2, 3]
            generation = client.get_global_status().version.generation
            shards[victim].kill()
            shards[victim] = start("ps", victim)
            for worker in workers:
                worker.signal(signal.SIGCONT)
            until(lambda generation=generation: client.get_global_status().version.generation > generation)
    for daemon in (*shards, *workers, evaluator):
        assert daemon.wait() == 0, daemon.output
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["samples_applied"], summary["test_accuracy"]) == (80_000, 1)
    assert {"worker-0", "worker-1", "evaluator-0"} <= {worker["name"] for worker in summary["workers"]}
    assert "after epoch 40" in evaluator.output
