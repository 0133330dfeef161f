"""TensorFlow: one traced call for each thing, since a call costs as much as a small model's step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psserver.tensors.layout import Array

LOSS_IS_A_RUNNING_MEAN = True

_LARGE = 1 << 18  # values


def compiled(function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    traced: Callable[..., Any] = tf.function(function, input_signature=signature)
    return traced


def view(variable: Any) -> Array:
    return np.asarray(variable.value.value())


def assigner(variables: Sequence[Any], *, add: bool) -> Callable[[Sequence[Array]], None]:
    """Large tensors go one by one, or TensorFlow would hold a copy of the whole model."""
    setters = [variable.value.assign_add if add else variable.value.assign for variable in variables]
    small = [place for place, variable in enumerate(variables) if math.prod(variable.shape) < _LARGE]
    large = sorted(set(range(len(variables))) - set(small))

    def assign_small(values: list[Any]) -> None:
        for place, value in zip(small, values, strict=True):
            setters[place](value, read_value=False)

    def assign(arrays: Sequence[Array]) -> None:
        traced([tf.convert_to_tensor(arrays[place]) for place in small])
        for place in large:
            setters[place](arrays[place], read_value=False)

    traced = tf.function(assign_small, autograph=False)
    return assign


def training_step(
    model: Any, progress: Sequence[Any], signature: Sequence[Any]
) -> Callable[[float, Array, Array], Any]:
    def step(position: Any, x: Any, y: Any) -> Any:
        for variable in progress:
            variable.assign(position)
        logs = model.train_step((x, y))
        return logs.get("loss") if isinstance(logs, dict) else None

    traced = tf.function(step, input_signature=[tf.TensorSpec(()), *signature], jit_compile=bool(model.jit_compile))
    return lambda position, x, y: traced(np.float32(position), x, y)
