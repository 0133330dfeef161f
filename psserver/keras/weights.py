"""Reads and writes all of a model's weights in one TensorFlow call each. One thread at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import idl
from psserver.keras import roles
from psserver.tensors.layout import Array, Layout


class Weights:
    def __init__(self, model: Any, layout: Layout) -> None:
        self._model, self._variables = model, list(model.weights)
        self._live = [p for p, tensor in enumerate(layout) if tensor.role != idl.Role.FROZEN]
        self._frozen = {p: np.array(self._variables[p]) for p, t in enumerate(layout) if t.role == idl.Role.FROZEN}
        self._assign = tf.function(self._assign_live, autograph=False)
        self._read = tf.function(lambda: [tf.identity(weight.value) for weight in self._variables], autograph=False)

    def read(self) -> list[Array]:
        return [np.array(value) for value in self._read()]

    def write(self, arrays: Sequence[Array]) -> bool:
        """Whether a frozen tensor changed. Traced functions capture constants derived from those."""
        self._assign([tf.convert_to_tensor(arrays[position]) for position in self._live])
        changed = False
        for position, held in self._frozen.items():
            if arrays[position] is not held and not np.array_equal(arrays[position], held):
                self._variables[position].assign(arrays[position])
                changed = True
            self._frozen[position] = arrays[position]
        if changed:
            roles.adopt_statistics(self._model)
        return changed

    def _assign_live(self, values: list[Any]) -> None:
        for position, value in zip(self._live, values, strict=True):
            self._variables[position].assign(value)
