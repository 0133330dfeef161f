"""Keeps a run's books: its version, each upload's receipt, and the totals. It joins the members to their work.

It touches no weights. One thread calls it, and every decision is a function of its state and the clock.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import idl
from idl.plain import from_plain, to_plain
from predictor import events
from psserver.storage.schema import SavedCoordinator
from psserver.store.gate import staleness_bucket
from psserver.store.ledger import Ledger, Part
from psserver.store.membership import Membership
from psserver.store.policy import StepPolicy
from psserver.store.rules import Rules
from psserver.store.sessions import SessionRecord, Sessions
from psserver.store.update import Update
from psserver.store.work import SharedData, WorkSource
from psserver.tensors.layout import Version

_LOSS_MEMORY = 50  # updates


@dataclass
class Admitted:
    session: SessionRecord
    sequence: int
    samples: int
    loss: float | None
    parts: list[Part]
    staleness: int
    tally: Mapping[str, str] | None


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
        self.work = WorkSource() if rules.plan is None else SharedData(rules.plan)
        self.members = Membership(rules, clock, emit, log, lambda session: self.work.revoke(session))
        self.totals = idl.Totals()
        self.staleness: list[int] = []  # updates in each bucket
        self.train_seconds = 0.0
        self.loss: float | None = None
        self.tallies: dict[str, str] = {}  # of a script's present epoch, by stretch
        self.clock, self._emit, self.log = clock, emit, log
        self.committed: list[SessionRecord] = []  # those behind the newest version
        self._leases_issued = 0
        self._applied_at: float | None = None

    @property
    def learning_rate(self) -> float:
        return self.rules.optimizer.learning_rate * self.rules.schedule.factor(self.version.step)

    @property
    def sessions(self) -> Sessions:
        return self.members.sessions

    @property
    def trainers(self) -> int:
        return self.members.trainers

    @property
    def ledger(self) -> Ledger | None:
        return self.work.ledger

    @property
    def samples_total(self) -> int | None:
        return self.work.samples_total(self.totals.samples_applied)

    # Leases

    def begin_pass(self, work: WorkSource) -> None:
        """Turns to another source of work, once the last one's is all applied."""
        self.work, self.tallies = work, {}

    def lease(self, session: SessionRecord, size: int | None = None, first: int = 0) -> None:
        if not session.leases:
            session.progress_at = self.clock()
        start, stop = self.work.ledger_of(session).take(size, first)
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
        return bool(self.ledger.cursor or self.ledger.plan.before) or self.members.have_gathered()

    def start_clock(self) -> None:
        """Starts the training time, which otherwise counts from the first update."""
        if self._applied_at is None:
            self._applied_at = self.clock()

    # Uploads

    def is_retry(self, session: SessionRecord, update: Update) -> bool:
        return update.sequence <= session.sequence

    def screen(self, session: SessionRecord, update: Update, policy: StepPolicy) -> idl.Receipt | None:
        """Stops a retry, or an upload that must not count. Returns its receipt, or None for one to `admit`."""
        if self.is_retry(session, update):
            if update.sequence == session.sequence and session.receipt is not None:
                return session.receipt
            return self._receipt(idl.Outcome.REFUSED, f"upload {session.sequence} came before it")
        holds_lease = update.lease is None or update.lease in session.leases
        if holds_lease and self.work.holds(session, update.round or ()):
            reason = policy.refusal(update)
        else:
            reason = "its lease has expired, and that data is handed out again"
        if reason is None:
            return None
        if update.lease is not None and holds_lease:
            self.work.give_back(session, update.lease)
        if update.round is not None:  # the steps that it has made since rest on these
            self.work.revoke(session)
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.REFUSED, reason)
        session.progress_at = self.clock()
        for totals in (self.totals, session.status.totals):
            totals.updates_refused += 1
        return session.receipt

    def admit(self, session: SessionRecord, update: Update, staleness: int) -> Admitted:
        """Books an upload as gathered. From here its data no longer depends on its session."""
        trained_ranges = [update.lease] if update.lease is not None else update.round or []
        parts = [self.work.detach(session, trained) for trained in trained_ranges]
        session.sequence, session.receipt = update.sequence, self._receipt(idl.Outcome.GATHERED)
        session.progress_at = self.clock()
        self._emit(events.Uploaded(session.id, self.clock()))
        samples = 0 if update.kind == idl.Kind.PARAMETERS else update.samples
        samples = samples if update.counted is None else update.counted
        return Admitted(session, update.sequence, samples, update.loss, parts, staleness, update.tally)

    def commit_round(self, version: Version, deltas: list[Admitted]) -> None:
        """Commits a round, whose own loss and tallies become the job's."""
        self.commit(version, deltas)
        self.tallies.update(entry for each in deltas for entry in (each.tally or {}).items())
        if losses := [(each.loss, each.samples) for each in deltas if each.loss is not None and each.samples]:
            self.loss = sum(loss * samples for loss, samples in losses) / sum(samples for _, samples in losses)

    def commit(self, version: Version, step: list[Admitted]) -> None:
        """Books these uploads as applied, in `version`."""
        self.version, now = version, self.clock()
        self.train_seconds += 0 if self._applied_at is None else now - self._applied_at
        self._applied_at, self.committed = now, [admitted.session for admitted in step]
        for admitted in step:
            session = admitted.session
            if session.sequence == admitted.sequence:
                session.receipt = self._receipt(idl.Outcome.APPLIED)
            for part in admitted.parts:
                self.work.commit(session, part)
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
        """Gives the books as of the last commit: gathered and leased data counts as not applied."""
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
        self.work.restore(saved["cursor"], saved["unapplied"])
        self.totals = from_plain(idl.Totals, saved["totals"])
        self.train_seconds, self.loss = saved["train_seconds"], saved["loss"]
        self.staleness = list(saved.get("staleness", ()))
        self.members.sessions = Sessions((entry["id"], SessionRecord.restore(entry)) for entry in saved["sessions"])
