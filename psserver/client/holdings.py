"""The leases that a worker holds, and how far it has trained on each."""

import copy
from collections import deque
from collections.abc import Callable, Iterator

import idl


class Holdings:
    def __init__(self) -> None:
        self.state = idl.JobState.TRAINING  # the job's, by the last grant
        self._untrained: deque[idl.Lease] = deque()
        self._unsent: dict[tuple[int, int], idl.Lease] = {}  # the trained front of each, by generation and id

    def __bool__(self) -> bool:
        """Whether there is a batch to take."""
        return bool(self._untrained)

    @property
    def first(self) -> idl.Lease:
        """The lease that the next batch is of."""
        return self._untrained[0]

    def clear(self) -> None:
        self._untrained, self._unsent = deque(), {}

    def accept(self, grant: idl.Grant) -> bool:
        """Takes a grant, which lists all that the worker holds. Returns whether the steps not yet sent still count."""
        self.state, self._untrained, kept = grant.state, deque(), 0
        if self.state != idl.JobState.TRAINING:
            return False
        for lease in map(copy.copy, grant.leases):
            if (front := self._unsent.get((lease.generation, lease.id))) is not None:
                lease.start, kept = front.stop, kept + 1
            if lease.start < lease.stop:
                self._untrained.append(lease)
        return kept == len(self._unsent)

    def await_lease(self, claim: Callable[[], idl.Grant]) -> bool:
        """Claims until it holds a lease. Returns False once the job is over."""
        while self.state == idl.JobState.TRAINING and not self:
            self.accept(claim())
        return self.state == idl.JobState.TRAINING

    def take(self, size: int) -> tuple[int, int]:
        """Gives the start and the stop of the next batch, and counts it as trained."""
        lease = self._untrained[0]
        if (key := (lease.generation, lease.id)) not in self._unsent:
            self._unsent[key] = copy.copy(lease)
        start = lease.start
        lease.start = self._unsent[key].stop = min(start + size, lease.stop)
        if lease.start == lease.stop:
            self._untrained.popleft()
        return start, lease.start

    def upcoming(self, size: int) -> Iterator[int]:
        """Gives the start of each batch that `take` will give."""
        return (start for lease in self._untrained for start in range(lease.start, lease.stop, size))

    def peek(self, size: int) -> tuple[int, int] | None:
        """Gives what `take` would, and leaves it."""
        return next(((lease.start, min(lease.start + size, lease.stop)) for lease in self._untrained), None)

    def cut(self) -> list[idl.Lease]:
        """Hands over what has been taken since the last cut, for a delta to commit."""
        fronts, self._unsent = list(self._unsent.values()), {}
        return fronts
