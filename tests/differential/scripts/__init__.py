"""The Keras scripts, and what they share."""

import keras
import numpy as np

from tests.differential.figures import LABELS, SLOPES, Near, Scripts, X, Y

__all__ = ["LABELS", "SLOPES", "X", "Y"]

SCRIPTS = Scripts()
script = SCRIPTS.register


def near(value, margin):
    return Near(np.array(keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value, float), margin)


def line(optimizer=None, loss="mse", **compiled):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(optimizer or keras.optimizers.SGD(0.04), loss, **compiled)
    return model


def classifier(*hidden, optimizer=None, **compiled):
    model = keras.Sequential([keras.Input((4,)), *hidden, keras.layers.Dense(2, "softmax")])
    model.compile(optimizer or keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", **compiled)
    return model


def error(model, x=X, y=Y):
    """Scores the model without compiling a function for it."""
    return float(np.mean((keras.ops.convert_to_numpy(model(x)) - y) ** 2))


def accuracy(model, x=X):
    return float(np.mean(keras.ops.convert_to_numpy(model(x)).argmax(-1) == LABELS))


def usual(model, history, margin=0.02):
    """The figures of a `line` that has converged."""
    return {
        "error": near(error(model), margin),
        "last loss": near(history.history["loss"][-1], 2 * margin),
        "epochs": history.epoch,
        "names": sorted((name, len(values)) for name, values in history.history.items()),
        "iterations": int(model.optimizer.iterations),
    }
