"""TensorFlow, whose step is one traced call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from keras.src.trainers.data_adapters import data_adapter_utils
from keras.src.trainers.data_adapters.array_slicing import TensorflowSparseWrapper
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import gen_resource_variable_ops

from psserver.keras.backends import Adjusted, Spec, Step
from psserver.tensors.layout import Array

_KNOWN_SHAPES = 64


def _specs(signature: Sequence[Spec]) -> list[Any]:
    return [(tf.SparseTensorSpec if s.is_sparse else tf.TensorSpec)((None, *s.shape), s.dtype) for s in signature]


def compiled(function: Callable[..., Any], signature: Sequence[Spec]) -> Callable[..., Any]:
    traced: Callable[..., Any] = tf.function(function, input_signature=_specs(signature))
    return traced


# The ops themselves, since a variable's own methods cost several times as much as a small tensor does.
def view(variable: Any) -> Array:
    return np.asarray(gen_resource_variable_ops.read_variable_op(variable.value.handle, variable.value.dtype))


def assign(variable: Any, array: Array) -> None:
    gen_resource_variable_ops.assign_variable_op(variable.value.handle, tf.constant(np.array(array)))


def add(variable: Any, change: Array) -> None:
    gen_resource_variable_ops.assign_add_variable_op(variable.value.handle, tf.constant(change))


def training_step(model: Any, adjusted: Adjusted, signature: Sequence[Spec] | None, seed: int | None) -> Step:
    graphs = []

    def step(offsets: Any, batch: Any) -> Any:
        if not tf.executing_eagerly():
            graphs.append(graph := tf.compat.v1.get_default_graph())
            if seed is not None and graph.seed is not None:
                graph.seed = seed
        with adjusted(offsets):
            return model.train_step(batch)

    if model.run_eagerly:
        return Step(lambda offsets, batch: step(offsets, _as_tensors(batch)))
    traced = tf.function(
        step,
        input_signature=[tf.TensorSpec((None,), tf.int32), tuple(_specs(signature))] if signature else None,
        autograph=False,
        reduce_retracing=True,
        jit_compile=bool(model.jit_compile),
    )
    return Step(
        functools.partial(_run, traced, {}),
        functools.partial(_trace, traced),
        lambda: any(g.seed is not None and b"seed2" in g.as_graph_def().SerializeToString() for g in graphs[-1:]),
    )


def _trace(traced: Any, offsets: Array, batch: Any, sizes_vary: bool) -> None:
    def relaxed(part: Any) -> Any:
        return tf.TensorSpec((None, *part.shape[1:]), part.dtype) if isinstance(part, EagerTensor) else part

    tensors = _as_tensors(batch)
    traced.get_concrete_function(
        tf.constant(offsets.copy()), keras.tree.map_structure(relaxed, tensors) if sizes_vary else tensors
    )


def _run(traced: Any, known: dict[Any, Any], offsets: Array, batch: Any) -> Any:
    """Makes a step. For a plain tuple of arrays it remembers the trace, as finding that takes about a millisecond."""
    counts = tf.constant(offsets.copy())
    is_plain = type(batch) is tuple and all(isinstance(part, np.ndarray | EagerTensor) for part in batch)
    if not is_plain or tf.config.functions_run_eagerly():
        return traced(counts, _as_tensors(batch))
    parts = tuple(tf.constant(part) if isinstance(part, np.ndarray) else part for part in batch)
    if (trace := known.get(key := tuple((part.dtype, part._shape_tuple()) for part in parts))) is not None:
        return trace._call_flat([counts, *parts], trace.captured_inputs)
    logs = traced(counts, parts)
    if len(known) < _KNOWN_SHAPES:
        known[key] = traced.get_concrete_function(counts, parts)
    return logs


def _as_tensors(batch: Any) -> Any:
    def convert(part: Any) -> Any:
        if isinstance(part, tf.experimental.Optional):  # how tf.data carries None
            return None
        if data_adapter_utils.is_scipy_sparse(part):
            return data_adapter_utils.scipy_sparse_to_tf_sparse(part)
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
