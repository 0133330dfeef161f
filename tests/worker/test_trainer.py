"""A worker's step and the ps's update, together, against Keras's own training step."""

import keras
import numpy as np
import pytest

import idl
from psserver.config.job import Job
from psserver.data import load
from psserver.keras import builtin, optimizers
from psserver.keras.served import ServedModel
from psserver.store.update import Update
from tests import models
from tests.files import idx_folder
from tests.psserver.store.rig import Rig
from worker.keras_trainer import KerasTrainer
from worker.sparse_trainer import SparseTrainer


@pytest.mark.parametrize("function", ["small", "assorted", "embedding", "custom"])
def test_uploads_take_the_ps_where_keras_goes(tmp_path, function):
    job = Job(f"{models.__file__}:{function}", str(idx_folder(tmp_path)), seed=0)
    data = load.for_job(job)
    reference = ServedModel.of(job, data)
    optimizer = optimizers.compiled(reference.keras.optimizer, job)
    trainer, rig = KerasTrainer(job, data), Rig(tensors=reference.layout, optimizer=optimizer)
    trainer.warm_up()
    session = rig.join("a")
    rig.store.upload(session, Update(1, dict(enumerate(reference.weights.read())), idl.Kind.PARAMETERS))
    for upload in range(3):
        batch = trainer.batch(data.leased(20 * upload, 20 * upload + 19, 0))
        _, arrays = trainer.gradient(rig.store.shard.weights.arrays, batch)
        if optimizer.clips:
            arrays = optimizer.clipped(arrays)
        rig.store.upload(session, Update(2 + upload, {p: a.copy() for p, a in arrays.items()}))
        reference.keras.train_on_batch(*batch)
    for ours, expected in zip(rig.store.shard.weights.arrays, reference.weights.read(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_sparse_step_in_numpy_has_the_gradient_of_its_keras_model(tmp_path, task):
    (tmp_path / "data").write_text("1 1:0.5 7:2\n0 3:1\n2\n1 3:-1 7:1 9:4\n")
    job = Job("sparse", str(tmp_path / "data"), str(tmp_path / "data"), seed=0, task=task)
    model = ServedModel.of(job, load.for_job(job))
    table, bias = (np.random.default_rng(0).random(tensor.shape, np.float32) for tensor in model.layout)
    model.load([table, bias])
    trainer, samples = SparseTrainer(model.data, model.layout), model.data.train[:3]
    (ids,) = trainer.rows(batch := trainer.batch(samples)).values()
    loss, gradients = trainer.gradient([table[ids], bias], batch)
    model.keras.compile(keras.optimizers.SGD(1 / builtin.loss_unit("sparse", model.data)), model.keras.loss)
    assert loss == pytest.approx(model.keras.train_on_batch(np.asarray(samples.x), samples.y)[0], rel=1e-5)
    assert ids.tolist() == [0, 2, 6]
    table[ids] -= gradients[0]
    for ours, expected in zip([table, bias - gradients[1]], model.weights.read(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
