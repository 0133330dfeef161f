"""The numbers that a loop's steps change in mid-epoch, as a warm-up does a rate. Every copy follows all changes.

They are the settings of the optimizers and the attributes of modules and their like. A copy records what its own
batches do to them. The records go with its tallies, so those of steps that are lost count for nothing.
"""

import contextlib
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from psserver.errors import InputError
from psserver.torch import assignments
from psserver.torch.assignments import PRODUCT, SUM
from psserver.torch.values import attributes_of

Record = dict[str, Any]  # of one stretch: for each name an amount, a factor, or its latest `_Write`

_KEPT_WRITES = 64


class Reach(NamedTuple):
    """Where a loop keeps such numbers, beside the model's modules."""

    schedulers: Sequence[Any] = ()  # of the user's own classes
    callbacks: Sequence[Any] = ()
    apart: Collection[str] = ()  # the attributes that are followed by other means
    has_groups: bool = True  # the optimizers' settings are among them


class _Write(NamedTuple):
    position: int
    before: Any
    after: Any


def _is_scalar(value: object) -> bool:
    return all(map(_is_scalar, value)) if type(value) is tuple else isinstance(value, int | float | np.number)


class _Number:
    def __init__(self, title: str, holder: dict[str, Any], key: str, found: Sequence[assignments.Assignment]) -> None:
        self.title, self.holder, self.key, self.first = title, holder, key, holder[key]
        self.operation = assignments.common_operation(found)
        self._may_compound = any(each.operation for each in found)
        self._writes: dict[int, _Write] = {}  # by position

    def hear(self, write: _Write) -> None:
        self._may_compound &= write.before != write.after
        self._writes.setdefault(write.position, write)
        if len(self._writes) > _KEPT_WRITES:
            del self._writes[min(self._writes)]

    def check(self) -> None:
        """Refuses it if two copies have made the same step from the same value, where one would have made both."""
        if self._may_compound and len({each[1:] for each in self._writes.values()}) < len(self._writes):
            raise InputError(
                f"the loop computes {self.title} from its last value so often that a copy misses the others' changes; "
                "compute it from a counter of the steps, or use a scheduler or a buffer"
            )

    def at(self, position: float, parts: Sequence[Any]) -> Any:
        """Gives the job's value before a batch. `parts` are the stretches' amounts or factors."""
        if self.operation is not None:
            return sum(parts, self.first) if self.operation == SUM else math.prod(parts, start=self.first)
        if earlier := [each for each in self._writes if each < position]:
            return self._writes[max(earlier)].after
        return self._writes[min(self._writes)].before if self._writes else self.holder[self.key]


class Hyperparameters:
    """It lasts for one epoch."""

    def __init__(self, groups: Sequence[dict[str, Any]], model: Any, reach: Reach, *, is_shared: bool) -> None:
        self._numbers: dict[str, _Number] = {}
        for place, group in enumerate(groups if reach.has_groups else ()):
            for key in (key for key, value in group.items() if _is_scalar(value)):
                number = _Number(f"the optimizer's {key!r}", group, key, assignments.to_setting(key, reach.schedulers))
                number.operation = None  # since a library may set it too
                self._numbers[f"group {place} {key}"] = number
        self._of_groups = set(self._numbers)
        for place, owner in enumerate([*model.modules(), *reach.schedulers, *reach.callbacks]):
            for key, own in assignments.to_attributes(owner).items():
                is_followed = key != "training" and key not in reach.apart and not assignments.is_local(owner, own)
                if is_followed and _is_scalar(vars(owner)[key]):
                    self._numbers[f"{place} {key}"] = _Number(f"{type(owner).__name__}.{key}", vars(owner), key, own)
        self._is_shared, self._before = is_shared, dict[str, Any]()
        self.record: Record = {}  # of this copy's present stretch
        self._others: Sequence[Record] = ()

    def hear(self, records: Sequence[Record]) -> None:
        """Takes the records of all other stretches."""
        self._others = records
        for record in records:
            for name, part in record.items():
                if name in self._numbers and self._numbers[name].operation is None:
                    self._numbers[name].hear(_Write(*part))
        for number in self._numbers.values() if self._is_shared else ():
            number.check()

    def apply(self, position: float, *, with_groups: bool) -> None:
        """Gives each number the job's value before a batch."""
        for name, number in self._numbers.items():
            if with_groups or name not in self._of_groups:
                parts = [record[name] for record in (*self._others, self.record) if name in record]
                number.holder[number.key] = number.at(position, parts)

    def sets_groups(self) -> bool:
        return any(self._of_groups & record.keys() for record in self._others)

    def before_batch(self) -> None:
        """Gives each float a new object, by which a write of the same value shows."""
        for name, number in self._numbers.items():
            value = number.holder[number.key]
            number.holder[number.key] = self._before[name] = value * 1.0 if type(value) is float else value

    def after_batch(self, position: int, *, with_groups: bool) -> None:
        for name, number in list(self._numbers.items()):
            if (after := number.holder.get(number.key)) is (before := self._before[name]):
                continue
            if not _is_scalar(after) or (number.operation == SUM and before and not after):  # a running count
                del self._numbers[name]
            elif number.operation == SUM:
                self.record[name] = self.record.get(name, 0) + after - before
            elif number.operation == PRODUCT:
                self.record[name] = self.record.get(name, 1) * (after / before if before else 1)
            elif with_groups or name not in self._of_groups:
                number.hear(write := _Write(position, before, after))
                self.record[name] = tuple(write)

    @contextlib.contextmanager
    def of_other_steps(self) -> Iterator[None]:
        """Around hooks that are repeated for other copies' steps, whose changes those copies record."""
        sums = [(each, each.holder[each.key]) for each in self._numbers.values() if each.operation is not None]
        yield
        for number, value in sums:
            number.holder[number.key] = value
        self.before_batch()


def of_module(module: Any) -> dict[str, Any]:
    """Lists the attributes that another copy can take over. Private ones count only if the user's code assigns them."""
    assigned = assignments.to_attributes(module)
    private = {key: vars(module)[key] for key in assigned if key.startswith("_") and _is_scalar(vars(module)[key])}
    own = attributes_of(module) | private
    return {k: v for k, v in own.items() if not (_is_scalar(v) and assignments.is_local(module, assigned.get(k, ())))}
