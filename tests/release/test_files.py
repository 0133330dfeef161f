"""Files that release a8ff9ce wrote open whole, and its jobs resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from psserver import Client, ClusterSpec
from psserver.cli.main import parser
from psserver.config.flags import JobFlags
from psserver.server.job.preparation import prepare

FILES = Path(__file__).with_name("a8ff9ce")


def folder_of(name, tmp_path):
    (tmp_path / name).mkdir()
    shutil.copy(FILES / f"{name}.ckpt", tmp_path / name / "checkpoint-00000001.ckpt")
    return tmp_path / name


def psctl(*arguments):
    args = parser().parse_args(list(map(str, arguments)))
    args.action(args)


def test_plain_store_goes_on_with_its_slots_and_its_table(daemons, tmp_path):
    """The file is one Adam step from zero, on `w` and on rows 1 and 3. The same steps are made anew beside it."""
    step = {"values": {"w": [1, 2, 3], "items": [[1, 2], [3, 4]]}, "rows": {"items": [1, 3]}}
    old, new = (
        daemons.ps(out=folder_of("store", tmp_path)),
        daemons.plain_store("--optimizer=adam", "--learning-rate=.5"),
    )
    with Client(old.address) as resumed, Client(new.address) as straight:
        first = {"w": np.zeros(3, "f4"), "items": np.zeros((5, 2), "f4"), "n": np.array(7)}
        straight.initialize(first, tables=["items"])
        straight.upload(**step)
        for client in (resumed, straight):
            client.upload(step["values"] | {"w": [-3, 1, 0]}, rows=step["rows"])
        np.testing.assert_equal(dict(resumed.download()), dict(straight.download()))
        status = resumed.get_global_status()
    assert (status.version.step, status.updates_applied, status.staleness) == (2, 2, [2])
    assert "client" in [worker["name"] for worker in status.workers]


@pytest.mark.parametrize(("name", "step", "loss"), [("finished", 46, 0.791954), ("sharded", 45, 0.899087)])
def test_checkpoint_scores_as_it_did(name, step, loss, capsys):
    psctl("evaluate", FILES / f"{name}.ckpt", "--json")
    scores = json.loads(capsys.readouterr().out)
    assert (scores["step"], scores["test_loss"]) == (step, pytest.approx(loss, abs=1e-5))


@pytest.mark.parametrize(
    ("name", "servers", "mode"),
    [("finished", 1, "async"), pytest.param("sharded", 3, "bounded", marks=pytest.mark.slow)],
)
def test_job_resumes_in_its_own_mode_with_its_history(daemons, tmp_path, name, servers, mode):
    out = folder_of(name, tmp_path)
    launcher = daemons.start("psctl", "run", "--out", out, "--epochs=6", "--workers=1", "--servers", servers)
    assert launcher.expect("resuming from step 4").wait() == 0, launcher.output
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["samples_applied"], summary["job"]["mode"]) == (6 * 1437, mode)
    assert summary["test_loss"] < 0.7
    assert summary["history"][0]["step"] <= 46


def test_summary_becomes_a_report(tmp_path):
    psctl("report", FILES, "--output", tmp_path / "report.html")
    assert "0.8306" in (tmp_path / "report.html").read_text()


def test_export_starts_a_new_job(tmp_path):
    model = prepare(JobFlags(model="logistic", init_from=str(FILES / "model.keras")), None, "cpu").model
    assert model.evaluate()["test_loss"] == pytest.approx(0.791954, abs=1e-5)


def test_spec_means_what_it_did():
    spec = ClusterSpec.load(FILES / "cluster.yaml")
    assert list(map(str, spec.ps + spec.workers)) == ["node1:9090", "[::1]:9091", "node2:9091", "node3:0"]
    assert (spec.token_file, spec.tls_ca, spec.job.data) == tuple(str(FILES / n) for n in ("token", "ca.pem", "photos"))
    assert (spec.job.batch_size, spec.job.mode, spec.job.blocking, spec.job.epochs) == (128, "bounded", True, None)
