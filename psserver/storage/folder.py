"""The checkpoints in a job's folder."""

import contextlib
import logging
import re
import secrets
from pathlib import Path

from psserver.errors import InputError, PSError, first_line
from psserver.storage import checkpoint, places, remote

log = logging.getLogger(__name__)

KEEP = 3
MODEL = "model.keras"
SAFETENSORS = "model.safetensors"  # in place of that, for a PyTorch loop
TEMPLATE = "untrained.keras"  # of a script's job: the model that its checkpoints' weights belong to
FINISHED_MARK = ".finished"  # of a script that has run to its end, and begun no call since

_IDENTITY = ".job"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)\.ckpt")


class Folder:
    def __init__(self, name: str) -> None:
        self.name, self.place = name, places.at(name)
        self.notices: list[str] = []  # what reading it has found, for the job's events
        self._damaged: set[str] = set()
        self._newest: str | None = None

    @classmethod
    def claimed(cls, name: str) -> "Folder":
        """Opens a folder for the one ps that may write to it."""
        folder = cls(name)
        try:
            folder.place.claim()
        except places.Taken:
            raise InputError(f"another ps-daemon is using {name}; give each job its own --out") from None
        except OSError as error:
            raise InputError(f"cannot use {name} for --out: {first_line(error)}") from None
        return folder

    def warn(self, notice: str) -> None:
        log.warning("warning: %s", notice)
        self.notices.append(notice)

    def identity(self) -> str:
        """Gives a job with no checkpoint its identity, which is the same if the ps starts again before its first."""
        with contextlib.suppress(OSError), self.place.reading(_IDENTITY) as path:
            return path.read_text(errors="replace")[:64]
        made = secrets.token_hex(8)
        with contextlib.suppress(OSError), self.place.replacing(_IDENTITY) as path:  # checkpoints warn of a full disk
            path.write_text(made)
        return made

    def is_intact(self) -> bool:
        """Says whether the folder and its newest checkpoint are still there."""
        return self.place.hold() and (self._newest is None or self._newest in self._names())

    def _names(self) -> list[str]:
        with contextlib.suppress(FileNotFoundError):
            return self.place.names()
        return []

    def _checkpoints(self, names: list[str]) -> list[tuple[int, str]]:
        """Lists the checkpoints, newest first by serial number: steps repeat after a restore."""
        matches = map(_CHECKPOINT.fullmatch, names)
        return sorted(((int(match[1]), match[0]) for match in matches if match), reverse=True)

    def newest(self) -> str | None:
        return next((name for _, name in self._checkpoints(self._names())), None)

    def save(self, state: checkpoint.Checkpoint) -> None:
        older = self._checkpoints(self._names())
        name = f"checkpoint-{older[0][0] + 1 if older else 1:08}.ckpt"
        good = [name for _, name in older if name not in self._damaged]
        while True:
            try:
                with self.place.replacing(name) as partial, partial.open("wb") as file:
                    checkpoint.write(state, file)
                break
            except OSError as error:
                if not places.is_full(error) or len(good) < 2:
                    raise
                self.place.remove(good.pop())  # the oldest makes room, and the newest always stays
        self._newest = name
        for name in [*good[KEEP - 1 :], *self._damaged]:
            self.place.remove(name)
        self._damaged.clear()

    def remove_older(self) -> None:
        """Leaves only the newest checkpoint."""
        for _, name in self._checkpoints(self._names())[1:]:
            self.place.remove(name)

    def read(self, name: str) -> checkpoint.Checkpoint:
        try:
            with self.place.reading(name) as path, path.open("rb") as file:
                return checkpoint.read(file)
        except (InputError, OSError) as error:
            raise InputError(f"cannot read {self.name}/{name}: {first_line(error)}") from None

    def load(self) -> checkpoint.Checkpoint | None:
        """Reads the newest good checkpoint. Returns None only if there never was one."""
        try:
            names = [name for _, name in self._checkpoints(self.place.names())]
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {first_line(error)}") from None
        for name in names:
            try:
                found, self._newest = self.read(name), name
                return found
            except checkpoint.Damaged as error:
                self.warn(f"{self.name}/{name} is damaged ({error}); trying the checkpoint before it")
                self._damaged.add(name)
        if self._damaged:
            raise PSError(f"every checkpoint in {self.name} is damaged; restore one, or start anew in another --out")
        return None


def is_checkpoint_name(source: str) -> bool:
    return source.lower().endswith(".ckpt") or (not remote.is_url(source) and Path(source).is_file())


def find_checkpoint(source: str) -> checkpoint.Checkpoint:
    """Reads the checkpoint of this name, or the newest in this folder, without its log. The job may be running."""
    if is_checkpoint_name(source):
        folder, _, name = source.rpartition("/")
        try:
            return Folder(folder or ".").read(name)
        except checkpoint.Damaged as error:
            raise InputError(f"{source} is not a whole checkpoint: {error}") from None
    if (found := Folder(source).load()) is None:
        raise InputError(f"{source} holds no checkpoint; give a job's --out")
    return found
