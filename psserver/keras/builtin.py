"""The built-in models. Each scales its own input, so an export needs nothing beside it."""

from typing import Any

import keras
import numpy as np
from keras import layers

from psserver.data.dataset import Dataset
from psserver.errors import InputError

_SAMPLED = 2000


def build(name: str, data: Dataset) -> Any:
    hidden = {"cnn": _cnn, "mlp": _mlp, "logistic": _logistic}[name](data.input_shape)
    classify = layers.Dense(len(data.classes), activation="softmax")
    model = keras.Sequential([keras.Input(data.input_shape), _scaling(data), *hidden, classify], name=name)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def _scaling(data: Dataset) -> Any:
    x = data.train.x
    sample = x[:: max(1, len(x) // _SAMPLED)].astype(np.float64)
    spread = float(sample.std()) or 1.0
    return layers.Rescaling(1 / spread, -float(sample.mean()) / spread)


def _cnn(shape: tuple[int, ...]) -> list[Any]:
    if len(shape) != 3:
        raise InputError(f"the cnn needs images, but the samples have shape {shape}; try --model mlp")
    return [
        layers.Conv2D(16, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(padding="same"),
        layers.Conv2D(32, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(padding="same"),
        layers.Flatten(),
        layers.Dense(512, activation="relu"),
    ]


def _mlp(shape: tuple[int, ...]) -> list[Any]:
    return [layers.Flatten(), layers.Dense(256, activation="relu"), layers.Dense(128, activation="relu")]


def _logistic(shape: tuple[int, ...]) -> list[Any]:
    return [layers.Flatten()]
