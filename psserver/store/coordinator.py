"""Decides who is a member, who holds which data, and which uploads count.

It touches no weights. One thread calls it, and every decision is a function of its state and the clock.
"""

from collections.abc import Callable
from dataclasses import dataclass

import idl
from idl.plain import from_plain, to_plain
from predictor import events
from psserver import limits
from psserver.errors import PSError
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.storage.schema import SavedCoordinator
from psserver.store.gate import Gate, staleness_bucket
from psserver.store.ledger import DataPlan, Ledger
from psserver.store.sessions import ACTIVE, LEFT, LOST, SessionRecord, Sessions, is_worker
from psserver.store.update import Update
from psserver.tensors.layout import Version

_LOSS_MEMORY = 50  # updates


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


@dataclass
class _Admitted:
    session: SessionRecord
    sequence: int
    samples: int
    loss: float | None
    lease: idl.Lease | None
    staleness: int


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
        self._clock, self._emit, self._log = clock, emit, log
        self._trainers: dict[str, SessionRecord] = {}
        self._open_step: list[_Admitted] = []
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

    # Membership

    def join(self, session_id: str, name: str, device: str, worker: bool | None = None) -> SessionRecord:
        self.sessions.add(session_id, name, device, is_worker(worker, device))
        return self.mark_alive(session_id)

    def mark_alive(self, session_id: str) -> SessionRecord:
        """Any call is a sign of life, and brings a lost session back."""
        session = self.sessions.find(session_id)
        if session.status.state == LEFT:
            raise PSError("this session has left")
        session.heard_at = self._clock()
        if not session.active:
            session.status.state = ACTIVE
            self._emit(events.Joined(session.id, session.name))
        return session

    def leave(self, session: SessionRecord) -> None:
        self._depart(session, LEFT, "left")
        self.sessions.forget_old_visitors()

    def expire(self) -> None:
        now = self._clock()
        for session in self.sessions.active():
            # The deadline doubles at each miss, so a worker that is merely very slow gets through.
            deadline = self.rules.progress_timeout * 2**session.missed_deadlines
            if now - session.heard_at > self.rules.heartbeat_timeout:
                self._depart(session, LOST, f"is lost: no heartbeat for {now - session.heard_at:.0f} s")
            elif session.leases and now - session.progress_at > deadline:
                session.missed_deadlines += 1
                self._log(f"{session.name} is stuck: no upload for {deadline:g} s{self._revoke(session)}")

    def _depart(self, session: SessionRecord, state: str, reason: str) -> None:
        session.status.state = state
        self._emit(events.Left(session.id))
        if self._trainers.pop(session.id, None) is not None:
            self._log(f"{session.name} {reason}{self._revoke(session)}")

    # Leases

    def claim(self, session: SessionRecord, wanted: int) -> list[idl.Lease]:
        """Top the session up. The answer is all that it holds, so a repeated claim takes nothing more."""
        if self.ledger is None or wanted <= 0 or not session.active:
            return list(session.leases)
        if session.id not in self._trainers:
            self._trainers[session.id] = session
            self._log(f"{session.name} joined, on {session.status.device or 'an unnamed device'}")
        slots = self.rules.gate.slots
        share = limits.LEASES_PER_SESSION if slots is None else max(1, slots // self.trainers)
        while len(session.leases) < min(wanted, share, limits.LEASES_PER_SESSION) and self._may_lease():
            if not session.leases:
                session.progress_at = self._clock()
            start, stop = self.ledger.take()
            self._leases_issued += 1
            session.leases.append(
                idl.Lease(
                    generation=self.version.generation,
                    id=self._leases_issued,
                    start=start,
                    stop=stop,
                    learning_rate=self.learning_rate,
                    # Deltas made side by side overshoot if summed and crawl if averaged.
                    delta_scale=1.0 if self.rules.gate.gradients > 1 else self.trainers**-0.5,
                )
            )
        return list(session.leases)

    def _may_lease(self) -> bool:
        assert self.ledger is not None
        gate = self.rules.gate
        if self.ledger.cursor == 0 and self.trainers < self.rules.start_workers:
            if self._first_claim_at is None:
                self._first_claim_at = self._clock()
            if self._clock() - self._first_claim_at < self.rules.start_timeout:
                return False
        if gate.slots is not None and len(self.ledger.open) >= gate.slots:
            return False
        if gate.gradients > 1:
            return self.ledger.next_is_in_epoch_of_open()
        return self.ledger.next_start() is not None

    def _revoke(self, session: SessionRecord) -> str:
        samples = sum(lease.stop - lease.start for lease in session.leases)
        while session.leases:
            self._give_back(session.leases.pop())
        return f"; its {samples} leased samples go to others" if samples else ""

    def _give_back(self, lease: idl.Lease) -> None:
        assert self.ledger is not None
        self.ledger.give_back((lease.start, lease.stop))

    # Uploads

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
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.REFUSED, reason)
        session.progress_at = self._clock()
        for totals in (self.totals, session.status.totals):
            totals.updates_refused += 1
        return session.receipt

    def _refusal(self, session: SessionRecord, update: Update) -> str | None:
        if update.kind == idl.Kind.PARAMETERS:
            if update.base not in (None, self.version):
                return f"it expects version {tuple(update.base or ())}, but the ps is at {tuple(self.version)}"
            return None
        if update.lease is not None and update.lease not in session.leases:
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
        if update.lease is not None:
            session.leases.remove(update.lease)
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.GATHERED)
        session.progress_at = self._clock()
        samples = 0 if update.kind == idl.Kind.PARAMETERS else update.samples
        staleness = self._staleness(update) or 0
        self._open_step.append(_Admitted(session, update.sequence, samples, update.loss, update.lease, staleness))
        self._emit(events.Uploaded(session.id, self._clock()))

    @property
    def step_is_open(self) -> bool:
        return bool(self._open_step)

    @property
    def step_is_full(self) -> bool:
        """At K gradients, or at fewer when the epoch has no more to give."""
        if len(self._open_step) >= self.rules.gate.gradients:
            return True
        if self.ledger is None or not self._open_step:
            return False
        in_step = sum(admitted.lease is not None for admitted in self._open_step)
        return len(self.ledger.open) == in_step and not self.ledger.next_is_in_epoch_of_open()

    def commit(self, version: Version) -> None:
        """The open step is in the weights, as `version`."""
        self.version, now = version, self._clock()
        self.train_seconds += 0 if self._applied_at is None else now - self._applied_at
        self._applied_at = now
        step, self._open_step = self._open_step, []
        for admitted in step:
            session = admitted.session
            if session.sequence == admitted.sequence:
                session.receipt = self._receipt(idl.Outcome.APPLIED)
            if admitted.lease is not None and self.ledger is not None:
                self.ledger.commit((admitted.lease.start, admitted.lease.stop))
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

    def save(self) -> SavedCoordinator:
        """The state as of the last commit: gathered and leased data counts as not applied."""
        return {
            "step": self.version.step,
            "cursor": 0 if self.ledger is None else self.ledger.cursor,
            "unapplied": [] if self.ledger is None else self.ledger.unapplied(),
            "totals": to_plain(self.totals),
            "train_seconds": self.train_seconds,
            "loss": self.loss,
            "staleness": list(self.staleness),
            "sessions": [session.save() for session in self.sessions.values()],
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
