"""What the ps remembers about each client.

A session outlives its connections, its own expiry and, through a checkpoint, the ps:
its last receipt is what makes a retry harmless.
"""

import math
from collections import deque
from dataclasses import dataclass, field

import idl
from idl.plain import from_plain, to_plain
from psserver import limits
from psserver.errors import InputError, PSError
from psserver.phases import PHASES, Timings, step_parts
from psserver.storage.schema import SavedSession

ACTIVE, LEFT, LOST = "active", "left", "lost"

_VISITORS_KEPT = 100
_RECENT_REPORTS = 8  # that had a new step in them; one comes each second


@dataclass
class SessionRecord:
    id: str
    status: idl.WorkerStatus
    sequence: int = 0
    receipt: idl.Receipt | None = None
    leases: list[idl.Lease] = field(default_factory=list)
    heard_at: float = 0.0
    progress_at: float = 0.0
    missed_deadlines: int = 0
    connections: int = 0
    is_remote: bool = False  # a copy of a script that may not see the chief's files
    readings: deque[Timings] = field(default_factory=lambda: deque([{}], _RECENT_REPORTS))

    @property
    def name(self) -> str:
        return self.status.name

    @property
    def active(self) -> bool:
        return self.status.state == ACTIVE

    def take_report(self, report: idl.Report | None, *, last: bool = False) -> None:
        """Keeps a report's known phases with real figures, since reports reach JSON and checkpoints."""
        if report is not None:
            timings = report.stopwatch.items()
            report.stopwatch = {
                name: timing
                for name, timing in timings
                if name in PHASES and all(map(math.isfinite, vars(timing).values()))
            }
            if (callback := report.callback) is not None:
                callback.name, callback.stack = printable(callback.name[:200]), printable(callback.stack[:1000])
                report.callback = callback if 0 <= callback.seconds < 1e9 else None
            if (processor := report.processor) is not None:
                processor.machine = printable(processor.machine[:200])
                report.processor = processor if 0 <= processor.seconds < 1e12 and processor.cores > 0 else None
            self.status.report = report
            if last:  # from now on, the step that matters is the mean of the whole run
                self.readings.clear()
                self.status.step = step_parts(report.stopwatch, {})
            elif step_parts(report.stopwatch, self.readings[-1] if self.readings else {}):
                self.status.step = step_parts(report.stopwatch, self.readings[0] if self.readings else {})
                self.readings.append(report.stopwatch)

    def save(self) -> SavedSession:
        # A gathered upload is not in the weights, so after a restore its retry must count as new.
        settled = self.receipt is not None and self.receipt.outcome != idl.Outcome.GATHERED
        return {
            "id": self.id,
            "status": to_plain(self.status),
            "sequence": self.sequence if settled else max(0, self.sequence - 1),
            "receipt": to_plain(self.receipt) if settled else None,
        }

    @classmethod
    def restore(cls, saved: SavedSession) -> "SessionRecord":
        status = from_plain(idl.WorkerStatus, saved["status"])
        status.is_worker = is_worker(status.is_worker, status.device)
        if status.state == ACTIVE:
            status.state = LOST
        receipt = from_plain(idl.Receipt, saved["receipt"]) if saved["receipt"] else None
        return cls(saved["id"], status, saved["sequence"], receipt)


class Sessions(dict[str, SessionRecord]):
    """The sessions by id, oldest first."""

    def find(self, session_id: str) -> SessionRecord:
        if session_id not in self:
            raise PSError("the ps does not know this session; join first", idl.ErrorCode.NO_SESSION)
        return self[session_id]

    def add(self, session_id: str, name: str, device: str, is_worker: bool) -> SessionRecord:
        if session_id in self:
            return self[session_id]
        if not session_id or max(map(len, (session_id, name, device))) > limits.NAME_CHARACTERS:
            raise InputError(f"a session's id, name and device have 1 to {limits.NAME_CHARACTERS} characters")
        if len(self) >= limits.SESSIONS:
            self._forget_one()
        status = idl.WorkerStatus(
            name=printable(name or session_id[:8]),
            device=printable(device),
            state=LOST,
            totals=idl.Totals(),
            is_worker=is_worker,
        )
        self[session_id] = SessionRecord(session_id, status)
        return self[session_id]

    def forget_old_visitors(self) -> None:
        """Forgets clients that said goodbye, which will never retry. Workers are kept, for the summary."""
        visitors = [s.id for s in self.values() if s.status.state == LEFT and not s.status.is_worker]
        for session_id in visitors[:-_VISITORS_KEPT]:
            del self[session_id]

    def active(self) -> list[SessionRecord]:
        return [session for session in self.values() if session.active]

    def _forget_one(self) -> None:
        # One that said goodbye will never retry; a lost one might, least of all the longest silent.
        if not (inactive := [session for session in self.values() if not session.active]):
            raise PSError(f"the ps has {limits.SESSIONS} active sessions, its limit", idl.ErrorCode.BUSY)
        del self[min(inactive, key=lambda session: (session.status.state == LOST, session.heard_at)).id]


def is_worker(declared: bool | None, device: str) -> bool:
    """Says whether a session is a worker. `join`, and the oldest checkpoints, mark one only by its device."""
    return bool(device) if declared is None else declared


def printable(text: str) -> str:
    """Replaces control characters, with which a name could forge a line of a log."""
    return "".join(character if character.isprintable() else "?" for character in text)
