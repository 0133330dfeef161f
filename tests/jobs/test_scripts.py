"""`psctl run SCRIPT.py`."""

import csv
import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from tests.daemons import assert_one_line, run

SCRIPTS = Path(__file__).parents[1] / "scripts"


def two_stages(folder, *faults, flags=()):
    result = run("psctl", "run", "--out=out", *flags, SCRIPTS / "two_stages.py", *faults, cwd=folder, timeout=600)
    assert result.returncode == 0, result.stderr
    ending, helpers = (json.loads((folder / f"{role}.json").read_text()) for role in ("chief", "helper"))
    assert ending == helpers
    for stage in ending["stages"]:
        history = stage["history"]
        assert (stage["stopped"], len(history["loss"])) == (5, 6)
        assert history["learning_rate"] == pytest.approx([0.02 / 2**n for n in range(1, 7)])
        assert stage["loss"] == pytest.approx(history["val_loss"][0], rel=1e-4)
    assert history["val_accuracy"][-1] > 0.9
    summary = json.loads((folder / "out" / "summary.json").read_text())
    assert (summary["samples_applied"], summary["samples_total"]) == (2 * 6 * 400, 2 * 6 * 400)
    return result


@pytest.mark.slow
def test_two_copies_share_each_epoch_and_each_decision(tmp_path):
    result = two_stages(tmp_path)
    assert (result.stdout.count("the script begins"), result.stdout.count("Epoch 1/50")) == (1, 2)
    assert (tmp_path / "out" / "logs" / "ps.log").read_text().count("listening on") == 1
    assert "shares of the work: worker-0" in result.stderr
    for stage in (1, 2):
        seen = [(tmp_path / f"{role}-{stage}.rows").read_text().split() for role in ("chief", "helper")]
        assert Counter(Counter(seen[0] + seen[1]).values()) == {6: 400}
        rows = csv.DictReader((tmp_path / f"{stage}.csv").read_text().split())
        assert [row["epoch"] for row in rows] == list("012345")
    assert run("psctl", "report", "out", cwd=tmp_path).returncode == 0
    assert "two_stages.py" in (tmp_path / "out" / "report.html").read_text()
    assert run("psctl", "export", "out", "-o", "w.npz", cwd=tmp_path).returncode == 0
    weights = json.loads((tmp_path / "chief.json").read_text())["weights"]
    np.testing.assert_array_equal(np.load(tmp_path / "w.npz")["0:kernel"], weights[0])


@pytest.mark.slow
@pytest.mark.timeout(700)
def test_job_survives_the_death_of_each_process_in_each_stage(tmp_path):
    faults = [f"{victim}:{stage}" for victim in ("helper", "ps", "chief") for stage in (1, 2)]
    result = two_stages(tmp_path, *faults, flags=("--heartbeat-timeout=4", "--servers=2"))
    assert result.stderr.count("failed (killed by SIGKILL); restart") == 6


@pytest.mark.slow
def test_callbacks_edit_of_the_weights_counts_once_whoever_dies_before_the_next_epoch(tmp_path):
    result = run("psctl", "run", "--workers=1", "--durable", SCRIPTS / "edit_at_death.py", "keras", cwd=tmp_path)
    assert result.stdout == "[0.0, 1.0, 2.0, 3.0, 4.0]\n", result.stderr


@pytest.mark.slow
def test_exception_in_any_copy_ends_the_run_with_its_traceback(tmp_path):
    result = run("psctl", "run", SCRIPTS / "two_stages.py", "exception:1", cwd=tmp_path)
    assert result.returncode == 1
    assert 'raise KeyError("only in the helper")' in result.stderr
    assert result.stderr.endswith("two_stages.py failed in worker-1\n")


def test_script_gets_its_arguments_and_its_neighbours_and_shows_its_own_traceback(tmp_path):
    (tmp_path / "worker.py").write_text("NAME = 'mine'")
    (tmp_path / "job.py").write_text(
        "import sys, psserver, worker\nprint(worker.NAME, sys.argv[1:], psserver.rank(), psserver.world_size())\n1 / 0"
    )
    result = run("psctl", "run", "--workers=2", "job.py", "--workers", "a b", "-x", cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "mine ['--workers', 'a b', '-x'] 0 2\n")
    assert (result.stderr.count("ZeroDivisionError"), "runpy" in result.stderr) == (1, False)


def test_flag_that_the_script_decides_is_refused(tmp_path):
    assert_one_line(run("psctl", "run", "--epochs=3", SCRIPTS / "two_stages.py"), 2, "--epochs is for the script")
    assert_one_line(run("psctl", "run", "missing.py"), 2, "no script at missing.py")


@pytest.mark.slow
def test_copies_with_other_data_or_words_are_refused_by_name(tmp_path):
    result = run("psctl", "run", SCRIPTS / "unlike.py", cwd=tmp_path)
    assert result.returncode == 1
    assert "in its vocabularies, training data; every copy needs the same" in result.stderr


@pytest.mark.slow
def test_one_worker_ends_where_fit_does(tmp_path):
    backend = "torch"  # the differential core has this for the others
    environment = os.environ | {"BACKEND": backend}
    result = run("psctl", "run", "--workers=1", SCRIPTS / "against_fit.py", cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    name, difference = result.stdout.split()
    assert (name, float(difference)) == (backend, pytest.approx(0, abs=2e-5))
