"""Applies admitted updates to weights and optimizer slots. Only the writer calls it.

A published array never changes: new weights are written over the update that led to them.
Tables are the exception. They change in place, and are read only by whoever holds the writer.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

import idl
from psserver.optim import carry, merge
from psserver.optim.agreement import Agreement
from psserver.optim.optimizers import RULES, Optimizer
from psserver.store.update import Update
from psserver.tensors import buffers
from psserver.tensors.layout import NO_ROWS, Array, Layout, Rows, Version
from psserver.tensors.sharding import Sharding

T = TypeVar("T")

_SCRATCH_BYTES = 1 << 22
_VALUE = 0  # beside the kinds of upload: the new value of an averaged tensor


class Run(Protocol):
    """Does arithmetic on about `size` bytes, perhaps on another thread."""

    def __call__(self, work: Callable[[], T], size: int, /) -> T: ...


def inline(work: Callable[[], T], size: int, /) -> T:
    return work()


class PublishedWeights(NamedTuple):
    """One version of the weights. Readers need no lock, but for tables."""

    layout: Layout
    version: Version
    arrays: tuple[Array, ...]
    changed: tuple[int, ...]  # the step at which each tensor last changed
    replaced: int  # the step of the last upload of parameters
    row_steps: Mapping[int, Array] = NO_ROWS  # of matrices that change by rows: the step at which each last did

    @classmethod
    def first(cls, layout: Layout, version: Version, arrays: Sequence[Array]) -> "PublishedWeights":
        return cls(layout, version, tuple(arrays), (version.step,) * len(layout), version.step)

    def successor(
        self, arrays: dict[int, Array], rows: Rows = NO_ROWS, *, replaced: bool = False
    ) -> "PublishedWeights":
        """Makes the next version. Of a matrix among `rows`, only those have changed."""
        step, row_steps = self.version.step + 1, {p: own for p, own in self.row_steps.items() if p not in arrays}
        for p, ids in rows.items():
            row_steps[p] = self.row_steps[p].copy() if p in self.row_steps else np.full(len(arrays[p]), self.changed[p])
            row_steps[p][ids] = step
        return PublishedWeights(
            self.layout,
            Version(self.version.generation, step),
            tuple(arrays.get(position, old) for position, old in enumerate(self.arrays)),
            tuple(step if position in arrays else old for position, old in enumerate(self.changed)),
            step if replaced else self.replaced,
            row_steps,
        )

    def with_table_copies(self, positions: Iterable[int], rows: Rows = NO_ROWS) -> "PublishedWeights":
        """With copies of the tables among `positions`, or of just their `rows`."""
        arrays = list(self.arrays)
        for position in self.layout.tables.intersection(positions):
            arrays[position] = arrays[position][rows[position]] if position in rows else arrays[position].copy()
        return self._replace(layout=self.layout.narrowed(rows), arrays=tuple(arrays))


def state_tensor_positions(layout: Layout, optimizer: Optimizer, *, rounds: bool) -> list[int]:
    """The tensor behind each array of a *state*: the weights, the merge's velocity in rounds, the optimizer's slots.

    A state may end after the weights or the velocity. The rest is then as at the start of a job.
    """
    slots = (position for position in layout.trainable for _ in range(RULES[optimizer.name].slots))
    return [*range(len(layout)), *layout.trainable * rounds, *slots]


def sliced_state(sharding: Sharding, positions: list[int], state: Sequence[Array], index: int) -> list[Array]:
    return [sharding.slice(position, array, index).copy() for position, array in zip(positions, state, strict=False)]


def joined_state(sharding: Sharding, positions: list[int], states: Sequence[Sequence[Array]]) -> list[Array]:
    """Every shard's state at one version, as the state of a single ps."""
    arrays, count = [sharding.joined(p, own) for p, *own in zip(positions, *states, strict=False)], len(sharding.layout)
    return [*arrays[:count], *(slot.reshape(-1) for slot in arrays[count:])]


@dataclass
class _Mean:
    values: Array
    samples: int
    steps: int
    ids: Array | None  # of a table's rows

    def add(self, values: Array, samples: int, ids: Array | None) -> None:
        if ids is not None and self.ids is not None:  # a row that an update lacks counts as zero
            union = np.union1d(self.ids, ids)
            self.values, values, self.ids = _spread(self.values, self.ids, union), _spread(values, ids, union), union
        self.samples += samples
        values -= self.values
        values *= samples / self.samples
        self.values += values


def _spread(values: Array, ids: Array, union: Array) -> Array:
    spread = np.zeros((len(union), *values.shape[1:]), values.dtype)
    spread[np.searchsorted(union, ids)] = values
    return spread


class _Carried(dict[tuple[int, int], carry.Gathered]):
    """The tensors without a gradient in an open step or round, by position and kind of rule."""

    def add(self, layout: Layout, update: Update, position: int) -> None:
        values = update.arrays[position]
        rule = update.carried.get(position, carry.Rule(idl.Rule.BLEND, layout[position].blend))
        if (key := (position, rule.kind)) in self:
            self[key].add(values, update.samples, update.steps, rule.blend)
        else:
            is_statistic = position not in update.carried
            self[key] = carry.Gathered(rule, values, update.samples, update.steps, is_statistic=is_statistic)

    def merge_into(self, new: dict[int, Array], old: Sequence[Array], *, shared: bool = False) -> dict[int, Array]:
        # Workers may differ on a tensor's rule. What one of them adds then goes on top of another's value.
        for position, kind in sorted(self, key=lambda key: key[1] in (idl.Rule.SUM, idl.Rule.BLEND)):
            new[position] = self[position, kind].merged(new.get(position, old[position]), shared=shared)
        self.clear()
        return new


class Shard:
    def __init__(
        self,
        optimizer: Optimizer,
        layout: Layout,
        version: Version,
        state: Sequence[Array],
        counts: Sequence[int] = (),
        run: Run = inline,
        *,
        rounds: bool = False,
    ) -> None:
        """It takes over the arrays of `state`. Without slots among them, it makes new ones."""
        self.weights = PublishedWeights.first(layout, version, state[: len(layout)])
        self.counts = list(counts) or [0] * len(layout)
        self._optimizer, self._run = optimizer, run
        rest = (array.reshape(-1) for array in state[len(layout) :])
        self._velocity = dict(zip(layout.trainable * rounds, rest, strict=False))
        for position in (layout.trainable * rounds)[len(self._velocity) :]:
            self._velocity[position] = np.zeros(state[position].size, state[position].dtype)
        self._slots: list[list[Array]] = [[] for _ in layout]
        for position in layout.trainable:
            self._slots[position] = list(itertools.islice(rest, RULES[optimizer.name].slots))
        if not rounds:  # there, only a client's gradient needs them
            self._make_slots()
        self._gathered: dict[tuple[int, int], _Mean] = {}
        self._lent = weakref.WeakValueDictionary[int, Array]()  # velocities that a checkpoint is still reading
        self._held_deltas: dict[int, Array] = {}
        self._held_dense: set[int] = set()  # the tensors of which some delta has moved many rows
        self._gathered_carried, self._held_carried = _Carried(), _Carried()
        self._agreement = Agreement(len(layout))

    def _make_slots(self) -> None:
        for position in self.weights.layout.trainable:
            self._slots[position] = self._slots[position] or self._optimizer.new_slots(self.weights.arrays[position])

    def check_room(self, update: Update | None = None) -> None:
        """Raises MemoryError now, while nothing has changed, if this update or closing its step or round might."""
        layout, slots = self.weights.layout, RULES[self._optimizer.name].slots
        size = _SCRATCH_BYTES + sum(array.nbytes for array in self._lent.values())
        size += (slots + 4) * sum(mean.values.nbytes for mean in self._gathered.values() if mean.ids is not None)
        size += sum(len(each.data) for each in update.encoded) if update else 0
        if update is not None and update.round is not None:
            size += layout.nbytes * (not self._held_deltas)
        elif update is not None and update.kind != idl.Kind.PARAMETERS:
            size += (slots + 4) * sum(
                update.arrays[position].nbytes for position in layout.tables & update.arrays.keys()
            )
            size += slots * layout.nbytes * (not any(self._slots))
        np.empty(size, np.uint8)

    def gather(self, update: Update) -> None:
        """Add an update to the open step's mean, weighted by its samples."""
        self._run(lambda: self._gather(update), update.nbytes)

    def _gather(self, update: Update) -> None:
        for position, values in update.arrays.items():
            if position in update.carried:
                self._gathered_carried.add(self.weights.layout, update, position)
                continue
            tensor = self.weights.layout[position]
            kind = _VALUE if tensor.role == idl.Role.AVERAGED else update.kind
            ids = update.rows.get(position)
            if tensor.table and ids is None:
                ids = np.arange(len(values))
            if kind == idl.Kind.DELTA and update.scale != 1:
                values *= update.scale
            if (position, kind) in self._gathered:
                self._gathered[position, kind].add(values, update.samples, ids)
            else:
                self._gathered[position, kind] = _Mean(values, update.samples, update.steps, ids)

    def apply(self, rate: float) -> None:
        """Close the open step."""
        gathered, self._gathered = self._gathered, {}
        size = sum(mean.values.nbytes for mean in gathered.values())
        self.weights = self.weights.successor(self._run(lambda: self._apply(gathered, rate), size))

    def _apply(self, gathered: dict[tuple[int, int], _Mean], rate: float) -> dict[int, Array]:
        new: dict[int, Array] = {}
        for (position, kind), mean in gathered.items():
            old, values = new.get(position, self.weights.arrays[position]), mean.values
            if kind == idl.Kind.GRADIENT and not self.counts[position]:
                self._make_slots()
            self.counts[position] += kind == idl.Kind.GRADIENT
            if mean.ids is not None:
                self._apply_to_rows(position, kind, mean.ids, values, rate)
                values = old
            elif kind == idl.Kind.GRADIENT:
                self._optimizer.step(old, values, self._slots[position], rate, self.counts[position])
            elif kind == idl.Kind.DELTA:
                values += old
            else:
                rule = carry.Rule(idl.Rule.BLEND, self.weights.layout[position].blend)
                values = carry.Gathered(rule, values, mean.samples, mean.steps, is_statistic=False).merged(old)
            new[position] = values
        return self._gathered_carried.merge_into(new, self.weights.arrays)

    def hold(self, update: Update, weight: float) -> None:
        """Adds a worker's delta to the open round."""
        self._run(lambda: self._hold(update, weight), self.weights.layout.nbytes)

    def _hold(self, update: Update, weight: float) -> None:
        layout = self.weights.layout
        squares, rounding = np.zeros((2, len(layout)))
        self._held_dense |= set(layout.trainable) - update.sparse
        for position, quantised in update.quantised.items():
            squares[position], rounding[position] = quantised.add_to(self._held_delta(position).reshape(-1), weight)
        for position, values in update.arrays.items():
            if layout[position].role == idl.Role.TRAINABLE:
                values *= weight
                self._held_delta(position)[...] += values
                squares[position] = np.vdot(values, values)
            else:
                self._held_carried.add(layout, update, position)
        self._agreement.add_delta(squares, rounding)

    def _held_delta(self, position: int) -> Array:
        if not self._held_deltas:
            layout = self.weights.layout
            arrays = buffers.allocate_tensors([layout[p] for p in layout.trainable])
            self._held_deltas = dict(zip(layout.trainable, arrays, strict=True))
            for array in arrays:
                array.fill(0)
        return self._held_deltas[position]

    def momenta(self, most: float, ceiling: float) -> list[float]:
        """Chooses each tensor's momentum for the open round, by how far its deltas agree."""
        size, sums = self.weights.layout.nbytes, self._held_deltas
        sparse = sums.keys() - self._held_dense
        return self._run(lambda: self._agreement.momenta(most, ceiling, sums, self._velocity, sparse), size)

    def merge(self, momentum: float, momenta: Sequence[float] | None = None) -> None:
        """Closes the open round. `momenta`, by position in the layout, gives each tensor a momentum of its own."""
        deltas, old, dense, rows = self._held_deltas, self.weights.arrays, self._held_dense, dict[int, Array]()
        self._held_deltas, self._held_dense = {}, set()
        self._agreement.end_round(np.asarray(momenta or momentum))

        def merged() -> dict[int, Array]:
            for position, delta in deltas.items():
                if self._lent.pop(position, None) is not None:
                    self._velocity[position] = self._velocity[position].copy()
                given = old[position], delta, self._velocity[position], momenta[position] if momenta else momentum
                if position in dense:
                    merge.apply(*given)
                else:
                    rows[position] = merge.apply_by_rows(*given)
            return self._held_carried.merge_into(deltas, old, shared=momentum > 0)

        self.weights = self.weights.successor(self._run(merged, self.weights.layout.nbytes), rows)

    def _apply_to_rows(self, position: int, kind: int, ids: Array, values: Array, rate: float) -> None:
        """Lazily: other rows keep their weights and their slots."""
        table = self.weights.arrays[position]
        if kind == idl.Kind.DELTA:
            table[ids] += values
            return
        slots = [slot.reshape(len(table), math.prod(table.shape[1:])) for slot in self._slots[position]]
        taken = [slot.take(ids, axis=0) for slot in slots]
        flat = [rows.reshape(-1) for rows in taken]
        self._optimizer.step(table.take(ids, axis=0), values, flat, rate, self.counts[position])
        table[ids] = values
        for slot, rows in zip(slots, taken, strict=True):
            slot[ids] = rows

    def replace(self, update: Update) -> None:
        arrays = dict(update.arrays)
        for position, ids in update.rows.items():
            self.weights.arrays[position][ids] = arrays[position]
            arrays[position] = self.weights.arrays[position]
        for position in arrays.keys() & self._velocity.keys():
            self._agreement.note_jump(
                position, arrays[position], self.weights.arrays[position], self._velocity[position]
            )
            if not arrays[position].all():  # weights that were pruned are to rest at 0
                self._velocity[position] = self._velocity[position] * (arrays[position].reshape(-1) != 0)
                self._lent.pop(position, None)
        self.weights = self.weights.successor(arrays, replaced=True)

    def _lend(self, position: int) -> Array:
        """The velocity itself. A merge copies it only if this array, or a view of it, is still alive by then."""
        velocity = self._velocity[position]
        return self._lent.setdefault(position, np.frombuffer(velocity.data, velocity.dtype))

    def state(self, *, slots: bool) -> list[Array]:
        """Arrays that later updates cannot change."""
        weights = self.weights

        def copy() -> list[Array]:
            copies = (
                [*map(self._lend, self._velocity), *(a.copy() for a in itertools.chain(*self._slots))] if slots else []
            )
            return [*weights.with_table_copies(weights.layout.tables).arrays, *copies]

        return self._run(copy, weights.layout.nbytes if slots or weights.layout.tables else 0)
