"""The package as others get it. Its dependencies are borrowed from this environment."""

import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests import models

ROOT = Path(__file__).parents[2]


def sh(*arguments, cwd=None):
    result = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_beside_a_users_own_worker_py(tmp_path, source):
    copy, venv, home = tmp_path / "copy", tmp_path / "venv", tmp_path / "home"
    for name in sh("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    if source == "wheel":
        sh(sys.executable, "-m", "build", "--outdir", tmp_path, copy)
        (package,) = tmp_path.glob("*.whl")
    else:
        for step in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "."],
        ):
            sh("git", *step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    sh(sys.executable, "-m", "venv", venv)
    sh(venv / "bin" / "pip", "install", "--no-deps", package)
    shutil.rmtree(copy)
    # A folder added this way has its own .pth files ignored, so the checkout stays out of reach.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    home.mkdir()
    shutil.copy(models.__file__, home / "predictor.py")
    (home / "worker.py").write_text("from predictor import small as build\n")
    assert sh(venv / "bin" / "python", "-c", "import psserver; print(psserver.__file__)", cwd=home).startswith(
        str(venv)
    )
    sh(venv / "bin" / "psctl", "run", "--model", "worker.py:build", "--epochs", 2, "--out", "out", cwd=home)
    assert json.loads((home / "out" / "summary.json").read_text())["samples_applied"] == 2 * 1437
