"""Runs one daemon on whichever node an engine has chosen, with the token and the user's files that it was sent.

As a program, it reads a `DaemonSpec` from the first line of standard input, and ends when that input does.
"""

import ast
import base64
import contextlib
import json
import os
import select
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from psserver.config import gpus, usercode
from psserver.config.commands import ERROR_MARK
from psserver.config.models import is_code
from psserver.config.security import TOKEN_VARIABLE
from psserver.errors import InputError, first_line
from psserver.launch.process import PS, SCRIPT, WORKER, Process, python

_LOG_BYTES = 1 << 20
_GRACE_SECONDS = {"worker": 4.0, "ps": 12.0}
_LAUNCHER_LOST = 255  # as ssh reports it from the other side


class DaemonSpec(NamedTuple):
    """All that a node needs to start one daemon."""

    role: str  # ps or worker
    index: int  # type: ignore[assignment]
    flags: list[str]
    token: str
    sources: dict[str, str] | None = None  # the values of flags that may name the user's own files
    files: dict[str, dict[str, str]] | None = None  # by such a flag: relative paths, and their content in base64
    threads: int | None = None
    sharing: int | None = None  # workers that divide the node's cores
    label: str | None = None  # a worker's name, in place of its number
    arguments: list[str] | None = None  # of a script
    attached: bool = False  # it writes to the user's terminal, as a script's chief does
    card: int | None = None  # which of the node's GPUs is its own
    environment: dict[str, str] | None = None
    folder: str | None = None  # to run in
    silence: float | None = None  # seconds without a heartbeat from the launcher that end it
    stopped_seconds: float | None = None  # for which a signal may stop it before it is killed

    @property
    def name(self) -> str:
        return self.label or ("ps" if (self.role, self.index) == ("ps", 0) else f"{self.role}-{self.index}")

    def __repr__(self) -> str:
        return f"<spec of {self.name}>"  # engines log their tasks' arguments


class DaemonExit(NamedTuple):
    status: int
    cause: str
    log: bytes = b""


def with_files(daemon: DaemonSpec) -> DaemonSpec:
    """Adds the user's code, for a node that may lack it. Data files are not sent: each node reads its own."""
    files = {}
    for flag, source in (daemon.sources or {}).items():
        if usercode.is_function(source) or flag == "script" or (flag == "model" and is_code(source)):
            path = code_file(flag, source)
            try:
                found = with_imports(path)
            except OSError as error:
                raise InputError(f"cannot read {path}: {first_line(error)}") from None
            files[flag] = {
                str(p.relative_to(path.parent)): base64.b64encode(data).decode() for p, data in found.items()
            }
    return daemon._replace(files=files)


def code_file(flag: str, source: str) -> Path:
    return Path(source) if flag == "script" or source.lower().endswith(".keras") else usercode.split(source)[0]


def with_imports(path: Path) -> dict[Path, bytes]:
    """Reads a file, and the modules and packages beside it that it imports."""
    return _with_imports(path, path.parent, {})


def _with_imports(path: Path, root: Path, found: dict[Path, bytes]) -> dict[Path, bytes]:
    if path not in found:
        found[path] = path.read_bytes()
        for name in _imported(found[path]) if path.suffix.lower() == ".py" else ():
            for other in [*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py")]:
                _with_imports(other, root, found)
    return found


def _imported(source: bytes) -> Iterator[str]:
    with contextlib.suppress(SyntaxError, ValueError):  # running it will say what is wrong
        for statement in ast.walk(ast.parse(source)):
            if isinstance(statement, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
                yield statement.module.partition(".")[0]


def warning_printer(daemon: DaemonSpec) -> Callable[[str], None]:
    """Makes a function that takes the lines of a daemon's log, and shows the user its warnings."""

    def show(line: str) -> None:
        if warning := line.partition(" warning: ")[2]:
            print(f"warning: {daemon.name}: {warning}", file=sys.stderr, flush=True)

    return show


def start(daemon: DaemonSpec, log_file: Path, on_line: Callable[[str], None] | None = None) -> Process:
    environment = {TOKEN_VARIABLE: daemon.token} | (daemon.environment or {})
    if daemon.card is not None and (cards := gpus.visible()):
        environment[gpus.VARIABLE] = cards[daemon.card % len(cards)]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if daemon.role == "worker" and (threads := daemon.threads or (daemon.sharing and max(1, cores // daemon.sharing))):
        shares = {"TF_NUM_INTRAOP_THREADS": threads, "TF_NUM_INTEROP_THREADS": 1, "OMP_NUM_THREADS": threads}
        environment |= {name: os.environ.get(name, str(value)) for name, value in shares.items()}
    flags = [
        f"--index={daemon.index}",
        *daemon.flags,
        *([f"--name={daemon.label}"] if daemon.label else []),
        *(f"--argument={argument}" for argument in daemon.arguments or ()),
        *(f"--{flag}={value}" for flag, value in (daemon.sources or {}).items()),
    ]
    module = PS if daemon.role == "ps" else SCRIPT if "script" in (daemon.sources or {}) else WORKER
    command, on_line = python(module, *flags), on_line or warning_printer(daemon)
    return Process(
        command, environment, log_file, on_line, attached=daemon.attached, stopped_seconds=daemon.stopped_seconds
    )


def run(
    daemon: DaemonSpec, on_line: Callable[[str], None] | None = None, ended: threading.Event | None = None
) -> DaemonExit:
    with tempfile.TemporaryDirectory(prefix="psserver-") as folder:
        sources, log_file = dict(daemon.sources or {}), Path(folder, "log")
        for flag, files in (daemon.files or {}).items():
            sources[flag] = str(Path(folder, flag, Path(sources[flag]).name))
            for name, content in files.items():
                Path(folder, flag, name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, flag, name).write_bytes(base64.b64decode(content))
        process, deadline = start(daemon._replace(sources=sources), log_file, on_line), None
        try:
            while (status := process.poll(0.25)) is None:
                if deadline is None and ended is not None and ended.is_set():
                    deadline = time.monotonic() + _GRACE_SECONDS[daemon.role]
                    process.terminate()
                elif deadline is not None and time.monotonic() > deadline:
                    process.kill()
        finally:
            process.kill()
        log = log_file.read_bytes()[-_LOG_BYTES:] if log_file.exists() else b""
        return DaemonExit(status, process.cause().removesuffix(f" (see {log_file})"), log)


def main() -> int:
    line, ended = bytearray(), threading.Event()
    while not line.endswith(b"\n") and (block := os.read(0, 1 << 16)):
        line += block
    daemon = DaemonSpec(*json.loads(line))

    def await_end() -> None:
        while select.select([0], [], [], daemon.silence)[0] and os.read(0, 1 << 10):
            pass
        ended.set()

    threading.Thread(target=await_end, daemon=True).start()
    try:
        os.chdir(daemon.folder or ".")
    except OSError as error:
        print(
            f"node{ERROR_MARK}{daemon.name} cannot run in {daemon.folder} on its node: {first_line(error)}",
            file=sys.stderr,
        )
        return 2
    result = run(daemon, lambda text: print(text, flush=True), ended)
    if ended.is_set() and daemon.silence:
        return _LAUNCHER_LOST
    if result.status < 0 or (result.status and not daemon.attached):  # an attached one has told its own errors
        print(f"node{ERROR_MARK}{result.cause}", file=sys.stderr, flush=True)
    return result.status if result.status >= 0 else 128 - result.status


if __name__ == "__main__":
    sys.exit(main())
