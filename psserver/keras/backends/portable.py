"""What JAX and PyTorch do alike, through Keras's public calls."""

from collections.abc import Callable, Sequence
from typing import Any

import keras

from psserver.tensors.layout import Array


def compiled(function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    def run(*batch: Array) -> Any:
        outputs = function(*map(keras.ops.convert_to_tensor, batch))
        return keras.tree.map_structure(keras.ops.convert_to_numpy, outputs)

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
