"""A whole job: ps 0 as a child process, the other daemons through an engine, each started again if it crashes."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, Self

import idl
from psserver.client.channel import Channel, Target
from psserver.config import addresses, script, security
from psserver.config.job import Job, new_run_folder
from psserver.config.spec import ClusterSpec
from psserver.errors import InputError, PSError, first_line
from psserver.launch import node
from psserver.launch.engine import Engine, LaunchPlan, RunningDaemon
from psserver.launch.inbox import Inbox
from psserver.launch.joining import Joining
from psserver.launch.node import DaemonSpec
from psserver.observe import text
from psserver.storage import places, remote

_PS_GRACE_SECONDS, _GRACE_SECONDS = 120.0, 5.0
_NOTICEABLE_SECONDS = 2.0
_TRACEBACK = "Traceback (most recent call last)"
_INHERITED = ("KERAS_BACKEND",)  # by workers on other machines


def local_folder(plan: LaunchPlan) -> Path:
    """Names the folder for logs, and for what other commands need while the job runs."""
    return new_run_folder() if remote.is_url(plan.job.out) else Path(str(plan.job.out))


class _Daemon:
    def __init__(self, name: str, start: Callable[[int], RunningDaemon], joining: Joining | None = None) -> None:
        """`joining` is given for one that `psctl join` added."""
        self.name, self.restarts, self._start, self.joining = name, 0, start, joining
        self.heard_at: float | None = None  # by the ps, in this life
        self.running, self._started_at = start(0), time.monotonic()

    def restart(self) -> None:
        self.restarts += 1
        self.running, self._started_at, self.heard_at = self._start(self.restarts), time.monotonic(), None

    def note_heard(self, at: float) -> None:
        if at > (self.heard_at or self._started_at):
            self.heard_at = at


class Cluster:
    def __init__(self, plan: LaunchPlan, engine: Engine, say: Callable[[str], None]) -> None:
        host = engine.host if plan.bind in (None, *addresses.ANY) else str(plan.bind).strip("[]")
        self.address = addresses.free_address(host)
        self.spec = ClusterSpec((self.address,))
        given = plan.token_file and security.find_token(dataclasses.replace(self.spec, token_file=plan.token_file))
        self.token = given or secrets.token_hex()
        self._plan, self._engine, self._say, self._folder = plan, engine, say, local_folder(plan)
        self._servers: list[_Daemon] = []
        self._workers: list[_Daemon] = []
        self.status: idl.Status | None = None
        self._published = self._is_stopping = self._told_of_wait = False
        job = plan.job.applied_to(Job())
        self._frozen_seconds, self._chief_ended_at = max(job.progress_timeout, job.heartbeat_timeout), 0.0
        self._worker: DaemonSpec  # what all workers have in common
        self._inbox: Inbox | None = None
        self._preparing: Joining | None = None  # one at a time, since each takes the next ranks
        self._watched: list[Joining] = []
        self._next_rank = plan.workers
        self._ps = Channel(Target.of(self.spec, 0, self.token))

    def __enter__(self) -> Self:
        plan, logs = self._plan, self._folder / "logs"
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {self._folder} for --out: {first_line(error)}") from None
        spec = [f"--cluster-spec={self.address}"]
        server = [*spec, f"--servers={plan.servers}", "--exit-when-done"]
        own = [
            f"{flag}={value}"
            for flag, value in (("--http-port", plan.http_port), ("--bind", plan.bind))
            if value is not None
        ]
        own += [f"--script={Path(path).name}" for path in plan.script[:1]]
        leader = DaemonSpec("ps", 0, [*server, *own, *plan.job.as_arguments()], self.token)
        # The ps is watched from here, so a worker may wait for as long as it takes to load.
        flags = [*spec, f"--device={plan.device}", "--connect-timeout=86400"]
        sources = {flag: value for flag, value in plan.job.given().items() if flag in ("model", "data")}
        if plan.script:
            flags += [f"--seed={plan.job.seed or 0}", f"--launch={secrets.token_hex(8)}", f"--copies={plan.workers}"]
            flags += ["--local"] * (not self._engine.remote) + [f"--on-edit={plan.on_edit}"] * bool(plan.on_edit)
            sources = {"script": plan.script[0]}
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        worker = DaemonSpec("worker", 0, flags, self.token, sources, threads=plan.worker.cpus, environment=inherited)
        self._worker = worker = worker._replace(arguments=list(plan.script[1:]))
        worker = worker if self._engine.has_files else node.with_files(worker)
        try:
            self._servers.append(_Daemon("ps", lambda _: node.start(leader, logs / "ps.log", self._relay)))
            for index in range(1, plan.servers):  # before the workers, which could take all of an engine's room
                self._servers.append(self._start(self._engine, DaemonSpec("ps", index, server, self.token)))
            for index in range(plan.workers):
                label, is_chief = plan.names[index] if plan.names else None, bool(plan.script) and not index
                order = worker._replace(index=index, label=label, attached=is_chief)
                order = order._replace(stopped_seconds=self._frozen_seconds if is_chief else None)
                self._workers.append(self._start(self._engine, order))
        except BaseException:
            self.__exit__()
            raise
        return self

    def _start(self, engine: Engine, order: DaemonSpec, joining: Joining | None = None) -> _Daemon:
        return _Daemon(order.name, lambda life: engine.start(order, self._log_file(order.name), life), joining)

    def _log_file(self, name: str) -> Path:
        return self._folder / "logs" / f"{name.replace('/', '_')}.log"

    def _relay(self, line: str) -> None:
        """Shows a line of the ps's log. Beside a script's own output, only those that need the user are shown."""
        if not self._plan.script or any(word in line for word in ("warning: ", " is lost: ", "the page is at ")):
            self._say(line)

    def _ask_status(self) -> None:
        """Sets `status`, which is None while ps 0 does not answer. Its first answer shows that it holds the folder."""
        now = time.monotonic()
        try:
            self.status = status = self._ps.call("get_global_status")
            if not self._published:
                self._publish_spec()
        except PSError:
            self.status = None
            for daemon in self._workers:  # their silence is the ps's own
                daemon.heard_at = daemon.heard_at and time.monotonic()
            return
        self._is_stopping = status.state == idl.JobState.STOPPING
        by_name = {daemon.name: daemon for daemon in self._workers}
        for worker in status.workers:
            if worker.name in by_name and worker.silent_seconds is not None:
                by_name[worker.name].note_heard(now - worker.silent_seconds)

    def _publish_spec(self) -> None:
        """Opens the inbox and writes the spec and the token, for `psctl join`, `psctl status` and the like."""
        self._published = True
        try:
            self._inbox = Inbox(self._folder)
        except OSError as error:
            self._say(f"warning: no machine can join, since {self._folder} has no inbox: {first_line(error)}")
        token_file, spec_file = self._folder / "token", self._folder / "cluster.json"
        try:
            if not self._token_is_the_users():
                token_file.unlink(missing_ok=True)
                token_file.touch(0o600)
                token_file.write_text(self.token + "\n")
            spec_file.write_text(json.dumps({"ps": [str(self.address)], "token_file": token_file.name}) + "\n")
        except OSError as error:
            self._say(f"warning: {spec_file} is not written: {first_line(error)}")
            return
        self._say(f"to look inside: psctl status --cluster-spec {spec_file}")
        if self._plan.http_port is not None:
            self._say(f"the token is in {token_file}")

    def supervise(self, seconds: float) -> bool:
        """Watches for this long, and restarts what has crashed. Returns False once ps 0 or all copies have ended."""
        leader, *others = *self._servers, *self._workers
        status = leader.running.poll(seconds)
        if status == 0:
            return False
        if status is not None:
            self._recover(leader, status, retry=self._published and not self._is_stopping)
        self._ask_status()
        if self._plan.script and self.status is None:
            return True  # the ps is to hear how the script ends
        for daemon in others:
            try:
                self._tend(daemon, ps_restarted=status is not None)
            except PSError as error:
                if daemon.joining is None:
                    raise
                self._workers.remove(daemon)
                self._say(f"warning: {daemon.name} is dropped, and the job goes on without it: {error}")
                daemon.joining.note_dropped(daemon.name, str(error))
        self._admit()
        return not self._plan.script or self._supervise_copies()

    def _tend(self, daemon: _Daemon, *, ps_restarted: bool) -> None:
        """Starts a daemon again if it has crashed. Raises if it has failed for good."""
        ended = daemon.running.poll()
        if self._plan.script and ended == script.FAILED:
            if daemon.joining:
                raise PSError(daemon.running.cause())
            self._fail(daemon)
        if ended and not self._is_stopping:
            self._recover(daemon, ended, retry=True)
        elif ended == 0 and ps_restarted and not self._plan.script:
            daemon.restart()  # it was told that the job is over, but the checkpoint may be older

    def _admit(self) -> None:
        """Takes each `psctl join` one step further."""
        if self._preparing is None and self._inbox and (request := self._inbox.take()):
            present = [daemon.name for daemon in self._workers]
            self._preparing = Joining(request, self._plan, self.address, self._next_rank, present)
        elif (joining := self._preparing) and joining.prepared.done():
            self._preparing = None
            try:
                self._start_joined(joining)
                self._watched.append(joining)
            except (PSError, OSError) as error:
                joining.request.finish(error)
        self._settle_joins()

    def _start_joined(self, joining: Joining) -> None:
        engine, names = joining.prepared.result()
        joining.request.check_awaited()
        is_trained = self.status and self.status.state in (idl.JobState.FINISHED, idl.JobState.EXPORTED)
        if self._is_stopping or (self._chief_ended_at if self._plan.script else is_trained):
            raise InputError("the job is ending, so it needs no more machines")
        first, self._next_rank = self._next_rank, self._next_rank + len(names)
        flags = [*self._worker.flags, *["--joined", f"--copies={self._next_rank}"] * bool(self._plan.script)]
        for index, name in enumerate(names, first):
            self._workers.append(
                self._start(engine, self._worker._replace(index=index, label=name, flags=flags), joining)
            )
            joining.note_started(name)
        self._say(f"psctl join adds {', '.join(names)}")

    def _settle_joins(self, *, at_once: bool = False) -> None:
        if self._watched:
            known = self.status.workers if self.status else []
            under_way = {each.name for each in known if each.state == "active" and each.totals.samples_applied}
            under_way |= {each.name for each in self._workers if each.joining and each.running.poll() == 0}
            self._watched = [each for each in self._watched if not each.settle(under_way, at_once=at_once)]

    def _supervise_copies(self) -> bool:
        """Replaces a frozen chief, and waits for the others after its end. Returns whether any copy is awaited."""
        chief, *others = self._workers
        if chief.running.poll() != 0:
            if chief.heard_at is not None and self._is_frozen(chief):
                cause = f"frozen, with no heartbeat for {text.duration(time.monotonic() - chief.heard_at)}"
                chief.running.kill()
                self._restart(chief, cause)
            return True
        self._chief_ended_at = self._chief_ended_at or time.monotonic()
        awaited = [copy for copy in others if copy.running.poll() != 0 and not self._is_frozen(copy)]
        if awaited and not self._told_of_wait and time.monotonic() - self._chief_ended_at > _NOTICEABLE_SECONDS:
            self._told_of_wait = True
            self._say(f"the chief has ended; waiting for {', '.join(copy.name for copy in awaited)}")
        if awaited:
            return True
        for copy in (copy for copy in others if copy.running.poll() != 0):
            self._say(f"warning: {copy.name} gives no sign of life, so it is ended")
        self._report(idl.Ending.FINISHED)
        return False

    def _is_frozen(self, copy: _Daemon) -> bool:
        """Allows twice as long in each life, since a long call that holds the GIL also stops the heartbeat."""
        silence = time.monotonic() - (copy.heard_at or self._chief_ended_at or time.monotonic())
        return silence > self._frozen_seconds * 2.0**copy.restarts

    def _report(self, ending: int, cause: str = "") -> None:
        with contextlib.suppress(PSError):
            self._ps.call("report_ending", ending=ending, cause=cause)

    def _fail(self, copy: _Daemon) -> NoReturn:
        """Shows a copy's traceback, unless the chief meets an exception within a moment and prints its own."""
        if self._workers[0].running.poll(_GRACE_SECONDS) == script.FAILED:
            copy = self._workers[0]
        else:
            with contextlib.suppress(OSError):
                log = self._log_file(copy.name).read_text(errors="replace")
                print(log[log.rfind(_TRACEBACK) :] if _TRACEBACK in log else log[-500:], end="", file=sys.stderr)
        raise PSError(f"{Path(self._plan.script[0]).name} failed in {copy.name}")

    def _recover(self, daemon: _Daemon, status: int, *, retry: bool) -> None:
        cause = daemon.running.cause()
        if status == 2:
            raise InputError(cause)
        if status > 0 and not retry:
            raise PSError(cause)
        self._restart(daemon, cause)

    def _restart(self, daemon: _Daemon, cause: str) -> None:
        if daemon.restarts >= (limit := self._plan.max_restarts):
            raise PSError(f"{daemon.name} failed {daemon.restarts + 1} time(s), last: {cause}")
        self._say(f"{daemon.name} failed ({cause}); restart {daemon.restarts + 1} of {limit}")
        daemon.restart()

    def __exit__(self, _: object = None, error: BaseException | None = None, __: object = None) -> None:
        """Ends the workers first, so that the last checkpoint has all their work, and the other shards last."""
        was_running = self._published and self._servers[0].running.poll() is None
        try:
            if not error:
                self._settle_joins(at_once=True)
            if self._inbox:
                self._inbox.close()
            if was_running and isinstance(error, Exception):
                self._report(idl.Ending.FAILED, first_line(error))
            if self._engine.remote and self._published:
                with contextlib.suppress(PSError):
                    self._ps.call("stop")
            for group, grace in (
                (self._workers, _GRACE_SECONDS),
                (self._servers[:1], _PS_GRACE_SECONDS),
                (self._servers[1:], _GRACE_SECONDS),
            ):
                deadline = time.monotonic() + grace
                for daemon in group:
                    daemon.running.terminate()
                for daemon in group:
                    daemon.running.poll(max(0, deadline - time.monotonic()))
            if was_running and not isinstance(error, Exception) and (leader := self._servers[0].running).poll() == 1:
                raise PSError(leader.cause())
        finally:
            self._ps.close()
            for daemon in (*self._workers, *self._servers):
                daemon.running.kill()
            if self._published and not self._token_is_the_users():
                (self._folder / "token").unlink(missing_ok=True)
            if self._published:
                (self._folder / "cluster.json").unlink(missing_ok=True)
                self._send_logs()

    def _token_is_the_users(self) -> bool:
        return Path(self._plan.token_file or "").resolve() == (self._folder / "token").resolve()

    def _send_logs(self) -> None:
        if remote.is_url(out := str(self._plan.job.out)):
            with contextlib.suppress(OSError, PSError):  # they then stay here
                place = places.at(out)
                for log in (self._folder / "logs").iterdir():
                    with place.replacing(f"logs/{self._folder.name}/{log.name}") as target:
                        shutil.copyfile(log, target)
                shutil.rmtree(self._folder)
