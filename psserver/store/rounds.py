"""The step policy of rounds. It decides each worker's data, when the deltas are merged, and what each weighs.

It touches no weights. Like the coordinator, which keeps the books for it, it is a function of its state and the clock.
"""

import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import ClassVar

import idl
from predictor.planner import Length, Pace, Planner
from psserver import limits
from psserver.errors import InputError
from psserver.optim import merge
from psserver.store.coordinator import Admitted, Coordinator
from psserver.store.ledger import Ledger
from psserver.store.sessions import SessionRecord
from psserver.store.update import Update
from psserver.tensors.layout import Version

log = logging.getLogger(__name__)

_ROUNDS_IN_A_JOB, _ROUNDS_ALONE = 40, 10  # at least; block momentum needs that many to catch up
_ROUNDS_LEASED = 2
_SLACK_SECONDS = 0.05
_OVERDUE_SECONDS = 1.0
_MERGES_REMEMBERED = 64
_FIRST_MERGES = 3  # in which a worker may start with new slots


@dataclass(eq=False)
class Worker:
    session: SessionRecord
    pace: Pace = field(default_factory=Pace)
    seen_at: float = 0.0  # of its last claim, or of the merge of its last delta
    arrived_at: float | None = None  # of its delta in the open round
    held_seconds: float = 0.0
    # When it began on the data that is not merged yet: as its last claim shows, and as forecast before that came.
    began_at: float = 0.0
    forecast_began_at: float = 0.0
    topped_up_at: int = -1  # the step
    awaited: bool = False
    must_finish: bool = False
    most_momentum: float = 1.0


@dataclass(frozen=True)
class RoundRules:
    codec: int | None = None  # None follows the links
    every_epoch: bool = False  # each epoch must end in a version of its own, to be evaluated
    first_step: int = 0  # from which the merge's momentum rises
    relieves: bool = True  # a worker that is overdue, before its heartbeat times out

    has_velocity: ClassVar[bool] = True

    def start(self, coordinator: Coordinator, weight_bytes: int) -> "RoundScheduler":
        return RoundScheduler(coordinator, self, weight_bytes)


class RoundScheduler:
    has_deadlines = True

    def __init__(self, coordinator: Coordinator, rules: RoundRules, weight_bytes: int) -> None:
        self._coordinator, self._rules, self._clock = coordinator, rules, coordinator.clock
        self._planner = Planner(rules.codec, weight_bytes, coordinator.rules.start_workers)
        self._workers: dict[str, Worker] = {}
        self._held: list[Admitted] = []
        self._length = Length(0.0, 0.0, "")
        self._ends_at = 0.0  # when workers are to send their deltas
        self._merged_steps: deque[int] = deque(maxlen=_MERGES_REMEMBERED)
        self.slots_wanted = False  # a worker that joins is waiting for them
        self._finisher: Worker | None = None  # the one that was told to finish the weights
        self._logged: tuple[float, int] | None = None

    @property
    def _ledger(self) -> Ledger:
        assert self._coordinator.ledger is not None
        return self._coordinator.ledger

    # Who takes part

    def observe(self, session: SessionRecord, pace: idl.Pace | None) -> None:
        if pace is None:
            raise InputError("this job runs in rounds; call claim_round, or start the ps with --mode async")
        if pace.batch_size < 1:
            raise InputError(f"the batch size is {pace.batch_size}, expected 1 or more")
        worker = self._workers.setdefault(session.id, Worker(session))
        worker.pace.observe(pace, worker.held_seconds)
        if pace.exchange_seconds is not None and 0 <= pace.exchange_seconds < math.inf:
            worker.began_at = self._clock() - pace.exchange_seconds
        worker.must_finish, worker.most_momentum = pace.must_finish, max(0.0, pace.most_momentum)

    def _keeper(self) -> Worker | None:
        """Picks the worker whose optimizer stands for all: the one that has trained the most."""
        trainers = (worker for worker in self._workers.values() if self._coordinator.members.trains(worker.session))
        trained = [worker for worker in trainers if worker.pace.lag.count or worker.session.sequence]
        return max(trained, key=lambda worker: worker.session.status.totals.samples_applied, default=None)

    def can_get_slots(self, asker: SessionRecord) -> bool:
        return (keeper := self._keeper()) is not None and keeper.session is not asker

    def is_complete(self) -> bool:
        """Says whether all data is merged, and no worker is left that has yet to finish the weights."""
        if not self._ledger.finished:
            return False
        if self._finisher is not None and not self._finisher.must_finish:
            return True
        return (keeper := self._keeper()) is None or not keeper.must_finish

    def _is_overdue(self, worker: Worker) -> bool:
        pace = worker.pace
        allowed = _OVERDUE_SECONDS + 2 * self._length.seconds + 3 * (pace.step_seconds + pace.lag.mean)
        return (
            worker.arrived_at is None and self._clock() - worker.seen_at > allowed * 2**worker.session.missed_deadlines
        )

    def _present(self) -> list[Worker]:
        return [
            worker
            for worker in self._workers.values()
            if worker.arrived_at is not None
            or (self._coordinator.members.trains(worker.session) and not self._is_overdue(worker))
        ]

    def _working(self) -> list[Worker]:
        return [worker for worker in self._present() if worker.session.leases or worker.arrived_at is not None]

    # Leases

    def claim(self, session: SessionRecord, *, wanted: int) -> tuple[list[idl.Lease], idl.RoundPlan]:
        """Tops the session up to two rounds of data. The answer is all that it holds."""
        coordinator, steps = self._coordinator, 1
        if wanted > 0 and session.active and (worker := self._workers.get(session.id)) is not None:
            coordinator.members.enlist(session)
            worker.seen_at = self._clock()
            if self._may_start():
                steps = self._top_up(worker)
        keeper, ledger = self._keeper(), self._ledger
        is_keeper = keeper is not None and keeper.session is session
        if finish := is_keeper and ledger.finished and not self.is_complete():
            self._finisher = keeper
        plan = idl.RoundPlan(
            version=coordinator.version.message(),
            seconds=self._ends_at - self._clock(),
            steps=steps,
            codec=self._planner.codec,
            workers=coordinator.trainers,
            samples_applied=ledger.applied,
            keeps_slots=is_keeper,
            slots_wanted=is_keeper and self.slots_wanted,
            has_trained=coordinator.version.step - self._rules.first_step >= _FIRST_MERGES,
            finish=finish,
        )
        return list(session.leases), plan

    def _may_start(self) -> bool:
        return self._coordinator.may_start()

    def _most_samples(self, workers: int) -> float:
        """In one round, of all workers together."""
        most = self._ledger.plan.whole / (_ROUNDS_IN_A_JOB if workers > 1 else _ROUNDS_ALONE)
        return min(most, self._ledger.plan.samples / 2) if self._rules.every_epoch else most

    def _top_up(self, worker: Worker) -> int:
        """Returns the most steps that it may make in a round."""
        session, pace, present = worker.session, worker.pace, self._present()
        if not self._working():
            self._begin_round(present)
        for idle in (each for each in present if not each.session.leases):
            idle.began_at = idle.forecast_began_at = self._clock()
        if not session.leases and self._ledger.next_start() is None and self._rules.relieves:
            self._relieve_overdue()
        share = pace.speed / sum(other.pace.speed for other in present) / pace.batch_size  # batches for each sample
        steps = max(1, min(round(share * self._most_samples(len(present))), 1 << 30))
        batches = max(2, math.ceil(_ROUNDS_LEASED * min(steps, self._length.seconds / pace.step_seconds)))
        batches = min(batches, self._fair_share(worker, present))
        worker.topped_up_at = self._coordinator.version.step
        if not session.leases:
            worker.awaited = self._clock() + pace.step_seconds < self._ends_at or not self._held
        while len(session.leases) < limits.LEASES_IN_ROUNDS and self._ledger.next_start() is not None:
            held = sum(math.ceil((lease.stop - lease.start) / pace.batch_size) for lease in session.leases)
            if held >= batches:
                break
            self._coordinator.lease(session, (batches - held) * pace.batch_size)
            self._coordinator.start_clock()
        return steps

    def _fair_share(self, worker: Worker, present: list[Worker]) -> int:
        """Counts a worker's batches of what is left, so that all run out together.

        One that sent its delta before the others has trained on for longer. The forecasts tell that alike for all.
        """
        pace, ledger, step = worker.pace, self._ledger, self._coordinator.version.step

        def share(samples: int, among: list[Worker]) -> float:
            lead = sum(other.pace.speed * (other.forecast_began_at - worker.forecast_began_at) for other in among)
            return (samples + lead) * pace.speed / sum(other.pace.speed for other in among) / pace.batch_size

        of_all = share(left := ledger.plan.total - ledger.applied, present)
        if 2 * pace.speed <= max(other.pace.speed for other in present):
            return math.floor(of_all)  # no batch that the others would wait for
        # If each rounded up, the last to claim would be short by all of that.
        served = [other for other in present if other.topped_up_at == step and other is not worker]
        left -= sum(lease.stop - lease.start for other in served for lease in other.session.leases)
        of_rest = share(left, [other for other in present if other not in served])
        return max(1, min(round(of_rest), math.ceil(of_all) + 1))

    def _relieve_overdue(self) -> None:
        """The last data of a job must not wait for a frozen worker's heartbeat to time out."""
        for worker in self._workers.values():
            if worker.session.leases and self._is_overdue(worker):
                self._coordinator.members.relieve(
                    worker.session, f"is overdue by {self._clock() - worker.seen_at:.0f} s"
                )

    def _begin_round(self, workers: list[Worker]) -> None:
        length = self._planner.length([worker.pace for worker in workers], self._most_samples(len(workers)))
        self._length = length._replace(seconds=min(length.seconds, self._coordinator.rules.progress_timeout / 4))
        self._ends_at = self._clock() + self._length.seconds - length.lag / 2  # the delta's way up is still to come

    # Deltas

    def refusal(self, update: Update) -> None:
        """Refuses no delta for being late; `admit` gives it less weight."""

    def admit(self, session: SessionRecord, update: Update) -> idl.Entry:
        """Holds a delta that has passed the coordinator's screen for the next merge, and gives it a weight."""
        worker, base = self._workers[session.id], update.base or self._coordinator.version
        staleness = sum(step > base.step for step in self._merged_steps)
        self._held.append(self._coordinator.admit(session, update, staleness))
        worker.arrived_at = self._clock()
        return idl.Entry(action=idl.Action.HOLD, rate=self._weight(worker, staleness))

    def _weight(self, worker: Worker, staleness: int) -> float:
        sharing = self._sharing()
        return merge.shares([each.pace.speed for each in sharing])[sharing.index(worker)] * merge.discount(staleness)

    def _most_momentum(self) -> float:
        return merge.momentum([worker.pace.speed for worker in self._sharing()])

    def _sharing(self) -> list[Worker]:
        """Lists those that a merge is weighed among.

        One that is idle at the edge of a script's epoch counts, or a lone delta there would wipe out the velocity.
        """
        is_last = not self._ledger.plan.after and self._ledger.next_start() is None
        return self._working() if is_last or self._ledger.plan.batch_size is None else self._present()

    def due_at(self) -> float:
        """When the open round is to be merged, unless more deltas come. Infinite if it has none."""
        working = self._working()
        if not (arrivals := [worker.arrived_at for worker in working if worker.arrived_at is not None]):
            return math.inf
        seconds, lag, _ = self._length
        longest_step = max(seconds - lag, 2 * min(worker.pace.step_seconds for worker in working))
        if not any(w.awaited and w.arrived_at is None and w.pace.step_seconds <= longest_step for w in working):
            return -math.inf
        return max(self._ends_at, min(arrivals)) + lag + seconds / 4 + _SLACK_SECONDS

    def close(self) -> idl.Entry:
        """Ends the open round. Returns the entry of its merge; `commit` must follow."""
        for worker in self._workers.values():
            if worker.arrived_at is not None:
                worker.held_seconds = self._clock() - worker.arrived_at
        plan, done = self._ledger.plan, self._ledger.plan.before + self._ledger.applied
        if done + sum(stop - start for admitted in self._held for start, stop in admitted.parts) == plan.whole:
            return idl.Entry(action=idl.Action.MERGE)  # with no momentum, as nobody is left to correct an overshoot
        most = min(self._most_momentum(), *(worker.most_momentum for worker in self._workers.values()))
        ramp = merge.ramp(self._coordinator.version.step + 1 - self._rules.first_step, done / plan.whole)
        return idl.Entry(action=idl.Action.MERGE, rate=most * ramp, ceiling=most)

    def commit(self, version: Version) -> None:
        """The held deltas are in the weights, as `version`."""
        present, (held, self._held) = self._present(), (self._held, [])
        self._coordinator.commit_round(version, held)
        self._merged_steps.append(version.step)
        for admitted in held:
            if (worker := self._workers.get(admitted.session.id)) is not None:
                seconds = sum(stop - start for start, stop in admitted.parts) / worker.pace.speed
                worker.began_at = worker.forecast_began_at = min(worker.began_at + seconds, self._clock())
        for worker in self._workers.values():
            worker.awaited = worker.arrived_at is not None
            if worker.awaited:
                worker.seen_at, worker.arrived_at = self._clock(), None
        self._workers = {key: w for key, w in self._workers.items() if self._coordinator.sessions.get(key) is w.session}
        plan = self._ledger.plan
        epoch_samples = math.inf if plan.batch_size is None else plan.samples  # only a script's copies wait at its end
        self._planner.revise_codec([worker.pace for worker in present], self._most_samples(len(present)), epoch_samples)
        self._begin_round(present)
        self._log_plan(len(present))

    def _log_plan(self, workers: int) -> None:
        (seconds, lag, reason), codec = self._length, self._planner.codec
        if len(self._merged_steps) < 3 or self._ledger.next_start() is None:  # nothing is measured yet, or is left
            return
        if self._logged is None or codec != self._logged[1] or not 0.5 < seconds / self._logged[0] < 2:
            self._logged = seconds, codec
            log.info(  # no event of the job, or these would bury the loss of a worker
                "rounds of %.2g s, %s (%d worker(s), %.0f ms an exchange); codec %s, %s",
                *(seconds, reason, workers, 1e3 * lag),
                *(idl.Codec._VALUES_TO_NAMES[codec].lower(), self._planner.codec_reason),
            )
