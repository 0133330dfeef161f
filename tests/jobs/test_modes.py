import json

import keras
import numpy as np
import pytest

from psserver.config.addresses import free_address
from psserver.config.job import Job
from psserver.data import load
from psserver.keras.served import ServedModel
from tests import models
from tests.daemons import assert_one_line, run
from tests.files import idx_folder

SMALL = f"{models.__file__}:small"


def train(tmp_path, samples, *flags):
    idx_folder(tmp_path / "data", samples)
    result = run("psctl", "run", "--data", "data", "--out", "out", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    return json.loads((tmp_path / "out" / "summary.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "samples", "servers"),
    [
        pytest.param(2, 103, 1, id="uneven last batch"),
        pytest.param(3, 20, 3, id="more workers than batches, on three shards"),
    ],
)
def test_sync_equals_one_keras_process_on_the_n_fold_batch(tmp_path, workers, samples, servers):
    summary = train(
        tmp_path,
        samples,
        "--model",
        SMALL,
        "--mode=sync",
        "--workers",
        workers,
        "--batch-size=16",
        "--epochs=4",
        "--servers",
        servers,
    )
    assert_equals_keras(tmp_path, SMALL, samples, 16 * workers)
    assert (summary["samples_applied"], summary["max_staleness"]) == (4 * samples, 0)


@pytest.mark.slow
@pytest.mark.parametrize("function", ["small", "assorted", "embedding", "custom"])
def test_local_steps_of_one_worker_equal_one_keras_process(tmp_path, function):
    model = f"{models.__file__}:{function}"
    train(tmp_path, 103, "--model", model, "--workers=1", "--local-steps=3", "--batch-size=16", "--epochs=4")
    assert_equals_keras(tmp_path, model, 103, 16)


def assert_equals_keras(tmp_path, model, samples, batch_size):
    job = Job(model, str(tmp_path / "data"), seed=0)
    reference = ServedModel.of(job, data := load.for_job(job))
    for epoch in range(4):
        shuffled = data.leased(epoch * samples, (epoch + 1) * samples, 0)
        x, y = reference.inputs(shuffled.x), reference.targets(shuffled.y)
        reference.keras.fit(x, y, batch_size, shuffle=False, verbose=0)
    trained = keras.saving.load_model(tmp_path / "out" / "model.keras", {"Gain": models.Gain}, compile=False)
    for ours, expected in zip(trained.get_weights(), reference.keras.get_weights(), strict=True):
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--mode bounded --max-staleness 1 --codec topk --prefetch eager --servers 3",
        "--local-steps 3 --codec int8",
        "--local-steps 3 --mode sync --codec bf16",
    ],
)
def test_job_learns_with_exact_counts(tmp_path, flags):
    summary = train(tmp_path, 1000, "--model", "mlp", "--epochs", 8, *flags.split())
    assert (summary["samples_applied"], summary["test_accuracy"]) == (8000, 1)
    assert summary["max_staleness"] <= 1 or "bounded" not in flags


@pytest.mark.slow
def test_finished_job_resumes_with_more_epochs_but_not_with_another_model_or_data(tmp_path):
    train(tmp_path, 200, "--workers", 1, "--model", "sparse", "--epochs", 2)
    idx_folder(tmp_path / "other", seed=3)
    for flags, cause in [
        (("--model", "cnn"), "different model: --model is cnn, and the checkpoint is of sparse"),
        (("--data", "other"), "different data"),
        (("--seed", 1), "different seed"),
        (("--epochs", 1), "raise --epochs"),
    ]:
        result = run("ps-daemon", "--cluster-spec", free_address(), "--out", "out", *flags, cwd=tmp_path)
        assert_one_line(result, 2, cause)
    assert train(tmp_path, 200, "--workers", 1, "--epochs", 5)["samples_applied"] == 1000
