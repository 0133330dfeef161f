"""A worker's step in rounds against Keras's own."""

import keras
import numpy as np
import pytest

from psserver.config.job import Job
from psserver.data import load
from psserver.keras import definition
from psserver.keras.served import ServedModel
from psserver.optim.optimizers import Optimizer
from tests import models
from tests.files import idx_folder
from worker.rounds import RoundTrainer


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return load.for_job(Job(data=str(idx_folder(tmp_path_factory.mktemp("data")))))


def assert_trains_as(data, function, optimizer=None, /, *, workers=1, first_step=0, **flags):
    job = Job(f"{models.__file__}:{function}", mode="rounds", **flags)
    reference = ServedModel.of(job, data)
    if optimizer is not None:
        reference.keras.compile(optimizer, reference.keras.loss)
    worker = RoundTrainer(job, *definition.for_job(job, data), Optimizer("adagrad", 0.3))
    worker.warm_up([3, 20], 1 if workers > 1 else 2)
    worker.load(reference.weights.read())
    worker.replica.take_loss()
    for step in range(6):
        worker.train(worker.batch(data.train[20 * step : 20 * step + 20]), first_step + step, workers)
    history = reference.keras.fit(*worker.batch(data.train[:120]), 20, shuffle=False, verbose=0).history
    for ours, expected in zip(worker.weights.read(), reference.weights.read(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)
    assert worker.replica.take_loss() == pytest.approx(history["loss"][0], rel=1e-4)


@pytest.mark.parametrize("function", ["assorted", "custom", "scheduled", "half_precision", "with_xla", "own_steps"])
def test_worker_alone_trains_as_fit_does(data, function):
    assert_trains_as(data, function)


def test_schedule_follows_the_job_and_not_the_worker(data):
    assert_trains_as(data, "scheduled", keras.optimizers.Lion(0.001), first_step=100)


def test_flags_override_the_models_own_optimizer(data):
    rate = keras.optimizers.schedules.CosineDecay(0.02, 8)
    flags = {"learning_rate": 0.02, "decay_steps": 8, "momentum": 0.3, "clip_value": 0.01}
    assert_trains_as(data, "scheduled", keras.optimizers.Lion(rate, 0.3, clipvalue=0.01), **flags)
    assert_trains_as(data, "small", keras.optimizers.Adagrad(0.3), optimizer="adagrad")


def test_momentum_goes_to_the_merge_unless_it_is_named(data):
    assert_trains_as(data, "small_relu", keras.optimizers.Adam(beta_1=0), workers=5)
    assert_trains_as(data, "small_relu", keras.optimizers.Adam(beta_1=0.5), workers=2)
    assert_trains_as(data, "small", keras.optimizers.SGD(0.25, 0.5), workers=2)
    assert_trains_as(data, "small", keras.optimizers.SGD(0.05, 0.8), workers=2, momentum=0.8)


@pytest.mark.parametrize(("own", "workers", "applied"), [(0.99, 2, 0.9), (0.99, 1, 0.99), (0.5, 2, 0.5)])
def test_batch_norm_statistics_keep_up_with_several_workers(data, own, workers, applied):
    job = Job(f"{models.__file__}:small", mode="rounds")
    norm, x = keras.layers.BatchNormalization(momentum=own), data.train[:20].x
    network = keras.Sequential([keras.Input(x.shape[1:]), norm, keras.layers.Flatten(), keras.layers.Dense(4)])
    network.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    worker = RoundTrainer(job, network, data, Optimizer("sgd", 0.1))
    worker.warm_up([20], 3 - workers)
    norm.moving_mean.assign(np.zeros(1))
    worker.train(worker.batch(data.train[:20]), 0, workers)
    assert norm.moving_mean.numpy() == pytest.approx((1 - applied) * x.mean(), rel=1e-4)


def test_models_own_test_step_gives_the_scores(data):
    model = ServedModel.of(Job(f"{models.__file__}:own_steps", mode="rounds"), data)
    expected = model.keras.evaluate(model.inputs(data.test.x), data.test.y, verbose=0, return_dict=True)
    scores = model.evaluate()
    assert (scores["test_loss"], scores["test_answer"]) == pytest.approx((expected["loss"], 42))


def test_worker_that_catches_up_keeps_the_mean_squares_and_drops_the_momentum(data):
    job = Job(f"{models.__file__}:small_relu", mode="rounds")
    worker = RoundTrainer(job, *definition.for_job(job, data), Optimizer())
    worker.warm_up([20], 2)
    worker.train(worker.batch(data.train[:20]), 0, 2)
    momentums, squares = worker.keras.optimizer._momentums, worker.replica.squares()
    assert squares.any() and any(map(np.any, momentums))
    worker.replica.drop_momentum()
    assert not any(map(np.any, momentums))
    np.testing.assert_array_equal(worker.replica.squares(), squares)


@pytest.mark.parametrize("given", ["a merge", "new weights", "missed training"])
def test_ftrl_goes_on_from_weights_that_others_have_trained(data, given):
    job = Job(f"{models.__file__}:small_relu", mode="rounds", optimizer="ftrl")
    worker = RoundTrainer(job, *definition.for_job(job, data), Optimizer("ftrl", 1e-5, l2=0.1))
    replica, batch = worker.replica, worker.batch(data.train[:20])
    worker.warm_up([20], 2)
    replica.write(dict(enumerate(worker.weights.read())))
    if given == "missed training":
        replica.drop_momentum()
    else:
        worker.train(batch, 0, 2)
        changes = {position: np.full_like(array, 0.01) for position, array in enumerate(worker.weights.read())}
        (replica.add if given == "a merge" else replica.write)(changes)
    before = [array.copy() for array in worker.weights.read()]
    worker.train(batch, 1, 1 if given == "missed training" else 2)
    for now, then in zip(worker.weights.read(), before, strict=True):
        np.testing.assert_allclose(now, then, atol=1e-4)
