"""The step of the built-in `sparse` model, in NumPy, on just the rows of its table that a batch touches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.data.sparse import SparseRows
from psserver.tensors.layout import Array, Layout, Rows

_TABLE, _BIAS = 0, 1


class _Batch(NamedTuple):
    ids: Array
    x: sparse.csr_array  # with a column for each of `ids`
    y: Array


class SparseTrainer:
    def __init__(self, data: Dataset, layout: Layout) -> None:
        self.data, self.layout = data, layout

    def batch(self, samples: Samples) -> _Batch:
        x = SparseRows.of(samples.x)
        ids, columns = np.unique(x.indices, return_inverse=True)
        return _Batch(ids, sparse.csr_array((x.data, columns, x.indptr), (len(x), len(ids))), samples.y)

    def rows(self, batch: _Batch) -> Rows:
        return {_TABLE: batch.ids}

    @np.errstate(all="ignore")  # the loop reports a loss that is not finite
    def gradient(self, weights: Sequence[Array], batch: _Batch) -> tuple[float, dict[int, Array]]:
        _, x, y = batch
        outputs = x @ weights[_TABLE] + weights[_BIAS]
        if self.data.classes:
            logs, picked = special.log_softmax(outputs, axis=1), (np.arange(len(y)), y)
            loss, slopes = -logs[picked].mean(), np.exp(logs)
            slopes[picked] -= 1
            slopes /= len(y)
        else:
            mean, spread = self.data.schema.target or (0, 1)
            errors = outputs - (y.reshape(outputs.shape) - mean) / spread
            loss, slopes = np.square(errors).mean() * spread**2, 2 * errors / errors.size
        return float(loss), {_TABLE: x.T @ slopes, _BIAS: slopes.sum(axis=0)}
