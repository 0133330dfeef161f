"""What several steps on a worker's own copy amount to, for `--local-steps` and the fit callback."""

from collections.abc import Mapping, Sequence

import numpy as np

import idl
from psserver.client.outgoing import Outgoing
from psserver.optim import merge
from psserver.tensors.layout import Array, Layout


def batch_statistics(
    layout: Layout,
    start: Sequence[Array] | Mapping[int, Array],
    end: Mapping[int, Array],
    steps: int,
    shared_steps: int = 0,
) -> dict[int, Array]:
    """The statistics that these steps saw, without the stale ones that they started from. The ps blends them in."""
    seen = {}
    for position, tensor in enumerate(layout):
        if tensor.role == idl.Role.AVERAGED:
            keep = merge.kept(tensor.blend, steps, shared_steps)
            values = (end[position] - keep * start[position].astype(np.float64)) / (1 - keep)
            seen[position] = np.asarray(values, tensor.dtype)
    return seen


def changes(layout: Layout, start: Sequence[Array], end: Sequence[Array], steps: int) -> dict[int, Array]:
    """The arrays of a delta upload."""
    deltas = {p: end[p] - start[p] for p, tensor in enumerate(layout) if tensor.role == idl.Role.TRAINABLE}
    return deltas | batch_statistics(layout, start, dict(enumerate(end)), steps)


def with_delta(layout: Layout, weights: Sequence[Array], delta: Outgoing) -> list[Array]:
    """The weights as the ps will have them once it has applied `delta`."""
    result = list(weights)
    for position, values in delta.arrays.items():
        if layout[position].role == idl.Role.TRAINABLE:
            result[position] = weights[position] + delta.scale * values
        else:
            result[position] = values + (1 - layout[position].blend) ** delta.steps * (weights[position] - values)
    return result
