"""Rounds that end with each epoch of a script's call. A batch is one position of a lease."""

import secrets
from collections.abc import Iterator
from typing import Protocol

import idl
from psserver.client.fits import ScriptWorker
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.rounds import Batch, RoundDriver
from psserver.client.squares import SharedSquares

DIVERGED = b"diverged "  # begins the tally of a stretch whose weights are no longer finite


class Tallying(Protocol):
    """What a framework tells the chief of its steps."""

    def begin_stretch(self) -> None: ...

    def take_tally(self) -> tuple[int, bytes]:
        """Gives the samples since the last tally, and a record of all steps of the stretch."""


class EpochDriver(RoundDriver):
    def __init__(self, worker: ScriptWorker, replica: Replica, tallying: Tallying) -> None:
        super().__init__(worker.session, replica, 1, None, sender=worker.sender)
        self._worker, self._tallying = worker, tallying
        self._epoch, self._stretch = 0, ""
        self._squares = SharedSquares(worker.session, replica)
        self.own: idl.OwnData | None = None
        self.steering: bytes | None = None  # the chief sets it, and the others read it

    def of_epoch(self, number: int) -> Iterator[Batch]:
        self.state, self._epoch, self.steering = idl.JobState.TRAINING, number, None
        self._carried.forget_rules()
        for batch in self.batches():
            if not self._worker.is_chief and self._plan.steering is not None:
                self.steering, self._plan.steering = bytes(self._plan.steering), None
            if self.own is not None:  # the copies keep level, so this one's share of its data is the job's
                start = batch.start - self._plan.own_start
                batch = Batch(start, start + 1, start * self.epoch_batches // self.own.batches, batch.workers)
            yield batch

    @property
    def epoch_batches(self) -> int:
        """The batches of all copies, where each has its own."""
        return self._plan.epoch_batches or 0

    def upcoming(self) -> Iterator[int]:
        return (start - self._plan.own_start for start in super().upcoming())

    def _before_claim(self, pace: idl.Pace) -> None:
        steering = self.steering if self._worker.is_chief else None
        pace.epoch = idl.Epoch(call=self._worker.call.index, number=self._epoch, steering=steering, own=self.own)

    def _after_load(self) -> None:
        self._stretch = secrets.token_hex(6)
        self._tallying.begin_stretch()

    def _before_send(self, outgoing: Outgoing) -> Outgoing:
        """Adds the tally. A loss that is not finite is only news for the callbacks, while the weights are."""
        if self.own is not None and self._plan.workers > 1:
            self._squares.after_round(outgoing.steps, self._plan.owner, self._plan.workers)
        samples, record = self._tallying.take_tally()
        return outgoing._replace(tally=idl.Tally(samples=samples, stretch=self._stretch, record=record))

    def _diverged(self, outgoing: Outgoing, cause: str) -> None:
        """Ends the epoch with an empty delta. As under `model.fit`, the callbacks decide what comes of it."""
        assert outgoing.tally is not None
        outgoing.tally.record = DIVERGED + outgoing.tally.record
        self._worker.cut(self._epoch)
        self._session.upload(outgoing._replace(arrays={}, carried=None))
