"""Every optimizer and schedule, and the settings that they share."""

import tempfile
from functools import partial

import keras
import numpy as np
from keras import optimizers
from keras.optimizers import schedules

from psserver.keras import fit
from tests.differential.scripts import X, Y, error, line, near, script, usual

_RATES = {  # at which plain Python converges
    **{"Adadelta": 50.0, "Adafactor": 1.0, "Adagrad": 0.3, "Adam": 0.05, "Adamax": 0.1, "AdamW": 0.05, "Ftrl": 0.3},
    **{"Lamb": 0.1, "Lion": 0.05, "Muon": 0.1, "Nadam": 0.05, "RMSprop": 0.04, "ScheduleFreeAdamW": 0.1, "SGD": 0.03},
}
_WIDER = {"Lion": 0.1, "ScheduleFreeAdamW": 0.1}  # they are noisy
_OWN_DECAY = ("Adafactor", "Ftrl", "ScheduleFreeAdamW")


def built_in(name):
    rate = _RATES[name] if name in _OWN_DECAY else schedules.CosineDecay(_RATES[name], 360)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, bias_initializer="ones")])
    model.compile(getattr(optimizers, name)(rate), "mse")
    if name == "ScheduleFreeAdamW":  # or plain TensorFlow would start it from weights of zero
        model.optimizer.build(model.trainable_variables)
    epochs = 12 if name == "ScheduleFreeAdamW" else 6  # which forgets its first steps slowly
    return usual(model, fit(model, X, Y, 8, epochs, 0), _WIDER.get(name, 0.03))


for name in (name for name in _RATES if hasattr(optimizers, name)):
    script(name, killed_in=4)(partial(built_in, name))


@script(killed_in=4)
def sparse_ftrl():
    """Ids below 100 matter, those up to 200 do not, and the rest never occur."""
    random = np.random.default_rng(0)
    ids, truth = random.integers(200, size=(1920, 4)), np.r_[random.normal(size=100), np.zeros(100)]
    y = truth[ids].sum(1, keepdims=True) + random.normal(0, 0.1, (1920, 1))
    given = keras.Input((4,), dtype="int32")
    model = keras.Model(given, keras.ops.sum(keras.layers.Embedding(300, 1)(given), 1))
    model.compile(optimizers.Ftrl(0.5, l1_regularization_strength=0.3), "mse")
    fit(model, ids, y, 32, 6, 0)
    table = model.get_weights()[0].ravel()
    return {
        "error": near(error(model, ids, y), 0.003),
        "is sparse": bool(np.mean(abs(table[100:200]) < 1e-6) > 0.5),
        "unseen": near(abs(table[200:]).max(), 1e-3),
    }


def climb(optimizer, epochs=4):
    """Each update adds the learning rate to the bias."""
    fit(model := line(optimizer, "mae"), 0 * X, 0 * Y + 1e4, 8, epochs, 0)
    bias = float(model.get_weights()[1][0])
    figures = {"rate": near(optimizer.learning_rate, 1e-6), "iterations": int(optimizer.iterations)}
    return figures | {"bias": near(bias, 0.1 * bias)}


@script()
def accumulation():
    return climb(optimizers.SGD(schedules.PolynomialDecay(0.1, 90, 0.0), gradient_accumulation_steps=4))


@script()
def each_schedule():
    given = [
        schedules.CosineDecayRestarts(0.05, 50),
        schedules.ExponentialDecay(0.05, 50, 0.5),
        schedules.InverseTimeDecay(0.05, 50, 1.0),
        schedules.PiecewiseConstantDecay([60], [0.05, 0.005]),
    ]
    figures = {}
    for schedule in given:
        model = line(optimizers.SGD(schedule))
        usuals = usual(model, fit(model, X, Y, 8, 2, 0)) | {"rate": near(model.optimizer.learning_rate, 1e-6)}
        figures |= {f"{type(schedule).__name__} {name}": figure for name, figure in usuals.items()}
    return figures


@script()
def nesterov_with_clipping():
    model = line(optimizers.SGD(0.003, 0.9, nesterov=True, weight_decay=0.01, global_clipnorm=2.0))
    return usual(model, fit(model, X, Y, 8, 6, 0)) | {"momentum": model.optimizer.momentum}


@script(core=("shared",))
def moving_average():
    model = line(optimizers.SGD(0.05, use_ema=True, ema_momentum=0.98))
    return usual(model, fit(model, X, Y, 8, 5, 0))


@script()
def moving_average_that_overwrites():
    model = line(optimizers.Adam(0.05, use_ema=True, ema_momentum=0.9, ema_overwrite_frequency=40))
    return usual(model, fit(model, X, Y, 8, 6, 0), 0.03)


@script()
def loss_scale():
    model = line(optimizers.LossScaleOptimizer(optimizers.SGD(0.02), initial_scale=2.0**10))
    return usual(model, fit(model, X, Y, 8, 4, 0))


if hasattr(optimizers, "MultiOptimizer"):

    @script()
    def an_optimizer_for_each_weight():
        slow, fast = optimizers.SGD(0.0), optimizers.Adam(schedules.CosineDecay(0.05, 300))
        model = line(optimizers.MultiOptimizer(optimizers.OptimizerMap(fast, {".*bias": slow})))
        return usual(model, fit(model, X, Y, 8, 5, 0), 0.03) | {"bias": near(model.get_weights()[1], 0)}


@script(killed_in=4)
def start_over():
    model = line(optimizers.SGD(schedules.CosineDecay(0.05, 180)))
    model.optimizer.build(model.trainable_variables)
    with tempfile.TemporaryDirectory() as folder:
        model.save_weights(path := f"{folder}/first.weights.h5")
        fit(model, X, Y, 8, 3, 0)
        model.load_weights(path)
    return usual(model, fit(model, X, Y, 8, 3, 0))


@script(core=("resumed",), killed_in=7)
def a_second_call_goes_on():
    model = line(optimizers.Adam(schedules.CosineDecay(0.05, 540)))
    fit(model, X, Y, 8, 6, 0)
    history = fit(model, X, Y, 8, 3, 0)
    return usual(model, history) | {"losses": near(history.history["loss"], 0.02)}


@script(core=("shared",), killed_in=3)
def diverged_trial():
    models = [line(optimizers.SGD(rate)) for rate in (50.0, 0.05)]
    wild, tame = (fit(model, X, Y, 8, 4, 0, [keras.callbacks.TerminateOnNaN()]) for model in models)
    return usual(models[1], tame, 0.03) | {"wild": [loss < 1e30 for loss in wild.history["loss"]]}


@script(killed_in=0)
def diverged_for_good():
    history = fit(model := line(optimizers.SGD(50.0)), X, Y, 8, 3, 0, validation_split=0.2).history
    return {name: [loss < 1e30 for loss in values] for name, values in history.items()} | {"sound": error(model) < 1e30}
