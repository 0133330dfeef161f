"""`psctl run`, as a new user meets it."""

import json
import re
import signal

import keras
import psutil
import pytest

from psserver.config.job import Job
from psserver.data import load
from tests.daemons import assert_one_line, run, until


def children(launcher):
    return psutil.Process(launcher.process.pid).children(recursive=True)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_default_job_learns_the_digits_beside_a_users_own_worker_py(tmp_path):
    for name in ("worker.py", "predictor.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    result = run("psctl", "run", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    (out,) = (tmp_path / "runs").iterdir()
    summary = json.loads((out / "summary.json").read_text())
    assert summary["test_accuracy"] >= 0.96
    assert summary["samples_applied"] == 35 * 1437 == sum(worker["samples_applied"] for worker in summary["workers"])
    for worker in summary["workers"]:
        assert worker["stopwatch"]["compute"]["count"] > worker["updates_applied"] > 0
    assert (summary["job"]["mode"], summary["job"]["codec"], summary["advice"]) == ("rounds", "auto", None)
    assert re.search(r"rounds of [\d.]+ s, .*; codec \w+, ", result.stdout)
    assert re.search(r"shares of the work: worker-0 \d+%, worker-1 \d+%", result.stdout)
    assert "hidden s" not in result.stdout
    assert f"test accuracy {summary['test_accuracy']:.4f}" in result.stdout.splitlines()[-1]
    assert re.search(r"loss \d\.\d+, [\d,]+ samples/s", result.stdout)
    test = load.for_job(Job(data="digits", seed=0)).test
    scores = keras.saving.load_model(out / "model.keras").evaluate(test.x, test.y, verbose=0)
    assert scores == pytest.approx([summary["test_loss"], summary["test_accuracy"]], abs=1e-5)


@pytest.mark.slow
def test_ctrl_c_checkpoints_and_leaves_no_process(daemons, tmp_path):
    launcher = daemons.start("psctl", "run", "--workers", 1, "--epochs", 10_000, "--out", "out").expect("samples/s")
    started = children(launcher)
    spec = tmp_path / "out" / "cluster.json"
    assert (tmp_path / "out" / "token").stat().st_mode & 0o077 == 0
    assert_one_line(run("psctl", "status", "--cluster-spec", json.loads(spec.read_text())["ps"][0]), 2, "needs a token")
    assert "training at step" in run("psctl", "status", "--cluster-spec", spec).stdout
    launcher.signal(signal.SIGINT)
    assert launcher.wait() == 1
    assert len(started) == 2
    assert all(map(is_gone, started))
    assert "Traceback" not in launcher.output
    assert list((tmp_path / "out").glob("checkpoint-*"))


@pytest.mark.slow
def test_killed_launcher_leaves_no_process_either(daemons):
    launcher = daemons.start("psctl", "run", "--epochs", 10_000)
    until(lambda: sum("--cluster-spec" in " ".join(child.cmdline()) for child in children(launcher)) == 3)
    started = children(launcher)
    launcher.kill()
    assert until(lambda: all(map(is_gone, started)))


@pytest.mark.slow
def test_crashed_daemons_are_started_again(daemons, tmp_path):
    flags = ("--model", "sparse", "--epochs", 40, "--checkpoint-every", 0.2, "--heartbeat-timeout", 3, "--out", "out")
    launcher = daemons.start("psctl", "run", "--servers", 2, *flags).expect("samples/s")
    until(lambda: list((tmp_path / "out").glob("checkpoint-*")))
    for victim in [child for child in children(launcher) if "--index=0" in child.cmdline()]:  # a ps and a worker
        victim.kill()
    launcher.expect("resuming from step")
    until(lambda: launcher.output.count("ps 1 attached") == 2)
    next(child for child in children(launcher) if {"--index=1", "--servers=2"} <= set(child.cmdline())).kill()
    assert launcher.wait() == 0, launcher.output
    assert "ps 1 has lost its share" in launcher.output
    assert "ps failed (killed by SIGKILL); restart 1 of 3" in launcher.output
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["samples_applied"] == 40 * 1437


@pytest.mark.slow
def test_restarts_are_bounded(tmp_path):
    flags = (
        "--workers",
        1,
        "--model",
        "sparse",
        "--task",
        "regression",
        "--optimizer",
        "sgd",
        "--learning-rate",
        9,
        "--max-restarts",
        1,
    )
    result = run("psctl", "run", *flags, "--out=out", cwd=tmp_path)
    assert_one_line(result, 1, "worker-0 failed 2 time(s)", "diverged")
    summary = json.loads((tmp_path / "out" / "summary.json").read_text())
    assert (summary["outcome"], summary["diverged"], summary["cause"] in result.stderr) == ("failed", True, True)
