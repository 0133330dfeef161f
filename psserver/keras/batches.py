"""Arrays as shuffled batches for `model.fit`, which would otherwise copy a memory-mapped array whole."""

import math

import keras
import numpy as np

from psserver.tensors.layout import Array


class Batches(keras.utils.PyDataset):  # type: ignore[misc]
    def __init__(self, x: Array, y: Array, size: int) -> None:
        super().__init__()
        self._x, self._y, self._size = x, y, size
        self.on_epoch_end()

    def __len__(self) -> int:
        return math.ceil(len(self._y) / self._size)

    def __getitem__(self, index: int) -> tuple[Array, Array]:
        rows = self._order[index * self._size : (index + 1) * self._size]
        return self._x[rows], self._y[rows]

    def on_epoch_end(self) -> None:
        self._order = np.random.default_rng().permutation(len(self._y))
