import keras
import numpy as np
import pytest

from psserver.keras.optimizers import from_keras, to_keras
from psserver.optim.schedule import Schedule
from tests.psserver.store.rig import Rig

SIZE = 70_000  # more than one block
OPTIMIZERS = {
    "sgd": lambda rate: keras.optimizers.SGD(rate),
    "sgd with decay": lambda rate: keras.optimizers.SGD(rate, weight_decay=0.1),
    "momentum": lambda rate: keras.optimizers.SGD(rate, 0.9),
    "nesterov": lambda rate: keras.optimizers.SGD(rate, 0.9, nesterov=True),
    "adam": lambda rate: keras.optimizers.Adam(rate),
    "adam without momentum": lambda rate: keras.optimizers.Adam(rate, 0.0, 0.99, 1e-3),
    "adamw": lambda rate: keras.optimizers.AdamW(rate, weight_decay=0.1),
    "adagrad": lambda rate: keras.optimizers.Adagrad(rate),
    "adagrad with a large epsilon": lambda rate: keras.optimizers.Adagrad(rate, 0.01, 0.1),
    "rmsprop": lambda rate: keras.optimizers.RMSprop(rate),
    "rmsprop with momentum": lambda rate: keras.optimizers.RMSprop(rate, 0.8, 0.5),
    "ftrl": lambda rate: keras.optimizers.Ftrl(rate, l1_regularization_strength=0.1, l2_regularization_strength=0.2),
}


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_matches_keras_over_twenty_steps(name, scheduled):
    # Keras's FTRL divides by the rate, so its schedule must stay above zero.
    warmup, decay = (0, 30) if name == "ftrl" else (5, 12)
    cosine = keras.optimizers.schedules.CosineDecay(0.0, decay, warmup_target=0.01, warmup_steps=warmup)
    ours = from_keras(OPTIMIZERS[name](0.01), rate_given=False)
    reference = OPTIMIZERS[name](cosine) if scheduled else OPTIMIZERS[name](0.01)
    rig = Rig(SIZE, optimizer=ours, schedule=Schedule(warmup, decay) if scheduled else Schedule())
    random, local = np.random.default_rng(0), to_keras(ours)
    rig.w[:] = random.standard_normal(SIZE)
    expected, on_worker = keras.Variable(rig.w.copy()), keras.Variable(rig.w.copy())
    for _ in range(20):
        gradient = random.standard_normal(SIZE, np.float32) * np.logspace(-8, 0, SIZE, dtype="f4")
        reference.apply([keras.ops.array(gradient)], [expected])
        local.apply([keras.ops.array(gradient)], [on_worker])
        rig.upload(rig.join("a"), gradient)
    np.testing.assert_allclose(rig.w, expected.numpy(), rtol=0, atol=1e-5)
    if not scheduled:
        np.testing.assert_allclose(on_worker.numpy(), expected.numpy(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("setting", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_clipping_matches_keras(setting):
    reference, gradients = keras.optimizers.SGD(1.0, **{setting: 1.5}), [np.float32([3, -4]), np.float32([0.5])]
    variables = [keras.Variable(0 * gradient) for gradient in gradients]
    reference.apply(list(map(keras.ops.array, gradients)), variables)
    clipped = from_keras(reference, rate_given=False).clipped(dict(enumerate(gradients)))
    for ours, expected in zip(clipped.values(), variables, strict=True):
        np.testing.assert_allclose(-ours, expected.numpy(), rtol=1e-6)
