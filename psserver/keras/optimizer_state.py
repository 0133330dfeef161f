"""A worker's optimizers in rounds: their counts and moving averages keep the job's pace, and their slots can travel.

Invariant: between steps, `iterations` counts the steps of all workers. Less its offset, it counts those that the
slots have seen, which is what Adam's bias correction needs.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from psserver.keras import variables
from psserver.tensors import buffers, spill
from psserver.tensors.layout import Array

_left = weakref.WeakKeyDictionary[Any, tuple[int, int]]()  # each optimizer's count and offset as its last call ended


class OptimizerState:
    def __init__(self, optimizers: Sequence[Any]) -> None:
        self.optimizers = optimizers
        counts, left = self.counts(), [_left.get(optimizer, (0, 0)) for optimizer in optimizers]
        # A count that has moved since was loaded with its slots.
        self.offsets = np.array(
            [offset * (now == then) for now, (then, offset) in zip(counts, left, strict=True)], "i4"
        )
        self._first_own, self._steps = counts - self.offsets, 0  # for the rate at which each one counts
        self._anchor, self._anchored_at = counts, 0
        self._next = self._averaged = self._overwritten = 0  # steps of the job
        self._accumulates = max((each.gradient_accumulation_steps or 0 for each in optimizers), default=0)
        self._recent, self._is_shifted = deque[int](maxlen=self._accumulates), False

    def remember(self) -> None:
        """Keeps the offsets for the next call of `fit` that has these optimizers."""
        for optimizer, count, offset in zip(self.optimizers, self.counts(), self.offsets, strict=True):
            _left[optimizer] = int(count), int(offset)

    # Counts

    def counts(self) -> Array:
        return np.array([variables.view(optimizer._iterations) for optimizer in self.optimizers], np.int64)

    def own_counts(self) -> Array:
        return np.asarray(self.counts() - self.offsets)

    def note_loaded(self, counts: Array) -> None:
        """Forgets the offset of each optimizer whose count is no longer this one, since it came with its slots."""
        self.offsets[self.counts() != counts] = 0
        self._first_own, self._steps = self.own_counts(), 0

    def _set_counts(self, counts: Array) -> None:
        for place, (optimizer, old, new) in enumerate(zip(self.optimizers, self.counts(), counts, strict=True)):
            if old != new:
                variables.assign(optimizer._iterations, np.asarray(new))
                self.offsets[place] += new - old

    def _rates(self) -> Array:
        """Measures the updates that each optimizer makes in a step. A GAN's critic may make several."""
        return (self.own_counts() - self._first_own) / self._steps if self._steps else np.ones(len(self.optimizers))

    def _counts_at(self, step: int) -> Array:
        return np.asarray(self._anchor + np.rint(self._rates() * (step - self._anchored_at)), np.int64)

    def anchor(self, counts: Sequence[int] | Array, step: int) -> None:
        """Sets the counts that the job has at this step."""
        self._anchor, self._anchored_at, self._next = np.array(counts, np.int64), step, step
        self._set_counts(self._anchor)

    def before_step(self, step: int, *, shared: bool) -> None:
        if step != self._next or self._is_shifted:
            self._set_counts(self._counts_at(step))
        self.follow(step, shared=shared)
        self._is_shifted = False
        if shared and self._accumulates:
            self._centre_updates(step)

    def _centre_updates(self, step: int) -> None:
        """Gives an update the rate of its accumulated batches, between which other workers' have come."""
        self._recent.append(step)
        counts = self.counts()
        for place, (optimizer, own) in enumerate(zip(self.optimizers, self.own_counts(), strict=True)):
            if (size := optimizer.gradient_accumulation_steps) and not (own + 1) % size:
                counts[place] -= max(0, round(step - np.mean(list(self._recent)[-size:]) - (size - 1) / 2))
        self._is_shifted = True
        self._set_counts(counts)

    def after_step(self, step: int) -> None:
        self._next, self._averaged, self._steps = step + 1, self._averaged + 1, self._steps + 1

    # State that follows the weights

    def follow(self, step: int, *, shared: bool) -> None:
        """Brings each moving average forward over the steps that other workers have made."""
        missed, self._averaged = step - self._averaged, max(step, self._averaged)
        for place, optimizer in enumerate(self.optimizers):
            if not (optimizer.use_ema and optimizer.built):
                continue
            averages = zip(optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True)
            pairs = [(weight, average) for weight, average in averages if average is not None]
            if missed > 0:
                keep = optimizer.ema_momentum ** (missed * self._rates()[place]) * bool(self.own_counts()[place])
                for weight, average in pairs:
                    average.assign(keep * average + (1 - keep) * weight)
            if shared and (every := optimizer.ema_overwrite_frequency) and step > self._overwritten:
                every *= optimizer.gradient_accumulation_steps or 1
                if self._counts_at(step)[place] // every > self._counts_at(self._overwritten)[place] // every:
                    for weight, average in pairs:
                        weight.assign(keras.ops.copy(average))  # JAX refuses to donate one buffer twice
        self._overwritten = max(step, self._overwritten)

    def iterates(self) -> dict[int, Any]:
        """Finds the slots that are a second sequence of weights, by the id of the weight that each must move with."""
        kind = getattr(keras.optimizers, "ScheduleFreeAdamW", ())
        built = [optimizer for optimizer in self.optimizers if isinstance(optimizer, kind) and optimizer.built]
        pairs = (pair for each in built for pair in zip(each._trainable_variables, each._momentums, strict=True))
        return {id(weight): slot for weight, slot in pairs if slot is not None}

    # Slots

    def _slots(self) -> list[tuple[Any, Any]]:
        """Lists each slot, with the weight that it is stored relative to, if any."""
        settings = {id(v) for each in self.optimizers for v in (each._iterations, each._learning_rate)}
        weights = {id(weight): weight for each in self.optimizers for weight in each._trainable_variables}
        relative = {id(slot): weights[key] for key, slot in self.iterates().items()}
        slots = {id(slot): slot for each in self.optimizers for slot in each.variables if id(slot) not in settings}
        return [(slot, relative.get(key)) for key, slot in slots.items()]

    def first_moments(self) -> list[Any]:
        names, iterates = ("momentums", "_momentums", "_m"), set(map(id, self.iterates().values()))
        slots = (slot for each in self.optimizers for name in names for slot in getattr(each, name, None) or ())
        return [slot for slot in slots if isinstance(slot, keras.Variable) and id(slot) not in iterates]

    def _second_moments(self) -> Iterator[tuple[Any, float]]:
        """Gives each slot of mean squares, and the share of its full value that its updates so far have built."""
        for optimizer, count in zip(self.optimizers, self.own_counts(), strict=True):
            updates = int(count) // (optimizer.gradient_accumulation_steps or 1)
            share = 1 - optimizer.beta_2**updates if hasattr(optimizer, "beta_2") else 1.0
            yield from ((slot, share) for slot in getattr(optimizer, "_velocities", ()) if slot is not None and share)

    def squares(self) -> Array:
        parts = [variables.view(slot).astype(np.float32).ravel() / share for slot, share in self._second_moments()]
        return np.concatenate([np.zeros(0, np.float32), *parts])

    def load_squares(self, squares: Array) -> None:
        for slot, share in self._second_moments():
            own, squares = np.split(squares, [np.prod(slot.shape, dtype=int)])
            variables.assign(slot, own.reshape(slot.shape) * share)

    def digest(self) -> list[str]:
        return [buffers.digest(variables.view(slot)) for slot, _ in self._slots()]

    def pack(self, *, even_if_new: bool = False) -> Array | None:
        """Writes the slots as an .npz file. None if there are none, or they are new."""
        if not (slots := self._slots()) or not (even_if_new or self.own_counts().any()):
            return None
        arrays = [_plain(slot) if weight is None else _plain(slot) - _plain(weight) for slot, weight in slots]
        np.savez(file := spill.Spill(), *arrays, own_counts=self.own_counts())
        return file.take()

    def unpack(self, data: Array) -> None:
        """Takes another worker's slots, unless they are of another kind of optimizer."""
        slots = self._slots()
        with np.load(spill.Reader(data)) as file:
            own_counts, names = file["own_counts"], [f"arr_{n}" for n in range(len(file.files) - 1)]
            if len(own_counts) != len(self.optimizers):
                return
            if [file[name].shape for name in names] != [tuple(slot.shape) for slot, _ in slots]:
                return
            for (slot, weight), name in zip(slots, names, strict=True):
                variables.assign(slot, file[name] if weight is None else np.asarray(file[name] + _plain(weight)))
            self.offsets[:], self._first_own, self._steps = self.counts() - own_counts, own_counts, 0
            self._averaged = self._overwritten = self._next


def _plain(variable: Any) -> Array:
    """Gives a variable's value in a dtype that an .npz file can hold."""
    values = variables.view(variable)
    return values.astype(np.float32) if "float16" in variable.dtype else values
