"""The one driver of training in rounds. It knows no framework: the caller trains on each batch that it is given.

Invariant: the replica holds the last merge that it received, plus all of its own training that is not yet sent.
That includes what a codec left out, so error feedback needs no array of its own.
"""

import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import idl
from psserver.client.carried import CarriedTensors
from psserver.client.holdings import Holdings
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.client.slots import SlotKeeper, SlotSender
from psserver.client.snapshot import Snapshot
from psserver.errors import Diverged, InputError
from psserver.tensors import buffers
from psserver.tensors.heap import HeapTrimmer
from psserver.tensors.layout import Array, Version, check_values
from psserver.wire.codecs import LOSSY, LOW_BIT
from psserver.wire.codecs.pruning import is_pruned

_WORTH_A_DIGEST = 1024  # bytes


class Batch(NamedTuple):
    start: int
    stop: int
    progress: int  # the position that the learning rate follows
    workers: int  # that train, and so share the momentum with the merge


@dataclass
class _Steps:
    """The steps since the last delta."""

    count: int = 0
    shared: int = 0  # made beside other workers
    timed: int = 0
    mean_seconds: float = 0.0

    def add(self, seconds: float | None, workers: int) -> None:
        self.count, self.shared = self.count + 1, self.shared + (workers > 1)
        if seconds is not None:
            self.timed += 1
            self.mean_seconds += (seconds - self.mean_seconds) / self.timed


class _Merged(NamedTuple):
    snapshot: Snapshot
    changes: dict[int, Array]  # to add to the replica
    grant: idl.Grant
    granted_at: float


def _lasting(view: Array) -> Array:
    """Copies a tensor that a step could change. TensorFlow and JAX write to new memory while a view is held."""
    return view.copy() if view.flags.writeable and not view.flags.owndata else view


class RoundDriver:
    """A subclass adapts it through the hooks at the end."""

    def __init__(
        self,
        session: Session,
        replica: Replica,
        batch_size: int,
        step_seconds: float | None,
        *,
        codec: int | None = None,
        overlap: bool = True,
        sender: SlotSender | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`step_seconds` is a first guess. Without a `codec`, the ps's choice applies."""
        self.state = idl.JobState.TRAINING
        self._session, self._replica, self._layout = session, replica, session.layout
        self._batch_size, self._step_seconds = batch_size, step_seconds
        self._codec, self._overlap, self._clock = codec, overlap, clock
        self._holdings, self._carried = Holdings(), CarriedTensors(self._layout, replica)
        frozen = (p for p, t in enumerate(self._layout) if t.role == idl.Role.FROZEN and t.nbytes >= _WORTH_A_DIGEST)
        session.known = {position: _lasting(replica.view(position)) for position in frozen}
        session.overwrites = True
        self.slots = SlotKeeper(
            session, replica, sum(self._layout[p].nbytes for p in self._layout.trainable), clock, sender
        )
        self._heap = HeapTrimmer()
        self._plan: idl.RoundPlan
        self._ends_at = 0.0
        self._base: Snapshot
        self._since, self._pause_seconds = _Steps(), 0.0
        self._residuals: dict[int, Array] = {}  # what a codec has left out, while the worker has no data
        self.is_new = True  # it has yet to find out whether the job has trained without it
        self.is_timed = True  # the caller clears it for a step that says nothing of its speed

    def batches(self) -> Iterator[Batch]:
        """Gives the batches to train on, until the job is over."""
        while self._start():
            yield from self._train()

    def upcoming(self) -> Iterator[int]:
        """Gives the start of each batch that the worker holds."""
        return self._holdings.upcoming(self._batch_size)

    def next_batch(self) -> tuple[int, int] | None:
        """Gives the start and the stop of the first of them."""
        return self._holdings.peek(self._batch_size)

    def merged_weights(self, *, exactly: bool = True) -> list[Array]:
        """Downloads them. Under a lossy codec, all workers follow one view of them, which costs far less to get."""
        if exactly:
            self._residuals = {}  # it will train no more
            buffers.drop_unused()
        return list((self._session.download_exactly() if exactly else self._session.download()).values())

    def _lossy(self) -> list[int]:
        return [p for p, tensor in enumerate(self._layout) if tensor.tolerates_loss and self._session.codec in LOSSY]

    def load(self, weights: list[Array]) -> None:
        self._replica.write({position: weights[position] for position in self._layout.trainable})
        self._carried.load(weights)

    def publish(self, merged: list[Array], *, with_view: bool = False) -> None:
        """Makes whatever the replica now has in place of these weights the ps's own, and perhaps the view too."""
        replica, viewed = self._replica, set(self._lossy() if with_view else ())
        if changed := [p for p, array in enumerate(merged) if p in viewed or not replica.holds(p, array)]:
            self._session.upload(Outgoing({p: replica.view(p) for p in changed}, idl.Kind.PARAMETERS))

    def let_go(self) -> None:
        """Frees its copy of the ps's weights. If it trains again, it begins with a whole download."""
        self._session.latest, self._residuals = None, {}
        self._base, self._carried = (
            Snapshot(Version(0, 0), self._layout, {}),
            CarriedTensors(self._layout, self._replica),
        )
        buffers.drop_unused()

    # Leases

    def _claim(self, pace: idl.Pace, *, wanted: bool = True) -> idl.Grant:
        pace.most_momentum = self._replica.most_momentum
        self._before_claim(pace)
        grant: idl.Grant = self._session.main.call(
            "claim_round", session=self._session.id, pace=pace, want_leases=wanted
        )
        return grant

    def _accept(self, grant: idl.Grant, at: float) -> bool:
        """Takes a grant's plan and leases. Returns whether the steps that are not yet sent still count."""
        assert grant.plan is not None
        self.state, self._plan, self._ends_at = grant.state, grant.plan, at + grant.plan.seconds
        self._session.use_codec(self._codec or grant.plan.codec)
        return self._holdings.update(grant.leases) and self.state == idl.JobState.TRAINING

    def _start(self) -> bool:
        """Begins from the ps's weights, with nothing unsent. Returns False once the job is over."""
        session, self._holdings, self._since = self._session, Holdings(), _Steps()
        pace = idl.Pace(batch_size=self._batch_size, step_seconds=self._step_seconds)
        if self.state == idl.JobState.TRAINING and (session.latest is None or self.is_new):
            self._accept(self._claim(pace, wanted=False), self._clock())
            session.download()  # before it holds any data, which would wait for this
            if self.is_new and self._plan.has_trained and self.state == idl.JobState.TRAINING:
                self.slots.catch_up()
            self.is_new = False
        while self.state == idl.JobState.TRAINING and not self._holdings:
            self._accept(self._claim(pace), self._clock())
            if self._plan.slots_wanted:
                self.slots.send(waits=True)
            if self._plan.finish:
                self.load(merged := self.merged_weights())
                self._finish(merged)
        if self.state != idl.JobState.TRAINING:
            return False
        self._before_load()
        with session.stopwatch.waiting():
            snapshot = session.latest
            if snapshot is None or snapshot.version != Version.of(self._plan.version):
                snapshot = session.download()
            self._base = snapshot
            self.load(weights := list(snapshot.values()))
            for position, residual in self._residuals.items():
                if not weights[position].all():  # they were pruned meanwhile
                    residual *= weights[position] != 0
            self._replica.add(self._residuals)
            self._residuals = {}
            self._replica.take_loss()
            self._after_load()
        buffers.drop_unused()  # a whole download's is as large as the model, and is not needed again
        return True

    def _train(self) -> Iterator[Batch]:
        """Gives batches until it has none left, or until what it has trained cannot count."""
        stopwatch, holdings = self._session.stopwatch, self._holdings
        exchange: Future[_Merged | None] | None = None
        while True:
            # Steps made during the exchange do not know of the merge, so they may fill only half of a round.
            if exchange and (
                exchange.done() or not (holdings and self._overlap) or 2 * self._since.count >= self._plan.steps
            ):
                with stopwatch.waiting():
                    if not self._adopt(exchange.result()):
                        return
                exchange = None
            if exchange is None and self._since.count and self._round_is_over():
                with stopwatch.waiting():
                    exchange = self._send()
            else:
                (start, stop), began, workers = holdings.take(self._batch_size), self._clock(), self._plan.workers
                # Data that comes back from a lost worker must not bring an early learning rate with it.
                yield Batch(start, stop, max(start, self._plan.samples_applied), workers)
                self._since.add(self._clock() - began if self.is_timed else None, workers)
                self.is_timed = True

    def _round_is_over(self) -> bool:
        next_step_ends = self._clock() + self._since.mean_seconds
        return not self._holdings or self._since.count >= self._plan.steps or next_step_ends > self._ends_at

    # Exchanges

    def _send(self) -> "Future[_Merged | None]":
        began, steps, plan, trainable = self._clock(), self._since, self._plan, self._layout.trainable
        arrays = dict(zip(trainable, buffers.allocate_tensors([self._layout[p] for p in trainable]), strict=True))
        for position, array in arrays.items():
            array[...] = self._replica.view(position)
        loss, is_last = self._replica.take_loss(), not self._holdings
        carried, rules = self._carried.take(steps.count, steps.shared, is_last=is_last)
        outgoing = Outgoing(arrays | carried, idl.Kind.DELTA, self._base.version, steps=steps.count, loss=loss)
        outgoing = outgoing._replace(round=self._holdings.cut(), carried=rules, is_last=is_last and plan.is_closing)
        outgoing = self._before_send(outgoing)
        self._step_seconds, self._since = steps.mean_seconds or self._step_seconds, _Steps()
        self._pause_seconds += self._clock() - began
        exchange = self._session.in_background(lambda: self._exchange(outgoing, began))
        if plan.slots_wanted or (plan.keeps_slots and self.slots.is_due()):
            self.slots.send()
        return exchange

    @np.errstate(all="ignore")
    def _exchange(self, outgoing: Outgoing, began: float) -> _Merged | None:
        """Runs beside the step. It turns the weights in `outgoing` into the delta, and then into the changes."""
        session, cpu, old = self._session, time.thread_time(), list(self._base.values())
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
        if session.codec in LOW_BIT:
            outgoing = outgoing._replace(pruned={p for p, values in deltas.items() if is_pruned(old[p], values)})
        is_usual = session.latest is not None and not (outgoing.is_last and session.codec in LOSSY)

        def add_base() -> None:
            for position, values in deltas.items():
                values += old[position]

        _, snapshot = session.exchange(outgoing, on_applied=add_base)
        if snapshot is None or snapshot.version.generation != self._base.version.generation:
            return None
        new = list(snapshot.values())
        for position, values in deltas.items():
            np.subtract(new[position], values, out=values)
        pace = idl.Pace(
            batch_size=self._batch_size,
            step_seconds=self._step_seconds,
            exchange_seconds=self._clock() - began if is_usual else None,
            codec=session.codec,
            cpu_seconds=time.thread_time() - cpu,
            pause_seconds=self._pause_seconds,
        )
        return _Merged(snapshot, deltas, self._claim(pace), self._clock())

    def _adopt(self, merged: _Merged | None) -> bool:
        """Adds a merge to the replica. Returns whether it goes on from there, and need not start anew."""
        was_lossy = self._session.codec in LOSSY
        if merged is None or not ((counts := self._accept(merged.grant, merged.granted_at)) or not self._since.count):
            return False
        began, new = self._clock(), list(merged.snapshot.values())
        self._replica.add(merged.changes)
        self._carried.adopt(new, self._since.count, self._since.shared)
        if not (goes_on := counts and bool(self._holdings or self._since.count)) and was_lossy:
            self._residuals = {p: np.subtract(self._replica.view(p), new[p], out=a) for p, a in merged.changes.items()}
        merged.changes.clear()
        self._base, self._pause_seconds = merged.snapshot, self._clock() - began
        return goes_on

    # Hooks

    def _before_claim(self, pace: idl.Pace) -> None:
        """Adds to a claim, perhaps on the thread of the exchange."""
        pace.must_finish = self._replica.must_finish

    def _before_load(self) -> None:
        """Hears that the worker holds data again, and has yet to take the weights."""

    def _after_load(self) -> None:
        """Hears that the replica starts anew, and that its earlier steps are either merged or void."""

    def _before_send(self, outgoing: Outgoing) -> Outgoing:
        if outgoing.loss is not None and not math.isfinite(outgoing.loss):
            self._diverged(outgoing, f"the loss is {outgoing.loss} after round {self._base.version.step}")
        return outgoing

    def _diverged(self, outgoing: Outgoing, cause: str) -> None:
        raise Diverged(f"training diverged: {cause}; lower the learning rate")

    def _finish(self, merged: list[Array]) -> None:
        """Turns the merged weights, which the replica holds, into the job's result."""
        self._replica.finish()
        self.publish(merged)
        self._replica.must_finish = False
