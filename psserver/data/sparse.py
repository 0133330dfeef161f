"""Samples that are mostly zeros. They index like an array, and `np.asarray` makes a batch of them dense."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from psserver.data.spool import Spool
from psserver.tensors.layout import Array


class SparseRows:
    """Compressed rows: sample i has `values[starts[i] : starts[i + 1]]`, in those `columns`."""

    ndim, dtype = 2, np.dtype(np.float32)

    def __init__(self, starts: Array, columns: Array, values: Array, width: int) -> None:
        self.starts, self.columns, self.values = starts, columns, values
        self.shape = (len(starts) - 1, width)

    @classmethod
    def of(cls, x: Any) -> "SparseRows":
        if isinstance(x, cls):
            return x
        if hasattr(x, "tocsr"):  # SciPy's
            x = x.tocsr().sorted_indices()
            return cls(x.indptr.astype(np.int64), x.indices.astype(np.int64), x.data.astype(np.float32), x.shape[1])
        dense = x.reshape(len(x), -1)
        rows, columns = np.nonzero(dense)
        starts = np.searchsorted(rows, np.arange(len(dense) + 1))
        return cls(starts, columns, dense[rows, columns].astype(np.float32), dense.shape[1])

    @classmethod
    def joined(cls, parts: Iterable["SparseRows"]) -> "SparseRows":
        counts, columns, values, width = [np.zeros(1, np.int64)], Spool(), Spool(), 0
        for part in parts:
            counts.append(np.diff(part.starts))
            columns.append(part.columns)
            values.append(part.values)
            width = max(width, part.shape[1])
        return cls(np.cumsum(np.concatenate(counts)), columns.array(), values.array(), width)

    @property
    def rows(self) -> Array:
        """The sample of each value."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, wanted: Any) -> "SparseRows":
        rows = np.arange(*wanted.indices(len(self))) if isinstance(wanted, slice) else wanted
        counts = self.starts[rows + 1] - self.starts[rows]
        starts = np.concatenate([[0], np.cumsum(counts)])
        taken = np.repeat(self.starts[rows] - starts[:-1], counts) + np.arange(starts[-1])
        return SparseRows(starts, self.columns[taken], self.values[taken], self.shape[1])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        dense = np.zeros(self.shape, dtype or self.dtype)
        dense[self.rows, self.columns] = self.values
        return dense
