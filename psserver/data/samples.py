"""Inputs with their labels, as a reader gives them."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from psserver.data import labels, spool
from psserver.data.form import Form, fits
from psserver.data.sparse import SparseRows
from psserver.errors import InputError
from psserver.layout import Array

_SPARSE_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Samples:
    x: Any  # as stored: an array, perhaps memory-mapped, or SparseRows
    y: Array

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Array | slice) -> "Samples":
        return Samples(self.x[rows], self.y[rows])

    def subset(self, rows: Array) -> "Samples":
        """Like indexing, for more rows than may fit in memory."""
        x = self.x
        if isinstance(x, SparseRows):
            return Samples(SparseRows.joined(x[part] for part in spool.blocks(rows, _SPARSE_BLOCK_ROWS)), self.y[rows])
        parts = spool.blocks(rows, spool.block_rows(x.shape, x.dtype))
        return Samples(spool.collect(x[part] for part in parts), self.y[rows])

    @classmethod
    def joined(cls, parts: Iterable[tuple[object, "Samples"]]) -> "Samples":
        """The parts of one data set, each with its file. One is held at a time."""
        ys = []

        def inputs() -> Iterator[Array]:
            first = None
            for file, part in parts:
                kind = f"samples of {part.x.dtype} {part.x.shape[1:]}" + f", {part.y.shape[1:]} labels" * (
                    part.y.ndim > 1
                )
                first = first or (file, kind)
                if kind != first[1]:
                    raise InputError(f"{file} has {kind}, but {first[0]} has {first[1]}")
                ys.append(part.y)
                yield part.x

        return cls(spool.collect(inputs()), np.concatenate(ys))

    def ready(self, name: str, form: Form, classes: tuple[str, ...]) -> "Samples":
        """Checked, in the training data's shape, and with labels as ranks or, without classes, as values."""
        x = self.x
        if not fits(x.shape[1:], form.shape):
            raise InputError(f"{name} has samples of shape {x.shape[1:]}, expected {form.shape}")
        if not isinstance(x, SparseRows):
            x = x.reshape(len(self), *form.shape)
            if x.dtype.kind == "f" and not (math.isfinite(x.min()) and math.isfinite(x.max())):
                row = next(row for row, sample in enumerate(x) if not np.isfinite(sample).all())
                raise InputError(f"sample {row} of {name} holds NaN or Inf")
        return Samples(x, labels.ranks(self.y, classes) if classes else labels.values(name, self.y))
