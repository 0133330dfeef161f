"""summary.json, the report and the exit status agree on how a job ended. tests/engines/test_page.py has the browser."""

import json
import re
import shlex
import signal

import numpy as np
import pytest

from psserver import Client
from psserver.cli.main import parser
from psserver.config.addresses import free_address
from tests.daemons import run

PRELUDE = """
import os, pathlib, signal, sys, time
from psserver import Client
from psserver.config.script import placement
def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def summary_of(out):
    return json.loads((out / "summary.json").read_text())


def report(out):
    """Writes the report, and returns its title and the text of its health section."""
    args = parser().parse_args(["report", str(out)])
    args.action(args)
    html = (out / "report.html").read_text()
    return re.search("<title>(.*?)</title>", html)[1], re.search(r'id="health".*?<p>(.*?)</p>', html)[1]


def test_copy_that_outlasts_the_chief_is_waited_for_and_its_failure_counts(daemons, tmp_path):
    (tmp_path / "job.py").write_text(PRELUDE + "if placement().number: await_file('go'); raise KeyError('<late>')")
    launcher = daemons.start("psctl", "run", "--out=out", "job.py").expect("the chief has ended; waiting for worker-1")
    assert summary_of(tmp_path / "out")["outcome"] == "running"
    (tmp_path / "go").touch()
    assert (launcher.wait(), launcher.lines[-1]) == (1, "psctl: error: job.py failed in worker-1\n")
    summary = summary_of(tmp_path / "out")
    assert (summary["outcome"], summary["cause"]) == ("failed", "job.py failed in worker-1: KeyError: '<late>'")
    assert report(tmp_path / "out") == (
        "failed: job.py",
        "the job failed: job.py failed in worker-1: KeyError: '&lt;late&gt;'",
    )


@pytest.mark.slow
def test_frozen_chief_is_replaced_from_its_start_and_a_busy_one_is_not(tmp_path):
    three_lives = """
import ctypes
hold_the_interpreter = ctypes.PyDLL(None).sleep
life = len(list(pathlib.Path().glob("life*")))
pathlib.Path(f"life{life}").touch()
if life == 0:
    hold_the_interpreter(3)
    pathlib.Path("loaded").touch()
    os.kill(os.getpid(), signal.SIGSTOP)
if life == 1:
    client = Client(placement().spec, name=placement().name)
    client.initialize({"w": [1.0]})
    hold_the_interpreter(200)
"""
    (tmp_path / "job.py").write_text(PRELUDE + three_lives)
    timeouts = ("--heartbeat-timeout=2", "--progress-timeout=2")
    result = run("psctl", "run", "--workers=1", "--out=out", *timeouts, "job.py", cwd=tmp_path)
    assert (tmp_path / "loaded").exists()
    assert "worker-0 failed (frozen by a signal for 2 s); restart 1 of 3" in result.stderr
    assert re.search(r"worker-0 failed \(frozen, with no heartbeat for \d+ s\); restart 2 of 3", result.stderr)
    assert (result.returncode, summary_of(tmp_path / "out")["outcome"]) == (0, "finished")
    assert report(tmp_path / "out") == ("finished: job.py", "healthy, and finished")


@pytest.mark.slow
def test_exception_under_a_scheduler_fails_the_ps_too(daemons, tmp_path, monkeypatch):
    (tmp_path / "job.py").write_text(
        "import psserver as p; raise SystemExit(f'no data for {p.rank()} of {p.world_size()}')"
    )
    cluster, tasks = {"ps": [str(free_address())], "chief": ["localhost:1"], "worker": ["localhost:2"]}, []
    for role in ("ps", "worker"):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}}))
        tasks.append(daemons.start("psctl", "run", "--out=out", "job.py"))
    assert [task.wait() for task in tasks] == [1, 3]
    assert summary_of(tmp_path / "out")["cause"] == "job.py failed in worker-1: no data for 1 of 2"


def test_ctrl_c_prints_the_command_that_resumes(daemons, tmp_path):
    (tmp_path / "my job.py").write_text(PRELUDE + "try: print('waits'); await_file('never')\nfinally: sys.exit(1)")
    launcher = daemons.start("psctl", "run", "--workers=1", "my job.py", "--out", "it's $5").expect("to look inside")
    launcher.expect("waits")
    launcher.signal(signal.SIGINT)
    assert launcher.wait() == 1
    (out,) = (tmp_path / "runs").iterdir()
    *words, folder, workers, script, flag, value = shlex.split(re.search("to resume: (.*)", launcher.output)[1])
    assert (words, tmp_path / folder) == (["psctl", "run", "--out"], out)
    assert (workers, script, flag, value) == ("--workers=1", "my job.py", "--out", "it's $5")
    assert (summary_of(out)["outcome"], report(out)[0]) == ("stopped", "stopped: my job.py")


def test_ps_that_is_killed_before_its_first_checkpoint_has_crashed_and_says_what_was_lost(daemons):
    ps = daemons.plain_store("--checkpoint-every=1000")
    assert report(ps.out)[0] == "serving: plain store"
    ps.kill()
    assert (summary_of(ps.out)["outcome"], report(ps.out)[0]) == ("running", "crashed: plain store")
    (ps.out / "summary.json").write_text(json.dumps(summary_of(ps.out) | {"samples_applied": 1200}))  # as after 5 s
    ps = daemons.again(ps).expect("listening on")
    with Client(ps.address) as client:
        assert client.get_global_status().events[0]["text"] == (
            "warning: the ps crashed before its first checkpoint, so the job starts from zero; "
            "at least 1,200 applied samples are lost"
        )
        client.initialize({"w": np.zeros(1)})
    ps.signal(signal.SIGTERM)
    assert (ps.wait(), summary_of(ps.out)["outcome"], report(ps.out)[0]) == (0, "stopped", "stopped: plain store")
