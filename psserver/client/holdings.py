"""The leases that a worker holds, and how far it has trained on each."""

import copy
from collections import deque
from collections.abc import Iterator, Sequence

import idl


class Holdings:
    def __init__(self) -> None:
        self._untrained: deque[idl.Lease] = deque()
        self._unsent: dict[tuple[int, int], idl.Lease] = {}  # the trained front of each, by generation and id

    def __bool__(self) -> bool:
        """Whether there is a batch to take."""
        return bool(self._untrained)

    @property
    def first(self) -> idl.Lease:
        """The lease that the next batch is of."""
        return self._untrained[0]

    def update(self, leases: Sequence[idl.Lease]) -> bool:
        """Takes all that the ps says the worker holds. False if data that is trained but not sent is missing."""
        self._untrained, kept = deque(), 0
        for lease in map(copy.copy, leases):
            if (front := self._unsent.get((lease.generation, lease.id))) is not None:
                lease.start, kept = front.stop, kept + 1
            if lease.start < lease.stop:
                self._untrained.append(lease)
        return kept == len(self._unsent)

    def take(self, size: int) -> tuple[int, int]:
        """The start and stop of the next batch."""
        lease = self._untrained[0]
        if (key := (lease.generation, lease.id)) not in self._unsent:
            self._unsent[key] = copy.copy(lease)
        start = lease.start
        lease.start = self._unsent[key].stop = min(start + size, lease.stop)
        if lease.start == lease.stop:
            self._untrained.popleft()
        return start, lease.start

    def upcoming(self, size: int) -> Iterator[int]:
        """The start of each batch that `take` will give."""
        return (start for lease in self._untrained for start in range(lease.start, lease.stop, size))

    def peek(self, size: int) -> tuple[int, int] | None:
        """Gives what `take` would, and leaves it."""
        return next(((lease.start, min(lease.start + size, lease.stop)) for lease in self._untrained), None)

    def cut(self) -> list[idl.Lease]:
        """What has been taken since the last cut, for a delta to commit."""
        fronts, self._unsent = list(self._unsent.values()), {}
        return fronts
