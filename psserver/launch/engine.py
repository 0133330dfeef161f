"""What an engine is asked to do, and the simplest one: this machine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from psserver.config.flags import JobFlags
from psserver.launch import node
from psserver.launch.node import Order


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
    names: tuple[str, ...] = ()  # of the workers, in place of their numbers

    def resources(self, order: Order) -> Resources:
        return self.worker if order.role == "worker" else self.ps


class Running(Protocol):
    """One life of a daemon."""

    def poll(self, seconds: float = 0) -> int | None:
        """The exit status, once it has ended and its log is here."""

    def cause(self) -> str:
        """Why it ended, in one line."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class Engine(Protocol):
    """Places every daemon but ps 0, which runs beside the launcher so that the results land there.

    An order that is `attached` is a script's chief, whose output and files must reach the user.
    """

    host: str  # of this machine, as the other nodes reach it
    remote: bool
    has_files: bool  # the user's code is on its nodes, so orders need not carry it

    def start(self, order: Order, log_file: Path, life: int) -> Running: ...

    def close(self) -> None: ...


class Local:
    host, remote, has_files = "127.0.0.1", False, True

    def __init__(self, plan: LaunchPlan) -> None:
        self._workers = plan.workers

    def start(self, order: Order, log_file: Path, life: int) -> Running:
        return node.start(order._replace(sharing=self._workers), log_file)

    def close(self) -> None:
        pass
