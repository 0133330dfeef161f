"""Samples that are mostly zeros. SciPy takes time to import, so only what meets such samples imports this."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, issparse

from psserver.data.spool import Spool
from psserver.tensors.layout import Array


class SparseRows(csr_array):  # type: ignore[misc]
    """SciPy's compressed rows, which also have a length, and which `np.asarray` makes dense."""

    @classmethod
    def of(cls, x: Any) -> "SparseRows":
        if isinstance(x, cls):
            return x
        return cls.joined([csr_array(x if issparse(x) else x.reshape(len(x), -1).astype("f4")).sorted_indices()])

    @classmethod
    def joined(cls, parts: Iterable[Any]) -> "SparseRows":
        """Stacks rows in spools. The dtypes are fixed, since a job's signature is a digest of these arrays."""
        counts, columns, values, width = [np.zeros(1, np.int64)], Spool(), Spool(), 0
        for part in parts:
            counts.append(np.diff(part.indptr))
            columns.append(part.indices.astype(np.int64, copy=False))
            values.append(part.data.astype(np.float32, copy=False))
            width = max(width, part.shape[1])
        starts = np.cumsum(np.concatenate(counts))
        return cls((values.array(), columns.array(), starts), (len(starts) - 1, width))

    def __len__(self) -> int:
        return int(self.shape[0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.toarray(), dtype)
