"""Reads and writes all of a model's weights as NumPy arrays. One thread at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import idl
from psserver.keras import backends, roles
from psserver.tensors import buffers
from psserver.tensors.layout import Array, Layout


class Weights:
    def __init__(self, model: Any, layout: Layout) -> None:
        self._model, self._layout, self._variables = model, layout, list(model.weights)
        self._live = [p for p, tensor in enumerate(layout) if tensor.role != idl.Role.FROZEN]
        self._frozen = {p: self.copy_of(self._variables[p]) for p, t in enumerate(layout) if t.role == idl.Role.FROZEN}
        live = [self._variables[position] for position in self._live]
        self._assign, self._add = (backends.current().assigner(live, add=add) for add in (False, True))

    @staticmethod
    def copy_of(variable: Any) -> Array:
        return np.array(backends.current().view(variable), order="C")

    def read_live(self) -> dict[int, Array]:
        """Copies of those that are not frozen, in a buffer that is reused once they are gone."""
        arrays = dict(zip(self._live, buffers.allocate_tensors([self._layout[p] for p in self._live]), strict=True))
        for position, array in arrays.items():
            array[...] = backends.current().view(self._variables[position])
        return arrays

    def read(self) -> list[Array]:
        return list(map(self.copy_of, self._variables))

    def write(self, arrays: Sequence[Array]) -> bool:
        """Whether a frozen tensor changed. Traced functions capture constants derived from those."""
        self._assign([arrays[position] for position in self._live])
        changed = False
        for position, held in self._frozen.items():
            if arrays[position] is not held and not np.array_equal(arrays[position], held):
                self._variables[position].assign(arrays[position].copy())
                changed = True
            self._frozen[position] = arrays[position]
        if changed:
            roles.adopt_statistics(self._model)
        return changed

    def add(self, changes: Mapping[int, Array]) -> None:
        """To every tensor that is not frozen."""
        self._add([changes[position] for position in self._live])
