"""Decides who is a member, who holds which data, and which uploads count.

It touches no weights. One thread calls it, and every decision is a function of its state and the clock.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

import idl
from idl.plain import from_plain, to_plain
from predictor import events
from psserver import limits
from psserver.errors import PSError
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.storage.schema import SavedCoordinator
from psserver.store.gate import Gate, staleness_bucket
from psserver.store.ledger import UNKNOWN, DataPlan, Ledger, Part
from psserver.store.quorum import Quorum
from psserver.store.sessions import ACTIVE, LEFT, LOST, SessionRecord, Sessions, is_worker
from psserver.store.update import Update
from psserver.tensors.layout import Array, Version

_LOSS_MEMORY = 50  # updates


@dataclass(frozen=True)
class RoundRules:
    codec: int | None = None  # None follows the links
    every_epoch: bool = False  # each epoch must end in a version of its own, to be evaluated
    first_step: int = 0  # from which the merge's momentum rises
    relieves: bool = True  # a worker that is overdue, before its heartbeat times out


@dataclass(frozen=True)
class Rules:
    optimizer: Optimizer
    schedule: Schedule
    gate: Gate
    plan: DataPlan | None = None  # None for a plain store
    heartbeat_timeout: float = 10.0
    progress_timeout: float = 300.0
    # The first lease waits this long for this many workers, so that a short job is not over before they start.
    start_workers: int = 1
    start_timeout: float = 10.0
    rounds: RoundRules | None = None  # None where workers train step by step


@dataclass
class Admitted:
    session: SessionRecord
    sequence: int
    samples: int
    loss: float | None
    parts: list[Part]
    staleness: int
    metrics: Array | None


class Coordinator:
    def __init__(
        self,
        rules: Rules,
        generation: int,
        clock: Callable[[], float],
        emit: Callable[[events.Event], None],
        log: Callable[[str], None],
    ) -> None:
        self.rules = rules
        self.version = Version(generation, 0)
        self.sessions = Sessions()
        self.ledger = None if rules.plan is None else Ledger(rules.plan)
        self.totals = idl.Totals()
        self.staleness: list[int] = []  # updates in each bucket
        self.train_seconds = 0.0
        self.loss: float | None = None
        self.metrics: Array = np.zeros(0)  # of a script's present epoch, summed over the workers
        self.clock, self._emit, self.log = clock, emit, log
        self.quorum = Quorum(rules.gate.gradients, rules.heartbeat_timeout, rules.progress_timeout, clock)
        self.committed: list[SessionRecord] = []  # those behind the newest version
        self._trainers: dict[str, SessionRecord] = {}
        self._open_step: list[Admitted] = []
        self._leases_issued = 0
        self._first_claim_at: float | None = None
        self._applied_at: float | None = None

    @property
    def learning_rate(self) -> float:
        return self.rules.optimizer.learning_rate * self.rules.schedule.factor(self.version.step)

    @property
    def trainers(self) -> int:
        """Active sessions that take leases."""
        return len(self._trainers)

    @property
    def samples_total(self) -> int | None:
        """In a script's job it is an estimate, up to the end of the present call."""
        if (ledger := self.ledger) is None or ledger.plan.samples == UNKNOWN:
            return None
        if (size := ledger.plan.batch_size) is None:
            return ledger.plan.total or None
        return self.totals.samples_applied + round(size * (ledger.plan.total - ledger.applied + ledger.plan.after))

    def begin_pass(self, plan: DataPlan) -> None:
        """Once the last one's ledger is finished."""
        self.ledger, self.metrics = Ledger(plan), np.zeros(0)

    # Membership

    def join(self, session_id: str, name: str, device: str, worker: bool | None = None) -> SessionRecord:
        self.sessions.add(session_id, name, device, is_worker(worker, device))
        return self.mark_alive(session_id)

    def mark_alive(self, session_id: str) -> SessionRecord:
        """Any call is a sign of life, and brings a lost session back."""
        session = self.sessions.find(session_id)
        if session.status.state == LEFT:
            raise PSError("this session has left")
        session.heard_at = self.clock()
        if not session.active:
            session.status.state = ACTIVE
            self._emit(events.Joined(session.id, session.name))
        return session

    def leave(self, session: SessionRecord) -> None:
        self._depart(session, LEFT, "left")
        self.sessions.forget_old_visitors()

    def expire(self) -> None:
        now = self.clock()
        for session in self.sessions.active():
            # The deadline doubles at each miss, so a worker that is merely very slow gets through.
            deadline = self.rules.progress_timeout * 2**session.missed_deadlines
            if now - session.heard_at > self.rules.heartbeat_timeout:
                self._depart(session, LOST, f"is lost: no heartbeat for {now - session.heard_at:.0f} s")
            elif session.leases and now - session.progress_at > deadline:
                self.relieve(session, f"is stuck: no upload for {deadline:g} s")

    def relieve(self, session: SessionRecord, reason: str) -> None:
        """Takes its leases away. It stays a member."""
        session.missed_deadlines += 1
        self.log(f"{session.name} {reason}{self._revoke(session)}")

    def _depart(self, session: SessionRecord, state: str, reason: str) -> None:
        session.status.state = state
        self._emit(events.Left(session.id))
        if self._trainers.pop(session.id, None) is not None:
            self.log(f"{session.name} {reason}{self._revoke(session)}")

    # Leases

    def claim(self, session: SessionRecord, wanted: int) -> list[idl.Lease]:
        """Top the session up. The answer is all that it holds, so a repeated claim takes nothing more."""
        if self.ledger is None or wanted <= 0 or not session.active:
            return list(session.leases)
        self.enlist(session)
        slots = self.rules.gate.slots
        share = limits.LEASES_PER_SESSION if slots is None else max(1, slots // self.trainers)
        while len(session.leases) < min(wanted, share, limits.LEASES_PER_SESSION) and self._may_lease():
            self.lease(session)
        return list(session.leases)

    def enlist(self, session: SessionRecord) -> None:
        if not self.trains(session):
            self._trainers[session.id] = session
            self.log(f"{session.name} joined, on {session.status.device or 'an unnamed device'}")

    def trains(self, session: SessionRecord) -> bool:
        return session.id in self._trainers

    def lease(self, session: SessionRecord, size: int | None = None) -> None:
        assert self.ledger is not None
        if not session.leases:
            session.progress_at = self.clock()
        start, stop = self.ledger.take(size)
        self._leases_issued += 1
        # A warm-up starts from 0, at which a whole lease of local steps would be wasted.
        factor = max(map(self.rules.schedule.factor, (self.version.step, self.version.step + 1)))
        session.leases.append(
            idl.Lease(
                generation=self.version.generation,
                id=self._leases_issued,
                start=start,
                stop=stop,
                learning_rate=self.rules.optimizer.learning_rate * factor,
                # Deltas made side by side overshoot if summed and crawl if averaged.
                delta_scale=1.0 if self.rules.gate.gradients > 1 else self.trainers**-0.5,
            )
        )

    def may_start(self) -> bool:
        assert self.ledger is not None
        if self.ledger.cursor or self.ledger.plan.before or self.trainers >= self.rules.start_workers:
            return True
        if self._first_claim_at is None:
            self._first_claim_at = self.clock()
        return self.clock() - self._first_claim_at >= self.rules.start_timeout

    def start_clock(self) -> None:
        """Otherwise the training time counts from the first update."""
        if self._applied_at is None:
            self._applied_at = self.clock()

    def _may_lease(self) -> bool:
        assert self.ledger is not None
        gate = self.rules.gate
        if not self.may_start() or (gate.slots is not None and len(self.ledger.open) >= gate.slots):
            return False
        if gate.gradients > 1:
            return self.ledger.next_is_in_epoch_of_open()
        return self.ledger.next_start() is not None

    def _revoke(self, session: SessionRecord) -> str:
        samples = sum(lease.stop - lease.start for lease in session.leases)
        while session.leases:
            self._give_back(session.leases.pop())
        unit = "samples" if self.ledger is None or self.ledger.plan.batch_size is None else "batches"
        return f"; its {samples} leased {unit} go to others" if samples else ""

    def _give_back(self, lease: idl.Lease) -> None:
        assert self.ledger is not None
        self.ledger.give_back((lease.start, lease.stop))

    # Uploads

    def note_part(self, session: SessionRecord) -> None:
        """It downloads or uploads."""
        if self.ledger is None and self.rules.gate.gradients > 1:
            self.quorum.note(session)

    def is_retry(self, session: SessionRecord, update: Update) -> bool:
        return update.sequence <= session.sequence

    def screen(self, session: SessionRecord, update: Update) -> idl.Receipt | None:
        """The receipt of an upload that goes no further, or None for one to `admit`."""
        if self.is_retry(session, update):
            if update.sequence == session.sequence and session.receipt is not None:
                return session.receipt
            return self._receipt(idl.Outcome.REFUSED, f"upload {session.sequence} came before it")
        reason = self._refusal(session, update)
        if reason is None:
            return None
        if update.lease is not None and update.lease in session.leases:
            session.leases.remove(update.lease)
            self._give_back(update.lease)
        if update.round is not None:  # the steps that it has made since rest on these
            self._revoke(session)
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.REFUSED, reason)
        session.progress_at = self.clock()
        for totals in (self.totals, session.status.totals):
            totals.updates_refused += 1
        return session.receipt

    def _refusal(self, session: SessionRecord, update: Update) -> str | None:
        if update.kind == idl.Kind.PARAMETERS:
            if update.base not in (None, self.version):
                return f"it expects version {tuple(update.base or ())}, but the ps is at {tuple(self.version)}"
            return None
        if (update.lease is not None and update.lease not in session.leases) or any(
            _lease_behind(front, session) is None for front in update.round or ()
        ):
            return "its lease has expired, and that data is handed out again"
        return self.rules.gate.refusal(self._staleness(update))

    def _staleness(self, update: Update) -> int | None:
        if update.base is None or update.kind == idl.Kind.PARAMETERS:
            return 0
        if update.base.generation != self.version.generation:
            return None
        return max(0, self.version.step - max(0, update.base.step))

    def admit(self, session: SessionRecord, update: Update) -> None:
        """Make the update part of the open step. From here its lease no longer depends on its session."""
        fronts = [] if update.lease is None else [update.lease]
        self._open_step.append(self._admit(session, update, fronts, self._staleness(update) or 0))

    def admit_round(self, session: SessionRecord, update: Update, staleness: int) -> Admitted:
        """As `admit`, but the caller keeps the update until `commit_round`."""
        return self._admit(session, update, update.round or [], staleness)

    def _admit(self, session: SessionRecord, update: Update, fronts: list[idl.Lease], staleness: int) -> Admitted:
        for front in fronts:
            place = _lease_behind(front, session)
            assert place is not None and self.ledger is not None
            rest = copy.copy(session.leases.pop(place))  # a grant on its way may still refer to it
            if front.stop < rest.stop:
                self.ledger.split((rest.start, rest.stop), front.stop)
                rest.start = front.stop
                session.leases.insert(place, rest)
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.GATHERED)
        session.progress_at = self.clock()
        self._emit(events.Uploaded(session.id, self.clock()))
        samples = 0 if update.kind == idl.Kind.PARAMETERS else update.samples
        samples, parts = samples if update.counted is None else update.counted, [(f.start, f.stop) for f in fronts]
        return Admitted(session, update.sequence, samples, update.loss, parts, staleness, update.metrics)

    @property
    def step_is_open(self) -> bool:
        return bool(self._open_step)

    @property
    def step_is_full(self) -> bool:
        """At K gradients, or at fewer when the epoch has no more to give or a plain store's clients have left."""
        if len(self._open_step) >= self.rules.gate.gradients:
            return True
        if not self._open_step:
            return False
        if self.ledger is None:
            return len(self._open_step) >= self.quorum.size()
        in_step = sum(len(admitted.parts) for admitted in self._open_step)
        return len(self.ledger.open) == in_step and not self.ledger.next_is_in_epoch_of_open()

    def commit(self, version: Version) -> None:
        """The open step is in the weights, as `version`."""
        step, self._open_step = self._open_step, []
        self._commit(version, step)

    def commit_round(self, version: Version, deltas: list[Admitted]) -> None:
        self._commit(version, deltas)
        for metrics in (each.metrics for each in deltas if each.metrics is not None):
            self.metrics = self.metrics + metrics if len(self.metrics) == len(metrics) else metrics
        if losses := [(each.loss, each.samples) for each in deltas if each.loss is not None and each.samples]:
            self.loss = sum(loss * samples for loss, samples in losses) / sum(samples for _, samples in losses)

    def _commit(self, version: Version, step: list[Admitted]) -> None:
        self.version, now = version, self.clock()
        self.train_seconds += 0 if self._applied_at is None else now - self._applied_at
        self._applied_at, self.committed = now, [admitted.session for admitted in step]
        for admitted in step:
            session = admitted.session
            if session.sequence == admitted.sequence:
                session.receipt = self._receipt(idl.Outcome.APPLIED)
            for part in admitted.parts:
                assert self.ledger is not None
                self.ledger.commit(part)
            for totals in (self.totals, session.status.totals):
                totals.samples_applied += admitted.samples
                totals.updates_applied += 1
                totals.total_staleness += admitted.staleness
                totals.max_staleness = max(totals.max_staleness, admitted.staleness)
            bucket = staleness_bucket(admitted.staleness)
            self.staleness += [0] * (bucket + 1 - len(self.staleness))
            self.staleness[bucket] += 1
            if admitted.loss is not None:
                share = 1 / min(_LOSS_MEMORY, self.totals.updates_applied)
                self.loss = admitted.loss if self.loss is None else (1 - share) * self.loss + share * admitted.loss

    def _receipt(self, outcome: int, reason: str = "") -> idl.Receipt:
        return idl.Receipt(outcome=outcome, version=self.version.message(), reason=reason)

    # Checkpoints

    def save(self, sessions: Iterable[SessionRecord] | None = None) -> SavedCoordinator:
        """The state as of the last commit: gathered and leased data counts as not applied."""
        return {
            "step": self.version.step,
            "cursor": 0 if self.ledger is None else self.ledger.cursor,
            "unapplied": [] if self.ledger is None else self.ledger.unapplied(),
            "totals": to_plain(self.totals),
            "train_seconds": self.train_seconds,
            "loss": self.loss,
            "staleness": list(self.staleness),
            "sessions": [session.save() for session in (self.sessions.values() if sessions is None else sessions)],
        }

    def restore(self, saved: SavedCoordinator) -> None:
        self.version = Version(self.version.generation, saved["step"])
        if self.rules.plan is not None:
            self.ledger = Ledger(
                self.rules.plan, saved["cursor"], ((start, stop) for start, stop in saved["unapplied"])
            )
        self.totals = from_plain(idl.Totals, saved["totals"])
        self.train_seconds, self.loss = saved["train_seconds"], saved["loss"]
        self.staleness = list(saved.get("staleness", ()))
        self.sessions = Sessions((entry["id"], SessionRecord.restore(entry)) for entry in saved["sessions"])


def _lease_behind(front: idl.Lease, session: SessionRecord) -> int | None:
    """The place of the session's lease that begins with these samples."""
    for place, lease in enumerate(session.leases):
        if (lease.generation, lease.id, lease.start) == (front.generation, front.id, front.start):
            return place if front.start < front.stop <= lease.stop else None
    return None
