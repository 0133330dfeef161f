"""The driver's preset for a job in rounds. The ps leases out the data, and plans each round's length and codec."""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import idl
from psserver.client.carried import CarriedTensors
from psserver.client.driver import Driver, Merged
from psserver.client.holdings import Holdings
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.client.slots import SlotKeeper, SlotSender
from psserver.client.snapshot import Snapshot
from psserver.tensors import buffers
from psserver.tensors.layout import Array, Version


class Batch(NamedTuple):
    start: int
    stop: int
    progress: int  # the position that the learning rate follows
    workers: int  # that train, and so share the momentum with the merge


class RoundDriver(Driver):
    """The caller trains on each of its `batches`. A subclass adapts it through the hooks at the end."""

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
        super().__init__(session, replica)
        self.holdings = Holdings()
        self._batch_size, self._step_seconds = batch_size, step_seconds
        self._codec, self._overlap, self._clock = codec, overlap, clock
        self.slots = SlotKeeper(
            session, replica, sum(self._layout[p].nbytes for p in self._layout.trainable), clock, sender
        )
        self._plan: idl.RoundPlan
        self._ends_at = self._sent_at = self._pause_seconds = 0.0
        self.is_new = True  # it has yet to find out whether the job has trained without it
        self.is_timed = True  # the caller clears it for a step that says nothing of its speed

    def batches(self) -> Iterator[Batch]:
        """Gives the batches to train on, until the job is over."""
        while self._start():
            goes_on = True
            while goes_on:
                (start, stop), began = self.holdings.take(self._batch_size), self._clock()
                # Data that comes back from a lost worker must not bring an early learning rate with it.
                yield Batch(start, stop, max(start, self._plan.samples_applied), workers := self._plan.workers)
                seconds, self.is_timed = self._clock() - began if self.is_timed else None, True
                goes_on = self.after_step(seconds, workers)

    def upcoming(self) -> Iterator[int]:
        """Gives the start of each batch that the worker holds."""
        return self.holdings.upcoming(self._batch_size)

    def next_batch(self) -> tuple[int, int] | None:
        """Gives the start and the stop of the first of them."""
        return self.holdings.peek(self._batch_size)

    def merged_weights(self, *, exactly: bool = True) -> list[Array]:
        """Downloads them. Under a lossy codec, all workers follow one view of them, which costs far less to get."""
        if exactly:
            buffers.drop_unused()  # it will train no more
        return list((self._session.download_exactly() if exactly else self._session.download()).values())

    def _edited(self, merged: list[Array]) -> list[int]:
        return [position for position, array in enumerate(merged) if not self._replica.holds(position, array)]

    def _publish(self, positions: Iterable[int], base: Version | None = None) -> bool:
        """Makes these tensors of the replica the ps's own, unless it has moved on from `base`."""
        outgoing = Outgoing(
            {position: self._replica.view(position) for position in positions}, idl.Kind.PARAMETERS, base
        )
        return not outgoing.arrays or self._session.upload(outgoing).outcome == idl.Outcome.APPLIED

    def let_go(self) -> None:
        """Frees its copy of the ps's weights. If it trains again, it begins with a whole download."""
        self._session.latest, self._in_flight = None, None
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

    def _planned(self, grant: idl.Grant, at: float) -> idl.Grant:
        """Takes the plan of a grant that came at this time, and passes the grant on."""
        assert grant.plan is not None
        self._plan, self._ends_at = grant.plan, at + grant.plan.seconds
        self._session.use_codec(self._codec or grant.plan.codec)
        return grant

    def _claim_when_idle(self, pace: idl.Pace) -> idl.Grant:
        """Claims leases, and does what else the ps asks for."""
        grant = self._planned(self._claim(pace), self._clock())
        if self._plan.slots_wanted:
            self.slots.send(waits=True)
        if self._plan.finish:
            self.load(merged := self.merged_weights())
            self._finish(merged)
        return grant

    def _start(self) -> bool:
        """Begins from the ps's weights, with nothing unsent. Returns False once the job is over."""
        session, pace = self._session, idl.Pace(batch_size=self._batch_size, step_seconds=self._step_seconds)
        self.holdings.clear()
        if self.holdings.state == idl.JobState.TRAINING and (session.latest is None or self.is_new):
            is_training = self.holdings.accept(self._planned(self._claim(pace, wanted=False), self._clock()))
            session.download()  # before it holds any data, which would wait for this
            if self.is_new and self._plan.has_trained and is_training:
                self.slots.catch_up()
            self.is_new = False
        if not self.holdings.await_lease(lambda: self._claim_when_idle(pace)):
            return False
        self._before_load()
        with session.stopwatch.waiting():
            snapshot = session.latest
            if snapshot is None or snapshot.version != Version.of(self._plan.version):
                snapshot = session.download()
            self.begin(snapshot)
            self._after_load()
        buffers.drop_unused()  # a whole download's is as large as the model, and is not needed again
        return True

    # Exchanges

    def _round_is_over(self) -> bool:
        next_step_ends = self._clock() + self._since.mean_seconds
        return not self.holdings or self._since.count >= self._plan.steps or next_step_ends > self._ends_at

    def _must_wait(self) -> bool:
        # Steps made during the exchange do not know of the merge, so they may fill only half of a round.
        return not (self.holdings and self._overlap) or 2 * self._since.count >= self._plan.steps

    def _take_steps(self, *, is_last: bool) -> Outgoing:
        self._sent_at, self._step_seconds = self._clock(), self._since.mean_seconds or self._step_seconds
        outgoing = super()._take_steps(is_last=is_last or not self.holdings)
        self._pause_seconds += self._clock() - self._sent_at
        return outgoing

    def _send(self, outgoing: Outgoing) -> None:
        super()._send(outgoing)
        if self._plan.slots_wanted or (self._plan.keeps_slots and self.slots.is_due()):
            self.slots.send()

    def _with_work(self, outgoing: Outgoing) -> Outgoing:
        return outgoing._replace(base=self._base.version, round=self.holdings.cut())

    def _exchange(self, outgoing: Outgoing) -> Merged | None:
        session, cpu = self._session, time.thread_time()
        is_usual = session.latest is not None
        merged = super()._exchange(outgoing)
        if merged is None or merged.snapshot.version.generation != self._base.version.generation:
            return None
        pace = idl.Pace(
            batch_size=self._batch_size,
            step_seconds=self._step_seconds,
            exchange_seconds=self._clock() - self._sent_at if is_usual else None,
            codec=session.codec,
            cpu_seconds=time.thread_time() - cpu,
            pause_seconds=self._pause_seconds,
        )
        return merged._replace(grant=self._claim(pace), granted_at=self._clock())

    def _adopt(self, merged: Merged) -> bool:
        assert merged.grant is not None
        counts = self.holdings.accept(self._planned(merged.grant, merged.granted_at))
        if not counts and self._since.count:
            return False
        began = self._clock()
        super()._adopt(merged)
        self._pause_seconds = self._clock() - began
        return counts and bool(self.holdings or self._since.count)

    # Hooks

    def _before_claim(self, pace: idl.Pace) -> None:
        """Adds to a claim, perhaps on the thread of the exchange."""
        pace.must_finish = self._replica.must_finish

    def _before_load(self) -> None:
        """Hears that the worker holds data again, and has yet to take the weights."""

    def _after_load(self) -> None:
        """Hears that the replica starts anew, and that its earlier steps are either merged or void."""

    def _finish(self, merged: list[Array]) -> None:
        """Turns the merged weights, which the replica holds, into the job's result."""
        self._replica.finish()
        self._publish(self._edited(merged))
        self._replica.must_finish = False
