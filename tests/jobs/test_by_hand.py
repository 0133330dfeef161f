"""One job from a spec file, workers first, looked at from outside while it trains."""

import importlib
import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image
from thrift.protocol import TBinaryProtocol, TMultiplexedProtocol
from thrift.transport import TSocket, TTransport

import idl
from psserver import Client, PredictClient, PSError
from psserver.config.addresses import free_address
from psserver.storage.folder import find_checkpoint
from tests import models
from tests.daemons import Daemons, assert_one_line, run, until
from tests.files import idx_folder, stripes

pytestmark = pytest.mark.slow

IMAGES, LABELS = stripes(40, 9)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder, address = tmp_path_factory.mktemp("by-hand"), free_address()
    idx_folder(folder / "data")
    flags = {"model": f"{models.__file__}:assorted", "data": "data", "epochs": 10**6, "out": "out"}
    nodes = {"ps": [{"IP": address.host, "Port": address.port}], "cn": [{"IP": "127.0.0.1", "Port": 9091}] * 2}
    (folder / "a.json").write_text(json.dumps(nodes | {"job": flags}))
    (folder / "b.json").write_text(json.dumps({"ps": [str(address)], "job": flags}))
    with Daemons(folder) as daemons:
        daemons.spec, daemons.address = folder / "a.json", address
        daemons.workers = [
            daemons.start("worker-daemon", "--cluster-spec", "a.json", "--index", 0),
            daemons.start(
                "worker-daemon",
                "--cluster-spec",
                "b.json",
                "--index",
                1,
                "--codec=int8",
                "--batch-size=9",
                "--blocking",
            ),
        ]
        daemons.server = daemons.start("ps-daemon", "--cluster-spec", "a.json").expect("listening on")
        with Client(daemons.spec) as client:
            until(lambda: sum(w["updates_applied"] > 5 for w in client.get_global_status().workers) == 2)
        yield daemons


def psctl(job, command, *arguments):
    result = run("psctl", command, "--cluster-spec", job.spec, *arguments, cwd=job.folder)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_psctl_answers_in_mid_training(job):
    np.save(job.folder / "images.npy", IMAGES)
    (answer,) = psctl(job, "predict", "images.npy", "--json")
    assert answer["classes"] == [str(label) for label in LABELS]
    assert psctl(job, "predict", "images.npy").splitlines()[2].split()[:2] == ["images.npy[1]", "1"]
    status = psctl(job, "status", "--json")
    assert status["state"] == "training"
    assert status["version"]["step"] >= answer["version"]["step"] > 0
    assert {arrival["worker"] for arrival in psctl(job, "forecast", "--json")} == {"worker-0", "worker-1"}
    assert "worker-1" in psctl(job, "forecast")


def test_psctl_predict_reads_pictures_and_tables(job):
    Image.fromarray(IMAGES[2]).resize((32, 32), Image.Resampling.NEAREST).convert("RGB").save(job.folder / "two.png")
    np.savetxt(job.folder / "rows.csv", IMAGES[:3].reshape(3, 64), delimiter=",")
    answers = psctl(job, "predict", "two.png", "rows.csv", "--json")
    assert [answer["classes"] for answer in answers] == [["2"], ["0", "1", "2"]]


def test_every_row_of_an_answer_comes_from_one_version(job):
    def ask(index):
        with PredictClient(job.spec) as predictor:
            return predictor.predict(np.repeat(IMAGES[index : index + 1].astype("f8"), 256 * 80 if index else 1, 0))

    with ThreadPoolExecutor(4) as pool:
        for index, answer in enumerate(pool.map(ask, range(4))):
            assert (answer.outputs == answer.outputs[0]).all()
            assert answer.outputs[0].argmax() == LABELS[index]


def test_bad_predict_input_is_refused_with_the_expected_shape_or_limit(job):
    with PredictClient(job.spec) as predictor:
        with pytest.raises(PSError, match=r"shape \(2, 5\), expected samples of shape \(8, 8, 1\)"):
            predictor.predict(np.zeros((2, 5)))
        with pytest.raises(PSError, match="1 to 65,536"):
            predictor.predict(np.zeros((70_000, 64), "u1"))


@pytest.mark.skipif(not shutil.which("thrift"), reason="needs the Apache Thrift compiler")
def test_client_from_the_apache_compiler_calls_both_services(job, tmp_path, monkeypatch):
    subprocess.run(
        ["thrift", "-r", "--gen", "py", "-out", tmp_path, Path(idl.__file__).with_name("predict.thrift")], check=True
    )
    monkeypatch.syspath_prepend(tmp_path)
    Store, Predict = (importlib.import_module(name) for name in ("store.Store", "predict.Predict"))
    transport = TTransport.TFramedTransport(TSocket.TSocket(*job.address))
    protocol = TBinaryProtocol.TBinaryProtocol(transport)
    store = Store.Client(TMultiplexedProtocol.TMultiplexedProtocol(protocol, "Store"))
    predict = Predict.Client(TMultiplexedProtocol.TMultiplexedProtocol(protocol, "Predict"))
    transport.open()
    assert store.echo(bytes(range(256))) == bytes(range(256))
    with pytest.raises(Store.Failure, match="join first"):
        store.download("apache", Store.Download())
    store.join("apache", "apache", "")
    last = len(store.describe().layout) - 1
    weights = store.download("apache", Store.Download(tensors=[last]))
    assert len(b"".join(weights.blob.piece.chunks)) == 16
    blob = Store.Blob([Store.Section(last, 16)], Store.Piece(16, 0, [bytes(16)]))
    receipt = store.upload("apache", Store.Upload(1, blob))
    assert receipt.outcome == Store.Outcome.APPLIED
    assert store.get_global_status().version.step >= receipt.version.step > weights.version.step
    answer = predict.predict(Predict.Batch([40, 8, 8], "uint8", Store.Piece(IMAGES.nbytes, 0, [IMAGES.tobytes()])))
    outputs = np.frombuffer(b"".join(answer.outputs.piece.chunks), "f4").reshape(answer.outputs.shape)
    np.testing.assert_array_equal(outputs.argmax(axis=1), LABELS)
    assert len(predict.forecast()) == 2
    transport.close()


def test_worker_with_a_different_model_is_turned_away(job):
    result = run("worker-daemon", "--cluster-spec", job.spec, "--model", "mlp")
    assert_one_line(result, 2, "the model mlp differs from the ps's", "6 tensors, expected 11")


def test_worker_with_other_data_or_no_ps_says_so(job):
    other, quick = idx_folder(job.folder / "other", seed=5), "--model=sparse"  # which imports no TensorFlow
    assert_one_line(
        run("worker-daemon", "--cluster-spec", job.spec, quick, "--data", other), 2, "the data in", "differs"
    )
    nowhere = ("--cluster-spec", free_address(), "--connect-timeout", 0)
    assert_one_line(run("worker-daemon", quick, *nowhere), 1, "cannot reach ps 0")


def test_stop_ends_all_and_the_job_resumes_to_an_export_that_predicts_as_the_ps_does(job):
    psctl(job, "stop")
    assert list((job.folder / "out").glob("checkpoint-*"))
    for daemon in (*job.workers, job.server):
        assert daemon.wait() == 0
    assert all("hidden s" in worker.output for worker in job.workers)
    epochs = find_checkpoint(str(job.folder / "out")).state["coordinator"]["cursor"] // 200 + 5
    ps = job.start("ps-daemon", "--cluster-spec", "a.json", "--epochs", epochs, "--workers", 1)
    worker = job.start("worker-daemon", "--cluster-spec", "b.json")
    ps.expect("resuming from step").expect("still serving")
    assert worker.wait() == 0
    with PredictClient(job.spec) as predictor:
        live = predictor.predict(IMAGES).outputs
    np.testing.assert_allclose(
        keras.saving.load_model(job.folder / "out" / "model.keras")(IMAGES[..., None]), live, atol=1e-5
    )
    assert json.loads((job.folder / "out" / "summary.json").read_text())["samples_applied"] // 200 == epochs
