"""Carries `psctl join`'s request to the job's `psctl run`, and the answer back, as files in the job's folder.

Only the job's own user can enter the inbox. A lock shows that the launcher lives. A request's file stays for as long
as its sender waits, and its answer is a file of JSON lines.
"""

import contextlib
import fcntl
import json
import secrets
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple

from psserver.errors import InputError, PSError, first_line

_FOLDER, _LOCK, _REQUEST, _ANSWER = ".join", "lock", ".request", ".answer"
_POLL_SECONDS = 0.05


class Machines(NamedTuple):
    """What is to be added: hosts, or else workers on the launcher's machine."""

    hosts: list[str]
    workers: int
    python: str | None
    excluded: list[str]


class Request:
    """The launcher's side of one `psctl join`. Any thread may answer."""

    def __init__(self, file: Path) -> None:
        self._file, self.machines = file, Machines(*json.loads(file.read_text()))

    def check_awaited(self) -> None:
        if not self._file.exists():
            raise PSError("psctl join was interrupted")

    def say(self, line: str) -> None:
        self._answer("line", line)

    def finish(self, error: BaseException | None = None) -> None:
        kind = "done" if error is None else "refused" if isinstance(error, InputError) else "failed"
        self._answer(kind, str(error or ""))

    def _answer(self, kind: str, words: str) -> None:
        with contextlib.suppress(OSError), self._file.with_suffix(_ANSWER).open("r+") as answer:  # it may have left
            answer.seek(0, 2)
            answer.write(json.dumps([kind, words]) + "\n")


class Inbox:
    def __init__(self, job_folder: Path) -> None:
        """Opens an empty one. What was asked of an earlier launcher is void."""
        self._folder, self._taken = job_folder / _FOLDER, set[Path]()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(0o700)
        self._lock = (self._folder / _LOCK).open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def take(self) -> Request | None:
        with contextlib.suppress(OSError, ValueError, TypeError):  # nothing in the folder may harm the job
            if waiting := set(self._folder.glob(f"*{_REQUEST}")) - self._taken:
                self._taken.add(file := min(waiting))
                return Request(file)
        return None

    def close(self) -> None:
        self._lock.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class NoLauncher(InputError):
    """No `psctl run` has a job in the folder."""


def ask(job_folder: Path, machines: Machines, say: Callable[[str], None]) -> None:
    """Has the job's launcher add the machines, and shows what it says until it is done."""
    request = job_folder / _FOLDER / f"{time.time_ns()}-{secrets.token_hex(4)}{_REQUEST}"
    with contextlib.ExitStack() as stack:
        try:
            if not _is_held(lock := stack.enter_context(request.with_name(_LOCK).open())):
                raise FileNotFoundError
            answer = stack.enter_context(request.with_suffix(_ANSWER).open("x+"))
            for file in (request, request.with_suffix(_ANSWER)):
                stack.callback(file.unlink, missing_ok=True)
            (partial := request.with_suffix(".partial")).write_text(json.dumps(machines))
            partial.rename(request)
        except (FileNotFoundError, NotADirectoryError):
            raise NoLauncher(f"no psctl run has a job in {job_folder}") from None
        except PermissionError:
            raise InputError(f"only the user who started the job in {job_folder} may add machines to it") from None
        except OSError as error:
            raise PSError(f"cannot write to {job_folder}: {first_line(error)}") from None
        _relay(answer, lock, say)


def _is_held(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _relay(answer: IO[str], lock: IO[str], say: Callable[[str], None]) -> None:
    pending, is_alive = "", True
    while is_alive:
        time.sleep(_POLL_SECONDS)
        is_alive = _is_held(lock)
        *lines, pending = (pending + answer.read()).split("\n")
        for kind, words in map(json.loads, lines):
            if kind == "done":
                return
            if kind != "line":
                raise InputError(words) if kind == "refused" else PSError(words)
            say(words)
    raise PSError("the job ended before the machines had joined it")
