"""Rounds that end with each epoch of a script's call. A batch is one position of a lease."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import idl
from psserver.client.fits import ScriptWorker
from psserver.client.holdings import Holdings
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.rounds import Batch, RoundDriver
from psserver.client.squares import SharedSquares
from psserver.tensors.layout import Array
from psserver.wire.codecs import LOSSY

DIVERGED = b"diverged "  # begins the tally of a stretch whose weights are no longer finite

Prefetch = Callable[[Iterator[int]], None]


class Counted(NamedTuple):
    samples: int  # since the last tally
    record: bytes  # of all steps of the stretch
    shared: bytes | None = None  # what the other copies are to hear of them before the epoch ends


class Tallying(Protocol):
    """What a framework tells the chief of its steps."""

    def begin_stretch(self) -> None: ...

    def take_tally(self) -> Counted: ...


def interleaved(batch: int, owner: int, sizes: Sequence[int]) -> int:
    """Gives an owner's batch its place among those of all, in the order of the shares of their data before them."""
    own = sizes[owner]
    return sum(min(size, (batch * size + own - (place >= owner)) // own) for place, size in enumerate(sizes))


class EpochDriver(RoundDriver):
    def __init__(self, worker: ScriptWorker, replica: Replica, tallying: Tallying) -> None:
        super().__init__(worker.session, replica, 1, None, sender=worker.sender)
        self._worker, self._tallying = worker, tallying
        self._epoch, self._stretch = 0, ""
        self._prefetch: Prefetch | None = None
        self._squares = SharedSquares(worker.session, replica)
        self.own: idl.OwnData | None = None
        self.steering: bytes | None = None  # the chief sets it, and the others read it

    def of_epoch(self, number: int, prefetch: Prefetch | None = None) -> Iterator[Batch]:
        """`prefetch` hears of the first batches early, so that they are read while the weights are loaded."""
        self.holdings, self._epoch, self.steering, self._prefetch = Holdings(), number, None, prefetch
        self._carried.forget_rules()
        for batch in self.batches():
            if not self._worker.is_chief and self._plan.steering is not None:
                self.steering, self._plan.steering = bytes(self._plan.steering), None
            if self.own is not None:  # the copies keep level, so their batches take turns
                start = batch.start - self._plan.own_start
                position = interleaved(start, self._plan.owner, self._plan.own_sizes or ())
                batch = Batch(start, start + 1, position, batch.workers)
            yield batch

    def take_shared(self) -> list[bytes] | None:
        """Gives what the epoch's other stretches have shared, if there is news of that."""
        shared, self._plan.shared = self._plan.shared, None
        return None if shared is None else [bytes(each.shared) for each in shared if each.stretch != self._stretch]

    def publish(self, merged: list[Array], decision: idl.Decision, *, with_view: bool) -> None:
        """Gives the ps what the chief has made of these weights, and perhaps the view too, for a decision to follow."""
        edited, is_viewed = self._edited(merged), with_view and self._session.codec in LOSSY
        if positions := {*edited, *(p for p, tensor in enumerate(self._layout) if is_viewed and tensor.tolerates_loss)}:
            while (base := self._worker.begin_edit(decision.epoch, edited)).generation:
                is_overtaken = base.generation == decision.generation  # by a client's upload, on the same ps
                decision.generation = base.generation
                if self._publish(sorted(positions), None if is_overtaken else base):
                    return
            decision.generation = base.generation

    def upcoming(self) -> Iterator[int]:
        return (start - self._plan.own_start for start in super().upcoming())

    def _before_claim(self, pace: idl.Pace) -> None:
        steering = self.steering if self._worker.is_chief else None
        pace.epoch = idl.Epoch(call=self._worker.call.index, number=self._epoch, steering=steering, own=self.own)

    def _before_load(self) -> None:
        if self._prefetch is not None:
            self._prefetch(self.upcoming())

    def _after_load(self) -> None:
        self._stretch = secrets.token_hex(6)
        self._tallying.begin_stretch()

    def _before_send(self, outgoing: Outgoing) -> Outgoing:
        """Adds the tally. A loss that is not finite is only news for the callbacks, while the weights are."""
        if self.own is not None and self._plan.workers > 1:
            self._squares.after_round(outgoing.steps, self._plan.owner, self._plan.workers)
        return outgoing._replace(tally=idl.Tally(stretch=self._stretch, **self._tallying.take_tally()._asdict()))

    def _diverged(self, outgoing: Outgoing, cause: str) -> None:
        """Ends the epoch with an empty delta. As under `model.fit`, the callbacks decide what comes of it."""
        assert outgoing.tally is not None
        outgoing.tally.record = DIVERGED + outgoing.tally.record
        self._worker.cut(self._epoch)
        self._session.upload(outgoing._replace(arrays={}, carried=None))
