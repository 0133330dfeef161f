"""The launcher's work for one `psctl join`, until its workers are under way.

Hosts are checked and sent their files on a thread of their own, so that the job is supervised meanwhile.
"""

import dataclasses
import threading
import time
from collections.abc import Collection
from concurrent.futures import Future

from psserver.config.spec import Address
from psserver.errors import InputError, PSError, first_line
from psserver.launch.engine import Engine, LaunchPlan, Local
from psserver.launch.inbox import Request
from psserver.launch.remote_host import Host
from psserver.launch.ssh import RunningJob, Ssh

_WATCHED_SECONDS = 20.0  # a script may load its data for much longer, and psctl join is not to wait for that


class Joining:
    def __init__(self, request: Request, plan: LaunchPlan, ps: Address, first: int, present: Collection[str]) -> None:
        """`first` is the next free rank, and `present` has the names of the job's workers."""
        self.request, self._watched_until = request, 0.0
        self.prepared = Future[tuple[Engine, tuple[str, ...]]]()  # with the names of the new workers
        self._starting: list[str] = []
        self._failures: list[str] = []

        def prepare() -> None:
            try:
                self.prepared.set_result(self._prepare(plan, ps, first, present))
            except Exception as error:  # nothing that goes wrong here may end the job
                self.prepared.set_exception(error if isinstance(error, PSError) else PSError(first_line(error)))

        threading.Thread(target=prepare, daemon=True).start()

    def _prepare(
        self, plan: LaunchPlan, ps: Address, first: int, present: Collection[str]
    ) -> tuple[Engine, tuple[str, ...]]:
        hosts, workers, python, excluded = self.request.machines
        if not hosts:
            engine = Local(dataclasses.replace(plan, workers=len(present) + workers))
            return engine, tuple(f"worker-{first + each}" for each in range(workers))
        taken = {*present, *(name.rpartition("-gpu")[0] for name in present)}
        if twice := [host.name for host in map(Host, hosts) if host.name in taken]:
            raise InputError(f"the job has {', '.join(twice)} already; name only hosts that are new to it")
        job = RunningJob(ps, first, self.request.say, self.request.check_awaited)
        ssh = Ssh(plan, hosts, python or plan.host_python, [*plan.excluded, *excluded], job)
        return ssh, ssh.plan.names

    def note_started(self, name: str) -> None:
        self._starting.append(name)
        self._watched_until = time.monotonic() + _WATCHED_SECONDS

    def note_dropped(self, name: str, cause: str) -> None:
        if name in self._starting:
            self._starting.remove(name)
            self._failures.append(f"{name} cannot take part: {cause}")

    def settle(self, under_way: Collection[str], *, at_once: bool = False) -> bool:
        """Answers once each worker is under way or dropped, or has run for a while. Returns whether it has."""
        for name in [name for name in self._starting if name in under_way]:
            self._starting.remove(name)
            self.request.say(f"{name} has joined")
        if self._starting and not at_once and time.monotonic() < self._watched_until:
            return False
        for name in self._starting:
            self.request.say(f"{name} has started, and has not trained yet; psctl run will say if it fails")
        self.request.finish(PSError("; ".join(self._failures)) if self._failures else None)
        return True
