"""JAX and PyTorch, through Keras's public calls, which leave the state in the variables."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from psserver.tensors.layout import Array

LOSS_IS_A_RUNNING_MEAN = False


def compiled(function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    def run(*batch: Array) -> Any:
        with (
            importlib.import_module("torch").no_grad()
            if keras.backend.backend() == "torch"
            else contextlib.nullcontext()
        ):
            return keras.tree.map_structure(
                keras.ops.convert_to_numpy, function(*map(keras.ops.convert_to_tensor, batch))
            )

    return run


def view(variable: Any) -> Array:
    values: Array = keras.ops.convert_to_numpy(variable)
    return values


def assigner(variables: Sequence[Any], *, add: bool) -> Callable[[Sequence[Array]], None]:
    def assign(arrays: Sequence[Array]) -> None:
        for variable, array in zip(variables, arrays, strict=True):
            value = keras.ops.convert_to_tensor(array.copy())  # JAX would share the memory, and its step overwrites it
            (variable.assign_add if add else variable.assign)(value)

    return assign


def training_step(
    model: Any, progress: Sequence[Any], signature: Sequence[Any]
) -> Callable[[float, Array, Array], Any]:
    if keras.backend.backend() == "jax":
        importlib.import_module("jax").clear_caches()  # they hold the optimizer's settings as they were
    model.make_train_function(force=True)

    def step(position: float, x: Array, y: Array) -> Any:
        for variable in progress:
            variable.assign(position)
        return model.train_on_batch(x, y, return_dict=True).get("loss")

    return step
