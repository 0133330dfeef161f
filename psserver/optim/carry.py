"""How rounds carry a tensor that steps change without a gradient: statistics, a teacher, a counter or a queue.

Such a tensor gets no momentum. Its rule makes the merge give what one machine's steps would have.
"""

from typing import NamedTuple

import numpy as np

import idl
from psserver.optim import merge
from psserver.tensors.layout import Array

FAR = 1 << 20  # a value that no index into a queue reaches

_LEAST_BLEND = 4e-3  # that rounding could not fake, in a sum whose steps are small beside its value
_UNIT_SLACK = 1e-5


class Rule(NamedTuple):
    kind: int = idl.Rule.LATEST
    blend: float = 1.0  # BLEND: the share that one step's value gets


def rule_of(before: Array, once: Array, twice: Array) -> Rule | None:
    """Finds a tensor's rule from its values around the same step made twice.

    A sum moves as far again, a moving average by its decay times as far, and anything else not at all.
    A power iteration's vector may look like either, but keeps its length of 1.
    """
    first, second = (np.ravel(b.astype(np.float64) - a.astype(np.float64)) for a, b in ((before, once), (once, twice)))
    if not 0 < (square := first @ first) < np.inf or before.dtype == bool:
        return None
    decay = float(first @ second / square)
    if before.dtype.kind in "iu":
        return Rule(idl.Rule.SUM) if decay == 1 else None
    if once.size > 1 and all(abs(np.linalg.norm(each.astype(np.float64)) - 1) < _UNIT_SLACK for each in (once, twice)):
        return Rule(idl.Rule.LATEST)
    rounding = 4 * np.finfo(np.float32).eps * np.linalg.norm(twice.astype(np.float64)) / np.sqrt(square)
    if decay >= 1 - min(float(rounding), _LEAST_BLEND):
        return Rule(idl.Rule.SUM)
    return Rule(idl.Rule.BLEND, 1 - decay) if decay > _LEAST_BLEND else None


def to_send(rule: Rule, start: Array, end: Array, keep: float) -> Array:
    """Makes what a worker uploads for steps that led from `start` to `end`, and kept this much of `start`."""
    if rule.kind == idl.Rule.SUM:
        return np.asarray(end - start)
    if rule.kind == idl.Rule.BLEND:  # what the steps saw, without the stale value that they started from
        return np.asarray((end - keep * start.astype(np.float64)) / (1 - keep), end.dtype)
    return end.copy()


def adopted(rule: Rule, merged: Array, sent: Array, now: Array, keep: float) -> Array:
    """Makes a worker's value after a merge. Its steps since it `sent` have led to `now`, and kept this much."""
    if rule.kind in (idl.Rule.MAX, idl.Rule.MIN):
        return np.asarray((np.maximum if rule.kind == idl.Rule.MAX else np.minimum)(merged, now))
    if rule.kind == idl.Rule.LATEST:
        return now
    return np.asarray(now + (merged - sent) * (keep if rule.kind == idl.Rule.BLEND else 1), now.dtype)


class Gathered:
    """One tensor's uploads in the open round, under one kind of rule."""

    def __init__(self, rule: Rule, values: Array, samples: int, steps: int, *, is_statistic: bool) -> None:
        """The steps of a tensor that `is_statistic` have used a larger blend while several workers trained."""
        self._rule, self._values, self._is_statistic = rule, values.copy(), is_statistic
        self._weight, self._steps, self._most_steps = float(samples), steps, steps
        self._kept = merge.kept(rule.blend, steps)

    def add(self, values: Array, samples: int, steps: int, blend: float | None = None) -> None:
        """Adds an upload. Its worker may have measured another `blend`, and has then scaled it by that."""
        own, kind, blend = self._values, self._rule.kind, blend or self._rule.blend
        self._steps += steps
        if kind == idl.Rule.BLEND:
            weight = samples * (blend / self._rule.blend if self._rule.blend else 1)
            self._weight, self._kept = self._weight + weight, self._kept * merge.kept(blend, steps)
            own += (values - own) * (weight / self._weight)
        elif kind != idl.Rule.LATEST:
            {idl.Rule.SUM: np.add, idl.Rule.MAX: np.maximum, idl.Rule.MIN: np.minimum}[kind](own, values, out=own)
        elif steps >= self._most_steps:  # a mean of two queues would be neither
            own[...], self._most_steps = values, steps

    def merged(self, old: Array, *, shared: bool = False) -> Array:
        """Gives the tensor's new value. A blend is convex, so a variance stays positive."""
        if self._rule.kind == idl.Rule.BLEND:
            keep = merge.kept(self._rule.blend, self._steps, self._steps * shared) if self._is_statistic else self._kept
            self._values *= 1 - keep
            self._values += keep * old
        elif self._rule.kind != idl.Rule.LATEST:
            self.add(old, 0, 0)
        return self._values
