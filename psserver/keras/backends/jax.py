"""JAX, whose step is a pure function of the variables' values."""

from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np
from keras.src.backend.jax.trainer import JAXEpochIterator

from psserver.keras.backends import Adjusted, Step
from psserver.keras.backends.portable import add, assign, compiled, view
from psserver.tensors.layout import Array

__all__ = ["add", "assign", "compiled", "epoch_iterator", "sliced", "training_step", "view"]


def training_step(model: Any, adjusted: Adjusted, signature: Sequence[Any] | None, seed: int | None) -> Step:
    def pure(state: Any, offsets: Any, batch: Any) -> Any:
        with adjusted(offsets):
            return model.train_step(state, batch)

    step = jax.jit(pure, donate_argnums=0) if model.jit_compile and not model.run_eagerly else pure
    groups: list[list[Any]] = []

    def build(offsets: Array, batch: Any) -> None:
        model._symbolic_build(data_batch=batch)
        optimizer = model.optimizer.variables if model.optimizer else []
        groups[:] = model.trainable_variables, model.non_trainable_variables, optimizer, model.metrics_variables

    def run(offsets: Array, batch: Any) -> Any:
        batch = keras.tree.map_structure(jax.device_put, batch)
        if not groups:
            build(offsets, batch)
        logs, state = step(tuple([v.value for v in group] for group in groups), offsets.copy(), batch)
        for group, values in zip(groups, state, strict=True):
            for variable, value in zip(group, values, strict=True):
                variable._value = value  # as Keras does; `assign` checks each, which outlasts a small model's step
        return jax.block_until_ready(logs)  # or the worker's speed would be that of queueing steps

    return Step(run, lambda offsets, batch, _: build(offsets, batch))


def epoch_iterator(model: Any, **data: Any) -> Any:
    return JAXEpochIterator(**data)


def sliced(sliceable: Any, indices: Array) -> Any:
    rows = sliceable.convert_to_jax_compatible(sliceable[indices])
    return rows if isinstance(rows, jax.Array) or not hasattr(rows, "__array__") else np.asarray(rows)
