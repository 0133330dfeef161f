"""Block momentum (Chen and Huo, 2016) for workers of unequal speed: how a round's deltas move the weights.

The mean of K deltas goes only as far as one of them. Momentum of 1 - 1/K makes up the rest over the next
rounds, and only in the directions that the rounds agree on.
"""

import math
from collections.abc import Sequence

import numpy as np

from psserver.tensors.layout import Array

# The least share that a step's value has in BatchNorm's statistics while several workers train. The merge moves the
# weights further than any of their steps, so under Keras's 0.01 the statistics would be those of older weights.
SHARED_BLEND = 0.1

MANY_WORKERS = 4  # from which on Adam keeps no momentum
SHARED_MOMENTUM = 0.5  # the most that SGD keeps
SCHEDULE_FREE_MOMENTUM = 0.25  # the most that the merge adds; such an optimizer's average swings ever wider under more

_BLOCK = 1 << 16
_RAMP_MERGES, _RAMP_PROGRESS = 15, 0.1


def shares(speeds: Sequence[float]) -> list[float]:
    """Weighs the workers in the mean. A slow one's delta is short already, so its weight falls only by the root."""
    total = sum(map(math.sqrt, speeds))
    return [math.sqrt(speed) / total for speed in speeds]


def momentum(speeds: Sequence[float]) -> float:
    """Gives the momentum under which steady deltas come to move the weights by their sum."""
    mean = sum(share * speed for share, speed in zip(shares(speeds), speeds, strict=True))
    return max(0.0, 1 - mean / sum(speeds))


def beta_1(own: float, workers: int) -> float:
    """Gives what a worker's Adam keeps of its own momentum, beside the merge's."""
    return own if workers == 1 else min(own, max(0.0, 1 - workers / MANY_WORKERS))


def rate_factor(own: float) -> float:
    """Gives the factor of the rate that keeps SGD's step as long, once this momentum is `SHARED_MOMENTUM`."""
    return (1 - SHARED_MOMENTUM) / (1 - own)


def ramp(merges: int, progress: float) -> float:
    """Gives the part of it that a round may have. The first deltas are large, and soon turn."""
    return min(1.0, max(merges / _RAMP_MERGES, progress / _RAMP_PROGRESS))


def discount(staleness: int) -> float:
    """Gives the weight of a delta that has missed this many merges."""
    return min(1.0, 2 / (1 + staleness))


def kept(blend: float, steps: int, shared_steps: int = 0) -> float:
    """Says how much of an averaged tensor's old value is left after `steps`, of which some were shared."""
    return (1 - blend) ** (steps - shared_steps) * (1 - max(blend, SHARED_BLEND)) ** shared_steps


def apply_by_rows(weights: Array, delta: Array, velocity: Array, momentum: float) -> Array:
    """Does what `apply` does for a matrix of which few rows have moved. Returns the ids of those that it changes.

    A row that this round has not touched takes all that its velocity would still add, and then rests.
    """
    touched, velocity = np.asarray(delta.any(1)), velocity.reshape(delta.shape)
    ids = np.flatnonzero(touched | velocity.any(1))
    new, own, idle = delta[ids], velocity[ids], ~touched[ids]
    apply(weights[ids], new, own.reshape(-1), momentum)
    new[idle] += own[idle] * (momentum**2 / (1 - momentum))
    own[idle] = 0
    delta[...] = weights
    delta[ids], velocity[ids] = new, own
    return ids


def apply(weights: Array, delta: Array, velocity: Array, momentum: float) -> None:
    """Overwrites `delta` with the new weights, and updates `velocity` in place."""
    weights, delta = weights.reshape(-1), delta.reshape(-1)
    scratch = np.empty(min(_BLOCK, len(weights)), weights.dtype)
    for start in range(0, len(weights), _BLOCK):
        d, v = delta[start : start + _BLOCK], velocity[start : start + _BLOCK]
        v *= momentum
        v += d
        d += np.multiply(v, momentum, out=scratch[: len(d)])
        d += weights[start : start + _BLOCK]
