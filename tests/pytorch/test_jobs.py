"""A PyTorch loop under `psctl run`."""

import json
from pathlib import Path

import pytest
import safetensors.torch

from tests.daemons import run

SCRIPT = Path(__file__).parents[1] / "scripts" / "faulty_loop.py"


def test_loop_survives_each_death_and_an_exception_is_no_break(tmp_path):
    command = ("psctl", "run", "--out=out", "--heartbeat-timeout=2", SCRIPT)
    (tmp_path / "raise").touch()
    failed = run(*command, cwd=tmp_path)
    assert (failed.returncode, "KeyError: 'in mid-epoch'" in failed.stderr) == (1, True), failed.stderr
    (tmp_path / "raise").unlink()
    resumed = run(*command, cwd=tmp_path)
    assert resumed.stdout == f"{[sum(range(240))] * 8} set()\n", resumed.stderr
    assert (failed.stderr + resumed.stderr).count("killed by SIGKILL") >= 2
    assert json.loads((tmp_path / "out" / "summary.json").read_text())["samples_applied"] == 8 * 240
    weights = safetensors.torch.load_file(tmp_path / "out" / "model.safetensors")
    assert float(weights["weight"] + weights["bias"]) == pytest.approx(3, abs=1e-3)
    assert "wrote model.safetensors" in resumed.stderr


def test_edit_between_two_epochs_counts_once_whoever_dies_before_the_next(tmp_path):
    script = SCRIPT.with_name("edit_at_death.py")
    result = run("psctl", "run", "--workers=1", "--checkpoint-every=0.01", script, "torch", cwd=tmp_path)
    assert result.stdout == "[0.0, 1.0, 2.0, 3.0, 4.0]\n", result.stderr
