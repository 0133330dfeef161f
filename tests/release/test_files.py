"""Files that earlier releases wrote open whole, and their jobs resume."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from psserver import Client, ClusterSpec, recovery
from psserver.cli.main import parser
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.server.job.preparation import prepare
from psserver.storage.folder import Folder
from tests.daemons import run

FILES = Path(__file__).with_name("a8ff9ce")
LATER = Path(__file__).with_name("c275ff5")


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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "servers", "mode"), [("finished", 1, "async"), ("sharded", 3, "bounded")])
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
    html = (tmp_path / "report.html").read_text()
    assert "0.8306" in html and "<title>finished: " in html


def test_export_starts_a_new_job(tmp_path):
    model = prepare(JobFlags(model="logistic", init_from=str(FILES / "model.keras")), None, "cpu").model
    assert model.evaluate()["test_loss"] == pytest.approx(0.791954, abs=1e-5)


def test_spec_means_what_it_did():
    spec = ClusterSpec.load(FILES / "cluster.yaml")
    assert list(map(str, spec.ps + spec.workers)) == ["node1:9090", "[::1]:9091", "node2:9091", "node3:0"]
    assert (spec.token_file, spec.tls_ca, spec.job.data) == tuple(str(FILES / n) for n in ("token", "ca.pem", "photos"))
    assert (spec.job.batch_size, spec.job.mode, spec.job.blocking, spec.job.epochs) == (128, "bounded", True, None)


def test_log_of_a_store_with_two_shards_plays_each_kind_of_upload(daemons, tmp_path):
    """The log has an Adam step from zero, on `w` and on rows 1 and 3, then 8 for `n`, and then a delta on `w`."""
    with Client(daemons.ps(out=shutil.copytree(LATER / "store", tmp_path / "store")).address) as client:
        weights = client.download()
    assert (weights.version.step, weights["n"]) == (3, 8)
    assert weights["w"] == pytest.approx([3.5, -0.5, -4.5], abs=1e-4)
    assert weights["items"][:, 1] == pytest.approx([0, -0.5, 0, -0.5, 0], abs=1e-4)


def test_format_2_checkpoint_and_its_log_of_merges_give_the_weights_and_velocity_that_they_gave():
    saved = Folder(str(LATER / "rounds")).load()
    assert (saved.step, Description.from_json(saved.state["job"]["description"]).job.codec) == (1, "int4")
    saved = recovery.latest(str(LATER / "rounds"))
    assert (saved.step, saved.samples_applied) == (5, 6132)
    assert [np.abs(array).sum() for array in saved.arrays] == pytest.approx([98.06336, 0.422027, 11.88771, 0.0550389])


@pytest.mark.slow
def test_script_that_was_stopped_in_its_second_call_resumes_there_and_ends_as_plain_fit_does(tmp_path):
    shutil.copytree(LATER / "script", tmp_path / "job")
    shutil.copy(LATER / "two_calls.py", tmp_path)
    result = run("psctl", "run", "--workers=1", "--out=job", "two_calls.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    *epochs, printed = result.stdout.splitlines()
    assert epochs == ["epoch 2", "epoch 3", "epoch 4", "epoch 5"]
    assert json.loads(printed) == {
        "between": pytest.approx([0.781993, 0.997333, 1.642378], abs=1e-5),
        "weights": pytest.approx([2.874429, 1.854944, 1.131904], abs=1e-5),
        "losses": pytest.approx([10.15967, 4.47842, 4.91909, 1.99348, 0.83426, 0.36134, 0.16201, 0.07504], abs=1e-4),
    }
