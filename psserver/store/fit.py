"""One call of `fit` in a script's job: which epoch is open, who the chief is, and what it last decided.

It touches no weights. Each epoch has a ledger of its own, whose positions are batches.
"""

import dataclasses
import json

import idl
from idl.plain import from_plain, to_plain
from psserver import limits
from psserver.errors import InputError
from psserver.storage.schema import SavedFit
from psserver.store.coordinator import Coordinator
from psserver.store.ledger import UNKNOWN, DataPlan
from psserver.store.own_data import add_owner
from psserver.store.sessions import LEFT, SessionRecord
from psserver.store.update import SHARED
from psserver.store.validation import Validation
from psserver.store.work import SharedData


def check_config(config: idl.FitConfig) -> None:
    if not (min(config.first_epoch, config.epochs) >= 0 and 0 <= config.batches < UNKNOWN):
        raise InputError(f"a call of fit has epochs from 0, of under {UNKNOWN:,} batches each")
    if not 0 <= config.owners <= limits.SESSIONS:
        raise InputError(f"a call of fit has at most {limits.SESSIONS:,} copies")
    if not 0 <= config.batch_size < UNKNOWN:
        raise InputError(f"the batch size is {config.batch_size}")


def first_record(call: idl.Call, start: idl.Start, chief: str, step: int, before: SavedFit | None) -> SavedFit:
    """Makes the record of a call that waits for its first decision. `before` is the job's last."""
    check_config(start.config)
    earlier = before.get("adopted", {}) if before else {}
    adopted = {index: signature for index, signature in earlier.items() if int(index) < call.index}
    return {
        "call": {"index": call.index, "signature": start.signature, "launch": call.launch, "start": start.id},
        "beginning": to_plain(start.config),
        "chief": chief,
        "checked": (chief, call.index),
        "adopted": adopted,
        "first_step": step,
        "epoch": start.decision.epoch - 1,
        "plan": vars(DataPlan(0, 1, 1)),
        "over": False,
        "kept": start.continues and before is not None and before["kept"],
        "state": "",
        "tallies": {},
    }


def decided(saved: SavedFit, decision: idl.Decision) -> SavedFit:
    """Makes the record as it is after a decision: over, or with the next epoch's plan."""
    saved, config = saved.copy(), from_plain(idl.FitConfig, saved["beginning"])
    saved["state"], saved["tallies"] = bytes(decision.state).decode("latin-1"), {}
    if decision.batches is not None:
        config.batches = decision.batches
        check_config(config)
        saved["beginning"] = to_plain(config)
    saved["kept"] |= decision.keep
    saved["over"] = decision.ends or decision.epoch >= config.epochs
    if saved["over"]:
        saved["plan"] = saved["plan"] | {"after": 0}
        return saved
    before, after, batches = decision.epoch - config.first_epoch, config.epochs - decision.epoch - 1, config.batches
    samples = 0 if decision.diverged or config.owners else batches or UNKNOWN
    saved["epoch"] = decision.epoch
    plan = DataPlan(samples, 1, 1, before * batches, after * (batches or 1), config.batch_size)
    saved["plan"] = vars(dataclasses.replace(plan, owners=0 if decision.diverged else config.owners))
    return saved


def _from_format_2(saved: SavedFit) -> SavedFit:
    """Moves the rates and the metrics' sums, which the ps then kept itself, into the state and a tally."""
    saved = saved.copy()
    state, sums = json.loads(saved["state"] or "{}"), saved.pop("metrics")
    state |= {"learning_rates": saved.pop("learning_rates"), "first_epoch": saved["beginning"]["first_epoch"]}
    saved["state"], saved["tallies"] = json.dumps(state), {"": json.dumps({"sums": sums})} if sums else {}
    return saved


class Fit:
    def __init__(self, coordinator: Coordinator, saved: SavedFit) -> None:
        """The coordinator has the saved plan."""
        saved = _from_format_2(saved) if "metrics" in saved else saved
        self._coordinator, self._saved, self._restored_at = coordinator, saved, coordinator.clock()
        self.index: int = saved["call"]["index"]
        self.config = from_plain(idl.FitConfig, saved["beginning"])
        self.steering: bytes | None = None  # what the chief's callbacks have changed in the open epoch
        self.attending: set[str] = set()  # the sessions that have yet to take the present epoch's merged weights
        self._validation: Validation | None = None
        self._whole_at = coordinator.clock()  # when no owner was last missing
        coordinator.tallies = dict(saved["tallies"])

    def save(self) -> SavedFit:
        coordinator = self._coordinator
        assert coordinator.ledger is not None
        saved = self._saved.copy()
        saved["beginning"], saved["plan"] = to_plain(self.config), vars(coordinator.ledger.plan)
        saved["tallies"] = dict(coordinator.tallies)
        return saved

    @property
    def phase(self) -> int:
        assert self._coordinator.ledger is not None
        if self._saved["over"]:
            return idl.Phase.OVER
        return idl.Phase.CLOSED if self._coordinator.ledger.finished else idl.Phase.OPEN

    def epochs(self) -> dict[str, int]:
        return {"epoch": self._saved["epoch"] + 1, "epochs": self.config.epochs}

    def is_chief(self, session: SessionRecord) -> bool:
        return session.id == self._saved["chief"]

    def is_present(self, epoch: idl.Epoch | None) -> bool:
        wanted = epoch and (epoch.call, epoch.number)
        return wanted == (self.index, self._saved["epoch"]) and self.phase != idl.Phase.OVER

    def is_open(self, epoch: idl.Epoch | None) -> bool:
        return self.is_present(epoch) and self.phase == idl.Phase.OPEN

    def began_with(self, start: idl.Start) -> bool:
        return bool(self._saved["call"].get("start") == start.id)

    def elect(self, session: SessionRecord, role: int) -> None:
        """Makes it the chief if it was started as that, or if it may be and the chief is gone."""
        coordinator = self._coordinator
        chief = coordinator.sessions.get(self._saved["chief"])
        had_time = coordinator.clock() - self._restored_at > coordinator.rules.heartbeat_timeout  # to reconnect
        gone = chief is None or chief.status.state == LEFT or (not chief.active and had_time)
        if (role == idl.WorkerRole.CHIEF or (role == idl.WorkerRole.EITHER and gone)) and not self.is_chief(session):
            self._saved["chief"] = session.id
            coordinator.log(f"{session.name} is now the chief")

    # Whether the job is the script's

    def is_checked(self, call: idl.Call) -> bool:
        """Says whether a chief of this launch has taken the call as the script's own.

        Without a launcher, the copies of one launch are those that overlap in time.
        """
        checker, index = self._saved.get("checked", ("", -1))
        if call.index > index or call.launch != self._saved["call"].get("launch"):
            return False
        present = (each for each in self._coordinator.sessions.active() if each.status.is_worker)
        return bool(call.launch) or any(each.id == checker or each.status.totals.updates_applied for each in present)

    def signature_of(self, index: int) -> dict[str, str] | None:
        """Gives a call's signature, unless that is the one in its result's file."""
        own = self._saved["call"]["signature"] if index == self.index else None
        return self._saved.get("adopted", {}).get(str(index), own)

    def adopt(self, session: SessionRecord, call: idl.Call, signature: dict[str, str] | None) -> None:
        """Marks the call as checked. It has a `signature` if that is not the one that the job has."""
        saved = self._saved
        saved["call"], saved["checked"] = saved["call"] | {"launch": call.launch}, (session.id, call.index)
        if signature is not None:
            saved["adopted"] = saved.get("adopted", {}) | {str(call.index): signature}

    def resize(self, config: idl.FitConfig) -> None:
        """Gives the epochs that are still to open the number and the length of a script that was edited."""
        check_config(config)
        self.config.epochs, self.config.batch_size = config.epochs, config.batch_size
        self.config.batches = config.batches or self.config.batches

    # Epochs

    def status(self, session: SessionRecord) -> idl.FitStatus:
        saved, phase, is_chief, ledger = self._saved, self.phase, self.is_chief(session), self._coordinator.ledger
        assert ledger is not None
        is_closed, batches = phase == idl.Phase.CLOSED, self.config.batches
        return idl.FitStatus(
            phase=phase,
            is_chief=is_chief,
            epoch=saved["epoch"] + is_closed,
            state=saved["state"].encode("latin-1") if is_chief or not is_closed else None,
            tallies=self._tallies() if is_chief else [],
            kept=saved["kept"],
            batches=min(batches or UNKNOWN, ledger.applied) if is_closed else batches,
            applied=ledger.applied,
        )

    def _tallies(self) -> list[bytes | memoryview]:
        is_closed = self.phase == idl.Phase.CLOSED
        tallies = self._coordinator.tallies.items() if is_closed else ()
        return [each.encode("latin-1") for name, each in tallies if not name.startswith(SHARED)]

    def shared(self) -> list[idl.Shared]:
        """Lists what the open epoch's stretches have for all copies."""
        entries = ((name, each) for name, each in self._coordinator.tallies.items() if name.startswith(SHARED))
        return [idl.Shared(stretch=name.removeprefix(SHARED), shared=each.encode("latin-1")) for name, each in entries]

    def attend(self, session: SessionRecord, epoch: idl.Epoch, step: int) -> idl.Attendance:
        if not (self.is_open(epoch) if step == idl.Attending.ENTER else self.is_present(epoch)):
            return idl.Attendance(is_present=False, others=0)
        (self.attending.add if step == idl.Attending.ENTER else self.attending.discard)(session.id)
        others = self.attending & {each.id for each in self._coordinator.sessions.active()} - {session.id}
        tallies = self._tallies() if step == idl.Attending.LEAVE and self.phase == idl.Phase.CLOSED else None
        return idl.Attendance(is_present=True, tallies=tallies, others=len(others))

    def score(self, session: SessionRecord, epoch: idl.Epoch, scored: idl.Scored) -> idl.Scoring:
        """Books a copy's share of the validation, which the chief opens."""
        if not self.is_present(epoch) or self.phase != idl.Phase.CLOSED:
            return idl.Scoring(is_over=True)
        if self.is_chief(session) and (self._validation is None or self._validation.chief != session.id):
            self._validation = Validation(session.id, scored, self._coordinator.clock)
        if self._validation is None:
            return idl.Scoring()
        return self._validation.claim(session.id, scored, self._coordinator.trainers)

    def add_owner(self, own: idl.OwnData) -> None:
        """Adds a copy's own data to the open epoch, unless it is there."""
        ledger, config = self._coordinator.ledger, self.config
        assert ledger is not None
        if add_owner(ledger, own) and len(ledger.plan.owned) == ledger.plan.owners:
            config.batches, epoch = ledger.plan.samples, self._saved["epoch"]
            before, after = (epoch - config.first_epoch) * config.batches, (config.epochs - epoch - 1) * config.batches
            ledger.plan = dataclasses.replace(ledger.plan, before=before, after=after)

    def lacking_data(self) -> str | None:
        """Says why the job must stop, once a copy with data of its own has stayed away for too long."""
        coordinator, now = self._coordinator, self._coordinator.clock()
        here = sum(bool(each.status.is_worker) for each in coordinator.sessions.active())
        if here >= self.config.owners or self.phase != idl.Phase.OPEN:
            self._whole_at = now
        if now - self._whole_at <= (seconds := coordinator.rules.progress_timeout):
            return None
        return (
            f"only {here} of the {self.config.owners} copies with their own data have been here for {seconds:g} s "
            "(--progress-timeout), so the job stops with a checkpoint; the same command resumes it"
        )

    def steer(self, session: SessionRecord, epoch: idl.Epoch) -> None:
        """Keeps what the chief's callbacks have changed in mid-epoch, for the other copies."""
        if self.is_chief(session) and epoch.steering is not None:
            self.steering = bytes(epoch.steering)

    def cut(self, epoch: idl.Epoch, batches: int) -> None:
        if self.is_open(epoch):
            assert self._coordinator.ledger is not None
            self._coordinator.ledger.cut()
            if 0 < batches < UNKNOWN and not self.config.batches:
                self.config.batches = batches

    def awaits(self, session: SessionRecord, epoch: int) -> bool:
        """Says whether a decision is due: not repeated, and not overtaken by the ps's return to a checkpoint."""
        return self.is_chief(session) and self.phase == idl.Phase.CLOSED and epoch == self._saved["epoch"] + 1

    def decide(self, decision: idl.Decision) -> None:
        coordinator, self._saved, self.steering = self._coordinator, decided(self.save(), decision), None
        self.attending, self._validation = set(), None
        self.config = from_plain(idl.FitConfig, self._saved["beginning"])
        assert coordinator.ledger is not None
        if self._saved["over"]:
            coordinator.ledger.plan, coordinator.tallies = dataclasses.replace(coordinator.ledger.plan, after=0), {}
        else:
            coordinator.begin_pass(SharedData(DataPlan(**self._saved["plan"])))
