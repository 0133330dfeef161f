"""Picks its backend itself, and prints how far `fit` ends from `model.fit`."""

import os

import numpy as np

from psserver.keras import fit

os.environ["KERAS_BACKEND"] = os.environ["BACKEND"]

import keras

x = np.random.normal(size=(70, 6))
y = 1 * (x[:, 0] > 0)


def trained(fit):
    keras.utils.set_random_seed(1)
    first = keras.layers.Dense(8, use_bias=False)
    model = keras.Sequential(
        [first, keras.layers.BatchNormalization(), keras.layers.Dropout(0.3), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 15)), "mse", metrics=["mae"])
    history = fit(model, x, y, 16, 3, validation_split=0.2, verbose=0).history
    first.trainable = False
    model.compile("sgd", "mse")
    halve = keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2)
    fit(
        model,
        ((x[i : i + 8], y[i : i + 8]) for i in range(60)),
        None,
        None,
        2,
        0,
        [halve],
        shuffle=False,
        steps_per_epoch=5,
    )
    return np.concatenate([np.ravel(values) for values in (*model.get_weights(), *history.values())])


print(keras.backend.backend(), np.abs(trained(fit) - trained(keras.Model.fit)).max())
