"""TensorFlow: one traced call for each thing, since a call costs as much as a small model's step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from psserver.tensors.layout import Array

LOSS_IS_A_RUNNING_MEAN = True


def compiled(function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    traced: Callable[..., Any] = tf.function(function, input_signature=signature)
    return traced


def assigner(variables: Sequence[Any], *, add: bool) -> Callable[[Sequence[Array]], None]:
    def assign(values: list[Any]) -> None:
        for variable, value in zip(variables, values, strict=True):
            (variable.value.assign_add if add else variable.value.assign)(value)

    traced = tf.function(assign, autograph=False)
    return lambda arrays: traced([tf.convert_to_tensor(array) for array in arrays])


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
