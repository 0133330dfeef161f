"""The built-in models. Each scales its own input, so an export needs nothing beside it."""

import math
from typing import Any

import keras
import numpy as np
from keras import layers

from psserver.data.dataset import Dataset
from psserver.errors import InputError

_SAMPLED = 2000
_SMALLEST_SIDE = 8


def build(name: str, data: Dataset) -> Any:
    hidden = {"cnn": _cnn, "mlp": _mlp, "logistic": _logistic}[name](data.input_shape)
    classify = layers.Dense(len(data.classes), activation="softmax")
    model = keras.Sequential([keras.Input(data.input_shape), _scaling(name, data), *hidden, classify], name=name)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def _scaling(name: str, data: Dataset) -> Any:
    x = data.train.x
    sample = x[:: max(1, len(x) // _SAMPLED)].astype(np.float64)
    if x.ndim == 2 and name != "cnn":
        # A table's columns have their own units. The range keeps a rarely set column from being blown up.
        spreads = np.maximum(sample.std(axis=0), (x.max(axis=0).astype(np.float64) - x.min(axis=0)) / 2)
        return layers.Normalization(
            mean=sample.mean(axis=0).tolist(), variance=np.where(spreads, spreads**2, 1).tolist()
        )
    spread = float(sample.std()) or 1.0
    return layers.Rescaling(1 / spread, -float(sample.mean()) / spread)


def _cnn(shape: tuple[int, ...]) -> list[Any]:
    side = math.isqrt(shape[0])
    if len(shape) == 1 and side >= _SMALLEST_SIDE and side * side == shape[0]:
        shape = (side, side)  # pixels in a table's row
    if len(shape) not in (2, 3):
        raise InputError(f"the cnn needs images, but the samples have shape {shape}; try --model mlp")
    return [
        *([layers.Reshape((*shape, 1))] if len(shape) == 2 else []),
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
