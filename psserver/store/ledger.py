"""Which of a job's samples are applied, out on lease, or still to hand out.

Positions count across epochs: position p is place `p % samples` in epoch `p // samples`.
Invariant: each position below the cursor is applied, open or returned, and only one of them.
"""

import bisect
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

Part = tuple[int, int]  # start and stop, within one epoch

UNKNOWN = 1 << 40  # samples in an epoch whose end is yet to be found


@dataclass(frozen=True)
class DataPlan:
    samples: int
    epochs: int
    lease_samples: int
    # A script's job has a plan for each epoch, whose positions are batches.
    before: int = 0  # positions in the earlier epochs
    after: int = 0
    batch_size: float | None = None
    is_cut: bool = False
    owners: int = 0  # the copies, if each has its own data. The plan then grows by each one's as it arrives.
    owned: Sequence[Sequence[Any]] = ()  # for each: its name, its data's digest, and the start and stop of its part

    @property
    def total(self) -> int:
        return self.samples * self.epochs

    @property
    def whole(self) -> int:
        return self.before + self.total + self.after


class Ledger:
    def __init__(self, plan: DataPlan, cursor: int = 0, unapplied: Iterable[Part] = ()) -> None:
        self.plan = plan
        self.cursor = cursor
        self.open: set[Part] = set()
        self._returned = sorted(unapplied)
        self.applied = cursor - sum(stop - start for start, stop in self._returned)

    @property
    def finished(self) -> bool:
        has_all = self.plan.is_cut or len(self.plan.owned) == self.plan.owners
        return has_all and not self.open and self.next_start() is None

    def next_start(self) -> int | None:
        if self._returned:
            return self._returned[0][0]
        return self.cursor if self.cursor < self.plan.total else None

    def next_is_in_epoch_of_open(self) -> bool:
        """Says whether there is a part to take that may share a step with those that are open."""
        start, samples = self.next_start(), self.plan.samples
        return start is not None and all(other // samples == start // samples for other, _ in self.open)

    def add_owned(self, owner: str, digest: str, size: int) -> None:
        part = self.cursor, self.cursor + size
        self.plan = dataclasses.replace(self.plan, samples=part[1], owned=[*self.plan.owned, [owner, digest, *part]])
        self.cursor = part[1]
        if size:
            bisect.insort(self._returned, part)

    def left_in(self, within: Part, *, with_open: bool) -> int:
        """Counts the positions of an owner's part that are still to hand out, or to apply."""
        parts = [*self._returned, *(self.open if with_open else ())]
        return sum(stop - start for start, stop in parts if within[0] <= start < within[1])

    def take(self, size: int | None = None, first: int = 0) -> Part:
        """Hands out the next part. Where there are owners, `first` is the start of one's that has some left."""
        size = size or self.plan.lease_samples
        if self._returned:
            start, end = self._returned.pop(bisect.bisect_left(self._returned, (first, 0)))
            # A resumed job may have a smaller batch than the one that left this part.
            stop = min(end, start + size)
            if stop < end:
                bisect.insort(self._returned, (stop, end))
        else:
            start = self.cursor
            end_of_epoch = (start // self.plan.samples + 1) * self.plan.samples
            stop = self.cursor = min(end_of_epoch, start + size)
        self.open.add((start, stop))
        return start, stop

    def cut(self) -> None:
        """Ends a plan of one epoch with what has been handed out."""
        if self.plan.owners:
            self._returned.clear()
        self.plan = dataclasses.replace(self.plan, samples=self.cursor, is_cut=True)

    def give_back(self, part: Part) -> None:
        self.open.remove(part)
        bisect.insort(self._returned, part)

    def split(self, part: Part, at: int) -> None:
        self.open.remove(part)
        self.open |= {(part[0], at), (at, part[1])}

    def commit(self, part: Part) -> None:
        self.open.remove(part)
        self.applied += part[1] - part[0]

    def unapplied(self) -> list[Part]:
        """Lists the parts below the cursor that a restored ledger must hand out again."""
        return sorted([*self.open, *self._returned])
