"""Applies admitted updates to weights and optimizer slots. Only the writer calls it.

A published array never changes: new weights are written over the update that led to them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import idl
from psserver.layout import Array, Layout, Version
from psserver.store.optimizers import Optimizer
from psserver.store.update import Update

_VALUE = 0  # beside the kinds of upload: the new value of an averaged tensor


class Published(NamedTuple):
    """One immutable version of the weights. Readers need no lock."""

    layout: Layout
    version: Version
    arrays: tuple[Array, ...]
    changed: tuple[int, ...]  # the step at which each tensor last changed
    replaced: int  # the step of the last upload of parameters

    @classmethod
    def first(cls, layout: Layout, version: Version, arrays: Sequence[Array]) -> "Published":
        return cls(layout, version, tuple(arrays), (version.step,) * len(layout), version.step)

    def successor(self, arrays: dict[int, Array], *, replaced: bool = False) -> "Published":
        step = self.version.step + 1
        return Published(
            self.layout,
            Version(self.version.generation, step),
            tuple(arrays.get(position, old) for position, old in enumerate(self.arrays)),
            tuple(step if position in arrays else old for position, old in enumerate(self.changed)),
            step if replaced else self.replaced,
        )


@dataclass
class _Mean:
    values: Array
    samples: int
    steps: int


class Shard:
    def __init__(self, optimizer: Optimizer, weights: Published) -> None:
        self.optimizer = optimizer
        self.slots = [
            optimizer.new_slots(array) if tensor.role == idl.Role.TRAINABLE else []
            for tensor, array in zip(weights.layout, weights.arrays, strict=True)
        ]
        self.counts = [0] * len(weights.layout)
        self._layout = weights.layout
        self._gathered: dict[tuple[int, int], _Mean] = {}

    def gather(self, update: Update) -> None:
        """Add an update to the open step's mean, weighted by its samples."""
        for position, values in update.arrays.items():
            kind = _VALUE if self._layout[position].role == idl.Role.AVERAGED else update.kind
            if kind == idl.Kind.DELTA and update.scale != 1:
                values *= update.scale
            mean = self._gathered.get((position, kind))
            if mean is None:
                self._gathered[position, kind] = _Mean(values, update.samples, update.steps)
                continue
            mean.samples += update.samples
            values -= mean.values
            values *= update.samples / mean.samples
            mean.values += values

    def apply(self, weights: Published, rate: float) -> Published:
        """Close the open step."""
        gathered, self._gathered = self._gathered, {}
        new: dict[int, Array] = {}
        for (position, kind), mean in gathered.items():
            old, values = new.get(position, weights.arrays[position]), mean.values
            if kind == idl.Kind.GRADIENT:
                self.counts[position] += 1
                self.optimizer.step(old, values, self.slots[position], rate, self.counts[position])
            elif kind == idl.Kind.DELTA:
                values += old
            else:
                # Convex, so a variance stays positive however stale the upload is.
                keep = (1 - self._layout[position].blend) ** mean.steps
                values *= 1 - keep
                values += keep * old
            new[position] = values
        return weights.successor(new)
