"""`psctl join --workers`. tests/engines/test_ssh.py has a host that joins."""

import json
import os
import stat

import pytest

from psserver.cli.main import parser
from psserver.errors import InputError, PSError
from tests.daemons import assert_one_line, run

SCRIPT = """
import os, pathlib, psserver, time
rank = psserver.rank()
print(f"copy {rank} of {psserver.world_size()}")
if rank == 1:
    import a_missing_package
if rank == 2 and not os.path.exists("crashed"):
    pathlib.Path("crashed").touch()
    os.abort()
while rank == 0 and not os.path.exists("over"):
    time.sleep(0.01)
"""


def join(*arguments):
    args = parser().parse_args(["join", *map(str, arguments)])
    args.action(args)


@pytest.mark.slow
def test_joined_copies_are_restarted_or_dropped_and_nothing_imports_a_framework(daemons, tmp_path, monkeypatch, capsys):
    (traps := tmp_path / "traps").mkdir()
    for name in ("tensorflow", "keras", "torch", "jax"):
        (traps / f"{name}.py").write_text("import os; os._exit(2)")
    monkeypatch.setenv("PYTHONPATH", str(traps), prepend=os.pathsep)
    (tmp_path / "job.py").write_text(SCRIPT)
    out = tmp_path / "out"
    with pytest.raises(InputError, match="name the --out of a job that is running"):
        join(out, "--workers=1")
    job = daemons.start("psctl", "run", "--workers=1", "--device=cpu", "--out=out", "job.py").expect("to look inside")
    assert stat.S_IMODE((out / ".join").stat().st_mode) == 0o700
    with pytest.raises(PSError, match=r"^worker-1 cannot take part: ModuleNotFoundError: .*'a_missing_package'$"):
        join(out, "--workers=2")
    assert capsys.readouterr().err == "worker-2 has joined\n"
    job.expect("warning: worker-1 is dropped").expect("worker-2 failed (killed by SIGABRT); restart 1")
    assert (out / "logs" / "worker-2.log").read_text() == "copy 2 of 3\n" * 2
    worker = run("worker-daemon", f"--cluster-spec={out}/cluster.json", "--model=sparse")
    assert_one_line(worker, 2, "a job of job.py", f"`psctl join {out} --hosts HOST`")
    (tmp_path / "over").touch()
    assert (job.wait(), json.loads((out / "summary.json").read_text())["outcome"]) == (0, "finished")
    with pytest.raises(InputError, match=r"the job there has ended \(finished\)"):
        join(out, "--workers=1")


@pytest.mark.slow
def test_worker_joins_a_model_job(daemons, tmp_path):
    (tmp_path / "rows.svm").write_text("".join(f"{n % 2} {n % 2 + 1}:1 {n % 7 + 3}:1\n" for n in range(400)))
    flags = ("--model=sparse", "--data=rows.svm", "--epochs=1000000", "--workers=1", "--out=out")
    job = daemons.start("psctl", "run", *flags).expect("to look inside")
    join(tmp_path / "out", "--workers=1")
    job.expect("psctl join adds worker-1").expect("worker-1 joined")
    job.kill()
    with pytest.raises(InputError, match="no psctl run has a job in"):
        join(tmp_path / "out", "--workers=1")
