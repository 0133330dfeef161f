"""TensorFlow: one traced call for each thing, since a call costs as much as a small model's step."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters.array_slicing import TensorflowSparseWrapper

from psserver.keras.backends import Adjusted, Step
from psserver.tensors.layout import Array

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


def training_step(model: Any, adjusted: Adjusted, signature: Sequence[Any] | None) -> Step:
    def step(progress: Any, batch: Any) -> Any:
        with adjusted(progress):
            return model.train_step(batch)

    if model.run_eagerly:
        return Step(lambda progress, batch: step(progress, _as_tensors(batch)))
    traced = tf.function(
        step,
        input_signature=signature and [tf.TensorSpec((), tf.int32), tuple(signature)],
        autograph=False,
        reduce_retracing=True,
        jit_compile=bool(model.jit_compile),
    )
    return Step(
        lambda progress, batch: traced(np.int32(progress), _as_tensors(batch)),
        lambda batch: traced.get_concrete_function(tf.constant(0), _as_tensors(batch)),
    )


def _as_tensors(batch: Any) -> Any:
    def convert(part: Any) -> Any:
        if isinstance(part, tf.experimental.Optional):  # how tf.data carries None
            return None
        return part if part is None or tf.is_tensor(part) else tf.convert_to_tensor(part)

    return keras.tree.map_structure(convert, batch)


def epoch_iterator(model: Any, **data: Any) -> Any:
    return TFEpochIterator(model.distribute_strategy, **data)


def sliced(sliceable: Any, indices: Array) -> Any:
    rows = sliceable[indices]
    if tf.is_tensor(rows):
        return rows
    rows = sliceable.convert_to_tf_dataset_compatible(rows)
    return rows.sparse if isinstance(rows, TensorflowSparseWrapper) else rows
