"""`--hosts`: each daemon is a command over the system's ssh, on hosts that are checked and sent their files first."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import shutil
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from psserver.config import addresses
from psserver.config.spec import Address
from psserver.errors import InputError, PSError
from psserver.launch import bundle, node
from psserver.launch.bundle import Bundle
from psserver.launch.engine import LaunchPlan, RunningDaemon
from psserver.launch.node import DaemonSpec
from psserver.launch.process import Process
from psserver.launch.remote_host import LOST, Host, Tunnel
from psserver.observe import text

_LOGINS = 8  # at once: by default sshd begins to drop connections at 10, and all may pass through one jump host
_LISTED = 8  # folders and files, in saying what is sent
_LOGIN_SECONDS, _RETRY_SECONDS = 10.0, 3.0
_SILENCE_SECONDS = 15.0  # after which a host ends its daemons, since the launcher may be gone behind a cut link


class RunningJob(NamedTuple):
    """The job that hosts are to join."""

    ps: Address
    first: int  # the index of the first new worker
    say: Callable[[str], None]
    check_awaited: Callable[[], None]  # raises once the hosts are no longer wanted


class Ssh:
    remote = has_files = True

    def __init__(
        self,
        plan: LaunchPlan,
        destinations: list[str],
        python: str | None,
        excluded: Sequence[str] = (),
        running: RunningJob | None = None,
    ) -> None:
        """Checks the hosts and sends their files. `self.plan` then has the workers that they have room for."""
        if shutil.which("ssh") is None:
            raise InputError("--hosts needs the ssh command on the path")
        # A script's chief goes first, and is best here, where its files then are.
        self._hosts = sorted(map(Host, destinations), key=lambda host: not host.is_here)
        self._remote, self._bundle = [host for host in self._hosts if not host.is_here], Bundle.of(plan, excluded)
        self._logins, self._running, self._say = _Logins(), running, running.say if running else text.say
        self._tunneled = running.ps if running and self._remote and _is_loopback(running.ps.host) else None
        if self._tunneled and plan.servers > 1:
            remedy = "start the job with --bind and an address that hosts reach"
            raise InputError(
                f"the job's {plan.servers} ps listen on loopback, and a tunnel leads only to one; {remedy}"
            )
        self.host = self._check(plan, python)
        self._send()
        self._places = [
            (host, card)
            for host in self._hosts
            for card in (range(host.gpus) if host.gpus and plan.device == "auto" else [None])
        ]
        self._sharing = {host: sum(other is host for other, _ in self._places) for host in self._hosts}
        names = tuple(f"{h.name}-gpu{card}" if self._sharing[h] > 1 else h.name for h, card in self._places)
        job = plan.job.with_values(workers=len(names))
        self.plan = dataclasses.replace(plan, job=job, workers=len(names), names=names)

    def _check(self, plan: LaunchPlan, python: str | None) -> str:
        """Checks every host, and tells all problems at once. Returns an address of this machine that all reach."""

        def problem(host: Host) -> str | None:
            try:
                host.check(self._bundle, ports, python, flags)
            except PSError as error:
                return str(error)
            return None

        with contextlib.ExitStack() as stack, ThreadPoolExecutor(_LOGINS) as pool:
            flags = []
            if self._tunneled:
                tunnel = Tunnel.to(self._tunneled)
                ports, flags = {tunnel.entrance.host: tunnel.entrance.port}, tunnel.flags(is_required=False)
            elif self._running:
                ports = {self._running.ps.host: self._running.ps.port}
            else:
                ports = {
                    own: stack.enter_context(_listening(own)).getsockname()[1] for own in self._own_addresses(plan)
                }
            failures = dict(zip(self._hosts, pool.map(problem, self._hosts), strict=True))
        problems = [f"{host.name} {failure}" for host, failure in failures.items() if failure]
        checked = [host for host in self._hosts if not failures[host]]
        best = max(ports, key=lambda own: sum(own in host.reaches for host in checked))
        for host in checked:
            if best not in host.reaches:
                remedy = "open this machine's firewall to it, or give --bind an address that it reaches"
                if self._tunneled:
                    remedy = "let its sshd forward ports (AllowTcpForwarding), or start the job with --bind"
                problems.append(f"{host.name} has no way back to the ps at {best}; {remedy}")
            if (room := host.shortfall(self._bundle)) is not None:
                needed, free = map(text.size, room)
                problems.append(f"{host.name} has no room: the files need {needed}, and {host.mirror} has {free}")
            for path in host.absent:
                why = (
                    "is excluded"
                    if self._bundle.excludes(path)
                    else "the script names; pass it as an argument to send it"
                )
                self._say(f"warning: {host.name} has no {path}, which {why}")
        for path in self._bundle.excluded:  # a slip of the pen must not send what was meant to stay
            is_checked = self._running and path in plan.excluded
            if not (is_checked or os.path.lexists(path)) and all(path in host.absent for host in self._remote):
                problems.append(f"--exclude names {path}, which no machine has; check its spelling")
        if problems:
            self._say("\n".join(problems))
            raise InputError(f"{len(problems)} problem(s) with --hosts; nothing was started")
        if plan.script and self._remote and bundle.is_too_wide(Path.cwd()):
            self._say(f"{Path.cwd()} is too wide to send, so hosts get only the script, its imports and its arguments")
        return best

    def _own_addresses(self, plan: LaunchPlan) -> list[str]:
        if plan.bind not in (None, *addresses.ANY):
            return [str(plan.bind).strip("[]")]
        found = []
        for host in self._remote:
            with contextlib.suppress(InputError, UnicodeError):  # ssh will say what is wrong, or knows another way
                found.append(addresses.own_towards(host.address()))
        return list(dict.fromkeys(found)) or ["127.0.0.1"]

    def _send(self) -> None:
        from tqdm import tqdm

        sizes = {host: sum(self._bundle.files[path][0] for path in host.sent) for host in self._remote}
        total = sum(sizes.values())
        is_hidden = bool(self._running or not total)
        self._announce()

        def on_bytes(count: int) -> None:
            bar.update(count)
            if self._running:
                self._running.check_awaited()

        with (
            tqdm(desc="copying", total=total, unit="B", unit_scale=True, leave=False, disable=is_hidden or None) as bar,
            ThreadPoolExecutor(_LOGINS) as pool,
        ):
            list(pool.map(lambda host: host.send(self._bundle, on_bytes), self._remote))
        for host in (host for host in self._remote if host.sent):
            self._say(f"copied {len(host.sent):,} file(s), {text.size(sizes[host])}, to {host.name}")

    def _announce(self) -> None:
        """Says what is about to be sent, the largest first, with one line for the hosts that get the same."""
        hosts_by_files = defaultdict[tuple[str, ...], list[str]](list)
        for host in (host for host in self._remote if host.sent):
            hosts_by_files[tuple(host.sent)].append(host.name)
        for files, names in hosts_by_files.items():
            sizes = self._bundle.sizes(files).most_common()
            if len(rest := sizes[_LISTED:]) > 1:
                sizes[_LISTED:] = [(f"{len(rest):,} others", sum(size for _, size in rest))]
            listed = ", ".join(f"{name} ({text.size(size)})" for name, size in sizes)
            self._say(f"sending to {', '.join(names)}: {listed}; --exclude PATH keeps one back")

    def start(self, daemon: DaemonSpec, log_file: Path, attempt: int) -> RunningDaemon:
        shard = self._hosts[daemon.index % len(self._hosts)], None
        first = self._running.first if self._running else 0
        host, card = self._places[daemon.index - first] if daemon.role == "worker" else shard
        daemon = daemon._replace(card=card, sharing=self._sharing[host])
        if host.is_here:
            return node.start(daemon, log_file)
        sources = {flag: host.mirror * value.startswith("/") + value for flag, value in (daemon.sources or {}).items()}
        daemon = daemon._replace(
            flags=[flag for flag in daemon.flags if flag != "--local"],
            sources=sources,
            arguments=[self._bundle.on_host(argument, host.mirror) for argument in daemon.arguments or ()],
            folder=host.mirror + str(Path.cwd()),
            silence=_SILENCE_SECONDS,
        )
        return _RemoteDaemon(daemon.name, partial(self._log_in, host, daemon, log_file), self._logins)

    def _log_in(self, host: Host, daemon: DaemonSpec, log_file: Path) -> Process:
        flags = []
        if self._tunneled:
            tunnel = Tunnel.to(self._tunneled)
            flags = tunnel.flags(is_required=True)
            daemon = daemon._replace(flags=[*daemon.flags, f"--cluster-spec={tunnel.entrance}"])
        command = host.command(host.python, "-P", "-m", "psserver.launch.node", greets=not daemon.attached, flags=flags)
        # The spec holds the token, which a command line would show.
        line, warnings = json.dumps(daemon), node.warning_printer(daemon)
        return Process(command, {}, log_file, warnings, line, attached=daemon.attached)

    def close(self) -> None:
        """Brings back the files that a script's chief wrote."""
        if not self.plan.script or (chief := self._hosts[0]).is_here:
            return
        try:
            if fetched := chief.fetch([str(Path.cwd()), *self._bundle.roots]):
                text.say(
                    f"fetched {len(fetched):,} file(s) that the script wrote on {chief.name}, such as {fetched[0]}"
                )
        except PSError as error:
            text.say(f"warning: the files that the script wrote are still in {chief.mirror}{Path.cwd()} on {error}")


def _is_loopback(host: str) -> bool:
    return all(ipaddress.ip_address(place[0]).is_loopback for *_, place in socket.getaddrinfo(host, 0))


def _listening(host: str) -> socket.socket:
    return socket.create_server(addresses.free_address(host), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class _Logins:
    """Keeps the number of daemons that are still logging in within `_LOGINS`."""

    def __init__(self) -> None:
        self._deadlines: dict[Process, float] = {}

    def has_room(self) -> bool:
        self._deadlines = {
            ssh: deadline
            for ssh, deadline in self._deadlines.items()
            if not ssh.has_printed and ssh.poll() is None and time.monotonic() < deadline
        }
        return len(self._deadlines) < _LOGINS

    def start(self, start: Callable[[], Process]) -> Process:
        while not self.has_room():
            time.sleep(0.02)
        self._deadlines[ssh := start()] = time.monotonic() + _LOGIN_SECONDS
        return ssh


class _RemoteDaemon:
    """A daemon behind ssh. A host that is lost is tried for as long as the job runs, which costs it no restart."""

    def __init__(self, name: str, start: Callable[[], Process], logins: _Logins) -> None:
        self._name, self._start, self._logins, self._process = name, start, logins, logins.start(start)
        self._retry_at: float | None = None
        self._quiet_until, self._ending = 0.0, False

    def poll(self, seconds: float = 0) -> int | None:
        if (status := self._process.poll(seconds)) != LOST or self._ending:
            return status
        now = time.monotonic()
        if self._retry_at is None:
            if now > self._quiet_until:
                text.say(f"the link to {self._name} is lost; trying again")
            self._retry_at, self._quiet_until = now + _RETRY_SECONDS, now + 2 * _SILENCE_SECONDS
        elif now >= self._retry_at and self._logins.has_room():
            self._retry_at, self._process = None, self._logins.start(self._start)
        return None

    def cause(self) -> str:
        return self._process.cause()

    def terminate(self) -> None:
        """Closes its input. A signal would end only ssh, and lose the last of the log."""
        self._ending = True
        self._process.end_input()

    def kill(self) -> None:
        self._process.kill()
