"""What `psctl run` tells each copy of a script, through its environment."""

import json
import os
from typing import NamedTuple

from psserver.errors import InputError

_VARIABLE = "PSSERVER_COPY"

FAILED = 3  # a copy's exit status once the script itself has failed, so that starting it again cannot help


class Placement(NamedTuple):
    spec: str
    number: int  # of the copy; 0 is the chief
    patience: float  # seconds for which to try to reach the ps
    token_file: str | None = None
    tls_ca: str | None = None
    name: str | None = None
    seed: int = 0
    launch: str = ""  # tells a copy that was started again from one of a new command
    on_edit: str | None = None  # "resume" or "restart"
    is_local: bool = False  # it sees the same files as the chief
    copies: int = 1  # that had been started when this one was; 0 if the scheduler does not say
    has_joined: bool = False  # psctl join added it, so its failure is not the job's

    def publish(self) -> None:
        os.environ[_VARIABLE] = json.dumps([os.getpid(), *self])


def _inherited() -> tuple[int | None, Placement | None]:
    """Reads the process id and the placement of the copy that this process is, or descends from."""
    pid, *fields = json.loads(os.environ.get(_VARIABLE, "[null]"))
    return pid, Placement(*fields) if fields else None


def placement() -> Placement | None:
    """Reads where `psctl run` has placed this copy. A process that the script has started is no copy, and gets None."""
    pid, placed = _inherited()
    return placed if pid == os.getpid() else None


def rank() -> int:
    """Gives this copy's number, which it keeps when it is restarted, or 0 under plain Python.

    A process that the copy has started, such as a data loader's, gets the same.
    """
    _, placed = _inherited()
    return placed.number if placed else 0


def world_size() -> int:
    """Counts the copies that had been started when this one was, itself included, or gives 1 under plain Python."""
    _, placed = _inherited()
    if placed and not placed.copies:
        raise InputError("$TF_CONFIG has dynamic workers, so their number is unknown; give psctl run --workers N")
    return placed.copies if placed else 1
