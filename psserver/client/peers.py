"""Keeps the copies of a script in step: one that ran on alone would unlearn the data of the others."""

import logging
import time
from collections.abc import Callable

import idl
from psserver.client.channel import Channel
from psserver.errors import InputError, PSError
from psserver.store.sessions import is_worker

log = logging.getLogger(__name__)

_LONGEST_PAUSE = 0.1


class Peers:
    def __init__(self, channel: Channel, copies: int | None, patience: float) -> None:
        """Made before this copy joins. Without `copies`, nobody waits."""
        self._channel, self.copies, self._patience = channel, copies, patience
        self._gone_before = {worker.name for worker in self._all() if worker.state != "active"}
        self.active = 1

    def _all(self) -> list[idl.WorkerStatus]:
        workers = [
            worker
            for worker in self._channel.call("get_global_status").workers
            if is_worker(worker.is_worker, worker.device)
        ]
        self._latest, self.active = workers, max(1, sum(worker.state == "active" for worker in workers))
        return workers

    def _await(self, done: Callable[[list[idl.WorkerStatus]], bool]) -> bool:
        """False once nobody has made progress for too long."""
        progress, deadline, pause = None, 0.0, 0.001
        while not done(workers := self._all()):
            if (now := sum(worker.totals.updates_applied + 1 for worker in workers)) != progress:
                progress, deadline = now, time.monotonic() + self._patience
            elif time.monotonic() > deadline:
                return False
            time.sleep(pause := min(1.5 * pause, _LONGEST_PAUSE))
        return True

    def check_vocabularies(self, own: str) -> None:
        """Against those of every copy that trains, or that has."""
        for worker in self._all():
            theirs = worker.report.vocabularies if worker.report else None
            if theirs not in (None, own) and (worker.state == "active" or worker.totals.updates_applied):
                raise InputError(
                    f"the model's vocabularies differ from {worker.name}'s; adapt every copy on the same data"
                )

    def await_start(self) -> None:
        copies = self.copies or 0
        if not self._await(
            lambda workers: sum(w.state == "active" or w.name not in self._gone_before for w in workers) >= copies
        ):
            raise PSError(f"only {self.active} of {copies} copies have joined after {self._patience:g} s")

    def place_of(self, name: str) -> int:
        """Numbers a copy among those that are active."""
        return sum(worker.state == "active" and worker.name < name for worker in self._latest)

    def keep_pace(self, name: str, planned: int) -> None:
        """Until each active copy is as far through its uploads, to the nearest one. `planned` is 0 if unknown.

        This one's are counted by the ps too, so that a return to a checkpoint takes all back alike.
        """

        def is_level(worker: idl.WorkerStatus) -> bool:
            uploads = sum(each.totals.updates_applied for each in self._latest if each.name == name)
            if worker.report is None:
                return False
            mine, theirs = (
                (planned, worker.report.planned_uploads) if planned and worker.report.planned_uploads else (1, 1)
            )
            return (worker.totals.updates_applied + 1) * mine > uploads * theirs

        self._await_others(is_level)

    def await_end(self) -> None:
        """After this copy has left."""
        self._await_others(lambda _: False)

    def _await_others(self, ready: Callable[[idl.WorkerStatus], bool]) -> None:
        if not self._await(lambda workers: not self.copies or all(w.state != "active" or ready(w) for w in workers)):
            log.warning("another copy has made no upload for %g s; going on without it", self._patience)
            self.copies = None
