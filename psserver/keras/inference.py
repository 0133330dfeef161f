"""Inference with a model alone, where there is no data to learn its inputs from."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from psserver import limits
from psserver.config.form import fits
from psserver.errors import InputError, first_line
from psserver.keras import roles
from psserver.keras.weights import Weights
from psserver.tensors.layout import Array


def load(path: Path) -> Any:
    """In Keras's safe mode, which runs no code from the file."""
    try:
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        raise InputError(f"Keras cannot load the model without the script's own code: {first_line(error)}") from None


def conformed(inputs: Array, shape: tuple[int, ...]) -> Array:
    """A caller's samples as a batch of this shape. It runs no op, so any thread may call it."""
    if not (inputs.ndim and fits(inputs.shape[1:], shape)):
        if not fits(inputs.shape, shape):
            raise InputError(f"the input has shape {inputs.shape}, expected samples of shape {shape}")
        inputs = inputs[None]
    if not 0 < len(inputs) <= limits.PREDICT_ROWS:
        raise InputError(f"the input has {len(inputs):,} samples, expected 1 to {limits.PREDICT_ROWS:,}")
    if inputs.dtype.kind == "f" and not (math.isfinite(inputs.min()) and math.isfinite(inputs.max())):
        raise InputError("the input holds NaN or Inf")
    return inputs.reshape(len(inputs), *shape)


class Predictor:
    classes: tuple[str, ...] = ()

    def __init__(self, network: Any) -> None:
        inputs, outputs = (getattr(network, side, None) or [None] for side in ("inputs", "outputs"))
        if max(len(inputs), len(outputs)) > 1 or getattr(inputs[0], "dtype", None) == "string":
            raise InputError("predict serves a model with one input of numbers and one output")
        self._network, self._shape = network, (None,) if inputs[0] is None else tuple(inputs[0].shape[1:])
        self._weights = Weights(network, roles.layout_of(network))

    def conform(self, inputs: Array) -> Array:
        return conformed(inputs, inputs.shape[1:] if None in self._shape else self._shape)

    def load(self, arrays: Sequence[Array]) -> None:
        if self._weights.write(arrays):
            self._network.make_predict_function(force=True)
        roles.apply_constraints(self._network)

    def infer(self, inputs: Array) -> Array:
        return np.asarray(self._network.predict_on_batch(inputs))
