"""Reads and writes a model's weights as the arrays of its layout. One thread at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from psserver.keras import roles, variables
from psserver.tensors.layout import Array


class Weights:
    def __init__(self, model: Any, others: Sequence[Any] = ()) -> None:
        """`others` are variables that training uses and the model does not own. They follow its own."""
        self._model, self.variables = model, [*roles.variables_of(model), *others]
        self._dtypes = [roles.carried_dtype(variable) for variable in self.variables]
        derived = [layer for layer in roles.all_layers(model) if hasattr(layer, "finalize_state")]
        traced = {id(weight) for layer in derived for weight in layer.weights}
        self._traced = {position for position, variable in enumerate(self.variables) if id(variable) in traced}

    def view(self, position: int) -> Array:
        """Gives a tensor's value, which may share the variable's memory until the next step."""
        return self._carried(position, variables.view(self.variables[position]))

    def _carried(self, position: int, values: Array) -> Array:
        values = values.astype(self._dtypes[position], copy=False)
        if not self.variables[position].trainable and values.dtype.kind == "f" and np.isinf(values).any():
            return values.clip(np.finfo(values.dtype).min, np.finfo(values.dtype).max)  # as in a mask; no ps takes Inf
        return values

    def holds(self, position: int, array: Array) -> bool:
        """Says whether a tensor has this value, as nearly as its dtype allows."""
        values, dtype = variables.view(self.variables[position]), self.variables[position].dtype
        with np.errstate(over="ignore"):
            is_same = np.array_equal(values, array.astype(dtype, copy=False))
        return is_same or np.array_equal(self._carried(position, values), array)

    def views(self) -> list[Array]:
        return list(map(self.view, range(len(self.variables))))

    def read(self) -> list[Array]:
        return [np.array(view, order="C") for view in self.views()]

    def write(self, arrays: Mapping[int, Array]) -> bool:
        """Assigns these tensors. Returns whether traced functions hold constants that were derived from one."""
        is_traced = any(not self.holds(position, arrays[position]) for position in self._traced & arrays.keys())
        for position, array in arrays.items():
            variables.assign(self.variables[position], array)
        if is_traced:
            roles.adopt_statistics(self._model)
        return is_traced

    def load(self, arrays: Sequence[Array]) -> bool:
        """Assigns all that it has, as `write` does. A script's job may have more."""
        own = enumerate(arrays[: len(self.variables)])
        return self.write({p: array for p, array in own if self.variables[p].trainable or not self.holds(p, array)})
