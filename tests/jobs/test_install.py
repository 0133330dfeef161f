"""The package as others get it. Its dependencies are borrowed from this environment."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from PIL import Image

from psserver.config.addresses import free_address
from tests import models
from tests.daemons import Daemons
from tests.files import stripes

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


def sh(*arguments, cwd=None):
    result = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(tmp_path, source):
    """The folder of the installed commands, and a user's folder that has its own worker.py and predictor.py."""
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
    return venv / "bin", home


def test_package_from_git_runs_beside_a_users_own_worker_py(tmp_path):
    commands, home = install(tmp_path, "git")
    sh(commands / "psctl", "run", "--model=worker.py:build", "--epochs=2", "--workers=1", "--out=out", cwd=home)
    assert json.loads((home / "out" / "summary.json").read_text())["samples_applied"] == 2 * 1437


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    commands, home = install(tmp_path_factory.mktemp("wheel"), "wheel")
    (home / "model.py").write_text(blocks("python", "docs/models.md")[0])
    for index, (pixels, label) in enumerate(zip(*stripes(50, 0), strict=True)):
        (home / "photos" / f"kind {label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(home / "photos" / f"kind {label}" / f"{index}.png")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{commands}:{os.environ['PATH']}")
        yield commands, home


def blocks(language, page="README.md", start=""):
    return re.findall(rf"```{language}\n({re.escape(start)}.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_manuals_commands_for_several_machines_run_from_the_wheel(wheel):
    (commands, home), port = wheel, str(free_address().port)
    token, *lines = (
        blocks("sh", "docs/cluster.md", "(umask")[0]
        .replace("node1:9090", str(free_address()))
        .replace("8080", port)
        .splitlines()
    )
    ps, worker, status = ([commands / name, *flags] for name, *flags in (shlex.split(s, comments=True) for s in lines))
    sh("sh", "-c", token, cwd=home)
    with Daemons(home) as daemons:
        server = daemons.start(*ps)
        assert daemons.start(*worker).wait() == 0
        server.expect("still serving").expect(f"the page is at http://127.0.0.1:{port}/")
        assert "progress 100%" in sh(*status, cwd=home)
    assert (home / "job" / "model.keras").exists()


def test_manuals_commands_for_a_model_of_ones_own_run_from_the_wheel(wheel):
    _, home = wheel
    sh("sh", "-ec", blocks("sh", "docs/models.md")[0], cwd=home)
    assert len(blocks("sh")) == 2  # the second is `make`, which is how this test is run
    assert list(home.glob("mine/step-*/saved_model.pb"))
    assert "Time in a step" in (home / "mine" / "report.html").read_text()


def test_readme_script_prints_what_it_says(wheel):
    (_, home), script = wheel, blocks("python")[0]
    (home / "train.py").write_text(script)
    assert sh("sh", "-ec", blocks("sh")[0], cwd=home) == script.rpartition("# ")[2]


def test_manuals_program_prints_what_it_says(wheel):
    (commands, home), program = wheel, blocks("python", "docs/python.md")[0]
    with Daemons(home) as daemons:
        daemons.start(commands / "ps-daemon", "--cluster-spec", address := free_address(), "--model", "none")
        output = sh(commands / "python", "-c", program.replace("127.0.0.1:9090", str(address)), cwd=home)
    assert output == program.rpartition("# ")[2]
