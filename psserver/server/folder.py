"""The job's folder. One ps holds it, and a file in it is either whole or absent."""

import contextlib
import fcntl
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from psserver.errors import InputError, PSError, first_line
from psserver.store import checkpoint

log = logging.getLogger(__name__)

KEEP = 3

_CHECKPOINT = re.compile(r"checkpoint-(\d+)\.ckpt")
_PARTIAL = ".partial-"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock = (path / ".lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for leftover in path.glob(_PARTIAL + "*"):
                leftover.unlink()
        except BlockingIOError:
            raise InputError(f"another ps-daemon is using {path}; give each job its own --out") from None
        except OSError as error:
            raise InputError(f"cannot use {path} for --out: {first_line(error)}") from None
        self._damaged: set[Path] = set()

    def close(self) -> None:
        self._lock.close()

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """A path to write, which takes the place of `name` once all of it is on the disk."""
        partial = self.path / (_PARTIAL + name)
        try:
            yield partial
            _sync(partial)
            partial.replace(self.path / name)
            _sync(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _checkpoints(self) -> list[tuple[int, Path]]:
        """Newest first, by serial number: steps repeat after a restore."""
        matches = ((_CHECKPOINT.fullmatch(path.name), path) for path in self.path.iterdir())
        return sorted(((int(match[1]), path) for match, path in matches if match), reverse=True)

    def save(self, state: checkpoint.Checkpoint) -> None:
        older = self._checkpoints()
        name = f"checkpoint-{older[0][0] + 1 if older else 1:08}.ckpt"
        with self.replacing(name) as partial, partial.open("wb") as file:
            checkpoint.write(state, file)
        good = [path for _, path in older if path not in self._damaged]
        for path in [*good[KEEP - 1 :], *self._damaged]:
            path.unlink(missing_ok=True)
        self._damaged.clear()

    def load(self) -> checkpoint.Checkpoint | None:
        """The newest good checkpoint; None only if there never was one."""
        for _, path in self._checkpoints():
            try:
                with path.open("rb") as file:
                    return checkpoint.read(file)
            except checkpoint.Damaged as error:
                log.warning("warning: %s is damaged (%s); trying the checkpoint before it", path, error)
                self._damaged.add(path)
            except (InputError, OSError) as error:
                raise InputError(f"cannot read {path}: {first_line(error)}") from None
        if self._damaged:
            raise PSError(f"every checkpoint in {self.path} is damaged; restore one, or start anew in another --out")
        return None


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
