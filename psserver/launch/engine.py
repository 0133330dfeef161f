"""What an engine is asked to do, and the simplest one: this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from psserver.config.flags import JobFlags
from psserver.launch import node
from psserver.launch.node import DaemonSpec


class Resources(NamedTuple):
    cpus: int | None = None
    gpus: float | None = None
    memory: int | None = None  # MiB


@dataclass(frozen=True)
class LaunchPlan:
    job: JobFlags
    workers: int
    servers: int = 1
    device: str = "auto"
    max_restarts: int = 3
    worker: Resources = field(default_factory=Resources)
    ps: Resources = field(default_factory=Resources)
    http_port: int | None = None
    bind: str | None = None
    token_file: str | None = None
    script: tuple[str, ...] = ()  # its path and its arguments
    on_edit: str | None = None  # "resume" or "restart"
    names: tuple[str, ...] = ()  # of the workers, in place of their numbers
    host_python: str | None = None
    excluded: tuple[str, ...] = ()  # absolute paths that no host is sent, even one that joins later

    def resources(self, daemon: DaemonSpec) -> Resources:
        return self.worker if daemon.role == "worker" else self.ps


class RunningDaemon(Protocol):
    """A daemon from one start to its end."""

    def poll(self, seconds: float = 0) -> int | None:
        """Waits this long for its end. Returns the exit status once it has ended and its log is here."""

    def cause(self) -> str:
        """Says in one line why it ended."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Engine(Protocol):
    """Places every daemon but ps 0, which runs beside the launcher so that the results land there.

    A daemon that is `attached` is a script's chief, whose output and files must reach the user.
    """

    host: str  # of this machine, as the other nodes reach it
    remote: bool
    has_files: bool  # the user's code is on its nodes, so a `DaemonSpec` need not carry it

    def start(self, daemon: DaemonSpec, log_file: Path, attempt: int) -> RunningDaemon: ...

    def close(self) -> None: ...


class Local:
    host, remote, has_files = "127.0.0.1", False, True

    def __init__(self, plan: LaunchPlan) -> None:
        self._workers = plan.workers

    def start(self, daemon: DaemonSpec, log_file: Path, attempt: int) -> RunningDaemon:
        return node.start(daemon._replace(sharing=self._workers), log_file)

    def close(self) -> None:
        pass
