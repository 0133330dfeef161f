"""The one driver of local training: steps on a replica become a delta, and a merge comes back while they go on.

It knows no framework, and a preset says where the work comes from and when a round is over.

Invariant: the replica holds the last merge that it received, plus all of its own training that is not yet sent.
"""

import abc
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import idl
from psserver.client.carried import CarriedTensors
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.client.snapshot import Snapshot
from psserver.errors import Diverged, InputError
from psserver.tensors import buffers
from psserver.tensors.heap import HeapTrimmer
from psserver.tensors.layout import Array, Version, check_values

_WORTH_A_DIGEST = 1024  # bytes


@dataclass
class _Steps:
    """The steps since the last delta."""

    count: int = 0
    shared: int = 0  # made beside other workers
    timed: int = 0
    mean_seconds: float = 0.0
    base: Version | None = None  # of the merge that the first one knew

    def add(self, count: int, seconds: float | None, workers: int) -> None:
        self.count, self.shared = self.count + count, self.shared + count * (workers > 1)
        if seconds is not None:
            self.timed += 1
            self.mean_seconds += (seconds - self.mean_seconds) / self.timed


class Merged(NamedTuple):
    snapshot: Snapshot
    changes: dict[int, Array]  # to add to the replica
    grant: idl.Grant | None
    granted_at: float = 0.0


def _lasting(view: Array) -> Array:
    """Copies a tensor that a step could change. TensorFlow and JAX write to new memory while a view is held."""
    return view.copy() if view.flags.writeable and not view.flags.owndata else view


class Driver(abc.ABC):
    """Its caller calls `begin`, then `after_step` after each step, and `finish` if it ends in mid-round."""

    def __init__(self, session: Session, replica: Replica) -> None:
        self._session, self._replica, self._layout = session, replica, session.layout
        self._carried, self._heap = CarriedTensors(self._layout, replica), HeapTrimmer()
        frozen = (p for p, t in enumerate(self._layout) if t.role == idl.Role.FROZEN and t.nbytes >= _WORTH_A_DIGEST)
        session.known = {position: _lasting(replica.view(position)) for position in frozen}
        session.overwrites = True
        self._base: Snapshot
        self._since = _Steps()
        self._in_flight: Future[Merged | None] | None = None

    def begin(self, snapshot: Snapshot) -> None:
        """Starts from these weights, with nothing unsent."""
        self._base, self._since, self._in_flight = snapshot, _Steps(), None
        self.load(list(snapshot.values()))
        self._replica.take_loss()

    def load(self, weights: list[Array]) -> None:
        self._replica.write({position: weights[position] for position in self._layout.trainable})
        self._carried.load(weights)

    def after_step(self, seconds: float | None = None, workers: int = 1, count: int = 1) -> bool:
        """Adopts a merge that has come, and sends a delta that is due. Returns False if it must `begin` anew."""
        self._since.add(count, seconds, workers)
        self._since.base = self._since.base or self._base.version
        return self._settle(is_ending=False)

    def finish(self) -> None:
        """Sends the steps that are left, and waits for their merge."""
        self._settle(is_ending=True)

    def _settle(self, *, is_ending: bool) -> bool:
        while True:
            if self._in_flight and (is_ending or self._in_flight.done() or self._must_wait()):
                in_flight, self._in_flight = self._in_flight, None
                with self._session.stopwatch.waiting():
                    if (merged := in_flight.result()) is None:
                        return False
                    goes_on = self._adopt(merged)
                merged.changes.clear()  # their memory is for the next delta
                if not goes_on:
                    return False
            if self._in_flight or not (self._since.count and (is_ending or self._round_is_over())):
                return True
            with self._session.stopwatch.waiting():
                self._send(self._take_steps(is_last=is_ending))

    def _take_steps(self, *, is_last: bool) -> Outgoing:
        """Copies the weights, which is all that the step waits for."""
        steps, trainable = self._since, self._layout.trainable
        arrays = dict(zip(trainable, buffers.allocate_tensors([self._layout[p] for p in trainable]), strict=True))
        for position, array in arrays.items():
            array[...] = self._replica.view(position)
        loss = self._replica.take_loss()
        carried, rules = self._carried.take(steps.count, steps.shared, is_last=is_last)
        outgoing = Outgoing(arrays | carried, idl.Kind.DELTA, steps.base, steps=steps.count, loss=loss, carried=rules)
        outgoing, self._since = self._before_send(self._with_work(outgoing)), _Steps()
        return outgoing

    def _send(self, outgoing: Outgoing) -> None:
        self._in_flight = self._session.in_background(lambda: self._exchange(outgoing))

    @np.errstate(all="ignore")
    def _exchange(self, outgoing: Outgoing) -> Merged | None:
        """Runs beside the step. It turns the weights in `outgoing` into the delta, and then into the changes."""
        old = list(self._base.values())
        deltas = {position: outgoing.arrays[position] for position in self._layout.trainable}
        self._heap.trim_if_grown()
        for position, values in deltas.items():
            values -= old[position]
        try:
            for position, values in outgoing.arrays.items():
                check_values(
                    self._layout[position], values, idl.Kind.DELTA if position in deltas else idl.Kind.PARAMETERS
                )
        except InputError as error:
            self._diverged(outgoing, f"the update of {error}")
            return None

        def add_base() -> None:
            for position, values in deltas.items():
                values += old[position]

        receipt, snapshot = self._transfer(outgoing, add_base)
        if snapshot is None:
            return None
        new = list(snapshot.values())
        for position, values in deltas.items():
            np.subtract(new[position], values, out=values)
        return Merged(snapshot, deltas, receipt.grant)

    def _adopt(self, merged: Merged) -> bool:
        """Adds a merge to the replica. Returns whether it goes on from there."""
        self._replica.add(merged.changes)
        self._carried.adopt(list(merged.snapshot.values()), self._since.count, self._since.shared)
        self._base = merged.snapshot
        return True

    # What a preset decides

    @abc.abstractmethod
    def _round_is_over(self) -> bool: ...

    @abc.abstractmethod
    def _must_wait(self) -> bool:
        """Says whether the next step needs the merge that is on its way."""

    @abc.abstractmethod
    def _with_work(self, outgoing: Outgoing) -> Outgoing:
        """Names the data behind a delta."""

    def _transfer(self, outgoing: Outgoing, on_sent: Callable[[], None]) -> tuple[idl.Receipt, Snapshot | None]:
        """Uploads a delta and downloads the merge, if it is to go on. A download overwrites what `on_sent` reads."""
        return self._session.exchange(outgoing, on_applied=on_sent)

    def _before_send(self, outgoing: Outgoing) -> Outgoing:
        if outgoing.loss is not None and not math.isfinite(outgoing.loss):
            self._diverged(outgoing, f"the loss is {outgoing.loss} after round {self._base.version.step}")
        return outgoing

    def _diverged(self, outgoing: Outgoing, cause: str) -> None:
        raise Diverged(f"training diverged: {cause}; lower the learning rate")
