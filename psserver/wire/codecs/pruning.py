"""Four and two bits have no level for 0, so the entries of a pruned tensor that stay at 0 are left out."""

import numpy as np

from psserver.tensors.layout import Array

_SAMPLED, _LEAST_SHARE = 509, 0.01


def is_pruned(weights: Array, other: Array) -> bool:
    """Says whether some weights are 0, and so is their change or their earlier value in `other`."""
    stride = weights.size // _SAMPLED | 1
    if (sample := weights.reshape(-1)[::stride]).all():
        return False
    return bool(np.mean((sample == 0) & (other.reshape(-1)[::stride] == 0)) >= _LEAST_SHARE)
