"""A whole job on this machine: one ps and several workers, each started again if it crashes."""

import json
import os
import secrets
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Self

from psserver.errors import InputError, PSError, first_line
from psserver.job import Job, option
from psserver.launch.process import PS, WORKER, Process
from psserver.security import TOKEN_VARIABLE
from psserver.spec import Address, ClusterSpec

_PS_GRACE_SECONDS, _WORKER_GRACE_SECONDS = 120.0, 5.0


def free_address() -> Address:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return Address(*sock.getsockname())


def as_flags(job: Job) -> list[str]:
    return [
        option(name if value else f"no_{name}") if isinstance(value, bool) else f"{option(name)}={value}"
        for name, value in job.given().items()
    ]


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalCluster:
    def __init__(self, job: Job, workers: int, device: str, max_restarts: int, say: Callable[[str], None]) -> None:
        assert job.out is not None
        self.folder = Path(job.out)
        self.address, self.token = free_address(), secrets.token_hex()
        self.spec = ClusterSpec((self.address,))
        self._job, self._count, self._device = job, workers, device
        self._max_restarts, self._say = max_restarts, say
        self._processes: list[Process] = []
        self._published = False

    def __enter__(self) -> Self:
        logs = self.folder / "logs"
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot use {self.folder} for --out: {first_line(error)}") from None
        common, secret = ["--cluster-spec", str(self.address)], {TOKEN_VARIABLE: self.token}
        threads = str(max(1, _cores() // max(1, self._count)))
        shares = {
            "TF_NUM_INTRAOP_THREADS": threads,
            "TF_NUM_INTEROP_THREADS": "1",
            "OMP_NUM_THREADS": threads,
        }
        shares = {name: os.environ.get(name, value) for name, value in shares.items()}
        own = as_flags(Job(model=self._job.model, data=self._job.data))
        try:
            flags = [*common, "--exit-when-done", *as_flags(self._job)]
            self._processes.append(Process("ps", PS, flags, secret, logs / "ps.log", self._relay))
            for index in range(self._count):
                # The ps is watched from here, so a worker may wait for as long as it takes to load.
                flags = [
                    *common,
                    f"--index={index}",
                    f"--device={self._device}",
                    "--connect-timeout=86400",
                    *own,
                ]
                name = f"worker-{index}"
                self._processes.append(Process(name, WORKER, flags, secret | shares, logs / f"{name}.log"))
        except BaseException:
            self.__exit__()
            raise
        return self

    def _relay(self, line: str) -> None:
        self._say(line)
        if not self._published and line.endswith(f"listening on {self.address}"):
            self._publish_spec()  # only now is it certain that no other job is using the folder

    def _publish_spec(self) -> None:
        """For `psctl status` and the like, from another terminal."""
        self._published = True
        token_file, spec_file = self.folder / "token", self.folder / "cluster.json"
        token_file.unlink(missing_ok=True)
        token_file.touch(0o600)
        token_file.write_text(self.token + "\n")
        spec_file.write_text(json.dumps({"ps": [str(self.address)], "token_file": token_file.name}) + "\n")
        self._say(f"to look inside: psctl status --cluster-spec {spec_file}")

    def supervise(self, seconds: float) -> bool:
        """Watch for this long. False once the ps has ended by itself."""
        ps, *workers = self._processes
        status = ps.poll(seconds)
        if status == 0:
            return False
        if status is not None:
            self._recover(ps, status, retry=self._published)
            for worker in workers:
                if worker.poll() == 0:  # it was told that the job is over, but the checkpoint may be older
                    worker.restart()
        for worker in workers:
            if (status := worker.poll()) not in (None, 0):
                assert status is not None
                self._recover(worker, status, retry=True)
        return True

    def _recover(self, process: Process, status: int, *, retry: bool) -> None:
        if status == 2:
            raise InputError(process.cause())
        if status > 0 and not retry:
            raise PSError(process.cause())
        if process.restarts >= self._max_restarts:
            raise PSError(f"{process.name} failed {process.restarts + 1} time(s), last: {process.cause()}")
        self._say(f"{process.name} failed ({process.cause()}); restart {process.restarts + 1} of {self._max_restarts}")
        process.restart()

    def __exit__(self, *_: object) -> None:
        """Workers go first, so that the ps's last checkpoint has all of their work."""
        try:
            for group, grace in (
                (self._processes[1:], _WORKER_GRACE_SECONDS),
                (self._processes[:1], _PS_GRACE_SECONDS),
            ):
                for process in group:
                    process.terminate()
                for process in group:
                    process.poll(grace)
        finally:
            for process in self._processes:
                process.kill()
            for name in ("token", "cluster.json") if self._published else ():
                (self.folder / name).unlink(missing_ok=True)
