"""Which values of the weights each shard holds. idl/shards.thrift states the rule.

Every tensor has a slice on every shard, perhaps an empty one, so positions are the same everywhere.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from psserver.tensors.layout import NO_ROWS, Array, Layout, Rows, Tensor


class Sharding:
    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.count = layout, count
        self.layouts = [Layout(self._tensor(tensor, index) for tensor in layout) for index in range(count)]

    def _range(self, tensor: Tensor, index: int) -> range:
        if tensor.table:
            return range(index, tensor.shape[0], self.count)
        size = math.prod(tensor.shape)
        return range(size * index // self.count, size * (index + 1) // self.count)

    def _tensor(self, tensor: Tensor, index: int) -> Tensor:
        row = tensor.shape[1:] if tensor.table else ()
        return dataclasses.replace(tensor, shape=(len(self._range(tensor, index)), *row))

    def _place(self, position: int, index: int, rows: Rows) -> Array | slice:
        if position in rows:
            held: Array = rows[position] % self.count == index
            return held
        span = self._range(self.layout[position], index)
        return slice(span.start, span.stop, span.step)

    def slice(self, position: int, values: Array, index: int, rows: Rows = NO_ROWS) -> Array:
        """Of a whole tensor, of a slot of it, or of its `rows`."""
        tensor = self.layout[position]
        shaped = values if position in rows else values.reshape(tensor.shape if tensor.table else -1)
        return shaped[self._place(position, index, rows)]

    def rows(self, rows: Rows, index: int) -> Rows:
        """By the ids that this shard knows them by."""
        return {position: ids[ids % self.count == index] // self.count for position, ids in rows.items()}

    def joined(self, position: int, slices: Sequence[Array], rows: Rows = NO_ROWS) -> Array:
        tensor = self.layout[position]
        if not tensor.table:
            return np.concatenate(slices).reshape(tensor.shape)
        whole = np.empty((len(rows[position]), *tensor.shape[1:]) if position in rows else tensor.shape, tensor.dtype)
        for index, values in enumerate(slices):
            place = self._place(position, index, rows)
            whole[place] = values.reshape(-1, *tensor.shape[1:])
        return whole
