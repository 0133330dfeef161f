"""Where a job's files lie: a local folder, or one on a remote store. A file in either is whole or absent.

Every failure is an OSError. Remote calls take time, so a ps makes them off its hub.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import xxhash

from psserver.storage import remote

LOCK = ".lock"

_PARTIAL = ".partial-"
_WHOLE_PUTS = {"s3", "gs", "gcs", "abfs"}  # an object appears only once all of it is there, and renaming copies
_SETTLE_SECONDS, _RENEW_SECONDS, _ABANDONED_SECONDS = 1.0, 2.0, 8.0


class Taken(OSError):
    """Another ps holds this place."""


class LocalPlace:
    def __init__(self, name: str) -> None:
        self.name, self._path = name, Path(name)
        self._lock: IO[str] | None = None
        self._name_lock: IO[str] | None = None

    def claim(self) -> None:
        self._lock_name()
        self._lock_folder()
        for leftover in self._path.glob(_PARTIAL + "*"):
            leftover.unlink()

    def is_claimed(self) -> bool:
        """Tells whether a living ps holds the folder."""
        try:
            with (self._path / LOCK).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def _lock_name(self) -> None:
        """Takes a lock on this machine that outlives the folder: one byte, of a file that stays empty."""
        byte = xxhash.xxh32_intdigest(os.fsencode(self._path.resolve()))
        try:
            self._name_lock = Path(tempfile.gettempdir(), f"psserver-folders-{os.getuid()}.lock").open("a")  # noqa: SIM115
            fcntl.lockf(self._name_lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
        except BlockingIOError:
            raise Taken from None
        except OSError:
            pass  # the lock in the folder is the one that matters

    def _lock_folder(self) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        lock = (self._path / LOCK).open("a")
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            raise Taken("another ps-daemon has taken it over") from None
        with contextlib.suppress(OSError):
            sync(self._path.resolve().parent)
        self._lock = lock

    def hold(self) -> bool:
        """Makes a claimed folder anew if it was deleted. False if it was."""
        with contextlib.suppress(FileNotFoundError):
            if self._lock is None or os.path.samestat(os.fstat(self._lock.fileno()), (self._path / LOCK).stat()):
                return True
        self._lock_folder()
        return False

    def release(self) -> None:
        for lock in filter(None, (self._lock, self._name_lock)):
            lock.close()
        self._lock = None

    def names(self) -> list[str]:
        return [path.name for path in self._path.iterdir()]

    def stamp(self, name: str) -> object:
        """Tells a file from an earlier one of the same name."""
        status = (self._path / name).stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def remove(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        yield self._path / name

    @contextlib.contextmanager
    def growing(self, name: str) -> Iterator[Path]:
        """Gives a path to write in place, for a file that readers hold open and that a crash may spoil."""
        (self._path / name).parent.mkdir(exist_ok=True)
        yield self._path / name

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Gives a path to write, which takes the place of `name` once all of it is on the disk."""
        final = self._path / name
        partial = final.with_name(_PARTIAL + final.name)
        self.hold()
        try:
            final.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            sync(partial)
            partial.replace(final)
            sync(final.parent)
        finally:
            partial.unlink(missing_ok=True)


def is_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def sync(path: Path) -> None:
    """Has a file, or a folder's list of names, reach the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_open(descriptor)
    except OSError as error:
        # Some network and shared file systems cannot sync a folder. Their server keeps the names.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def sync_open(descriptor: int) -> None:
    """Has an open file reach the disk. On macOS, fsync leaves it in the drive's cache."""
    if (full_sync := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY):  # as on a network share
                raise
    os.fsync(descriptor)


def state_folder() -> Path:
    """Names the folder for what must stay on this machine, outside any job's folder."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "psserver")  # noqa: PTH111


def file_system(path: Path) -> str | None:
    """Names the type of a path's file system, where the system lists its mounts."""
    with contextlib.suppress(OSError):
        device = path.stat().st_dev
        for fields in map(str.split, Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()):
            if fields[2] == f"{os.major(device)}:{os.minor(device)}":
                return fields[fields.index("-") + 1]
    return None


class RemotePlace:
    """Such stores have no locks, so the holder keeps rewriting a file, and a newcomer watches whether it changes."""

    def __init__(self, name: str, sleep: Callable[[float], None] = time.sleep) -> None:
        self.name, self._sleep = name.rstrip("/"), sleep
        self._store, self._root = remote.open_store(name)
        protocols = self._store.protocol
        self._puts_whole = bool(_WHOLE_PUTS & ({protocols} if isinstance(protocols, str) else set(protocols)))
        self._holder = b""
        self._released, self._turn = threading.Event(), threading.Lock()

    def _at(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _lock_text(self) -> bytes | None:
        with remote.as_os_error(), contextlib.suppress(FileNotFoundError):
            return bytes(self._store.cat_file(self._at(LOCK)))
        return None

    def is_claimed(self) -> bool:
        """Tells whether a living ps holds the folder, by watching its lock for some seconds."""
        seen = self._lock_text()
        for _ in range(0 if seen is None else int(_ABANDONED_SECONDS)):
            self._sleep(1)
            if self._lock_text() not in (seen, None):
                return True
        return False

    def claim(self) -> None:
        if self.is_claimed():
            raise Taken
        self._holder = secrets.token_hex(8).encode()
        with remote.as_os_error():
            if not self._puts_whole:
                self._store.makedirs(self._root, exist_ok=True)
            self._store.pipe_file(self._at(LOCK), self._holder)
        self._sleep(_SETTLE_SECONDS)  # of those that found it free together, the last to write has it (Fischer's lock)
        self._check_held()
        threading.Thread(target=self._keep_renewing, name="psserver-lock", daemon=True).start()
        for name in self.names():
            if name.startswith(_PARTIAL):
                self.remove(name)

    def hold(self) -> bool:
        """Does nothing, since the renewals make the lock anew."""
        return True

    def renew(self) -> None:
        with self._turn:
            self._check_held()
            if not self._released.is_set():
                with remote.as_os_error():
                    self._store.pipe_file(self._at(LOCK), self._holder + secrets.token_hex(8).encode())

    def _keep_renewing(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            with contextlib.suppress(OSError):
                self.renew()

    def _check_held(self) -> None:
        if self._holder and not (self._lock_text() or self._holder).startswith(self._holder):
            raise Taken("another ps-daemon has taken it over")

    def release(self) -> None:
        self._released.set()
        with self._turn, contextlib.suppress(OSError):
            if self._holder:
                self._check_held()
                self.remove(LOCK)

    def names(self) -> list[str]:
        with remote.as_os_error():
            return [path.rstrip("/").rpartition("/")[2] for path in self._store.ls(self._root, detail=False)]

    def stamp(self, name: str) -> object:
        with remote.as_os_error():
            return self._store.info(self._at(name))

    def remove(self, name: str) -> None:
        with remote.as_os_error(), contextlib.suppress(FileNotFoundError):
            self._store.rm(self._at(name))

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="psserver-") as folder:
            with remote.as_os_error():
                self._store.get_file(self._at(name), str(Path(folder, name)))
            yield Path(folder, name)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="psserver-") as folder:
            local, final = Path(folder, Path(name).name), self._at(name)
            yield local
            with self._turn:
                self._check_held()
            with remote.as_os_error():
                if self._puts_whole:
                    self._store.put_file(str(local), final)
                    return
                self._store.makedirs(final.rpartition("/")[0], exist_ok=True)
                self._store.put_file(str(local), self._at(_PARTIAL + local.name))
                self.remove(name)  # HDFS does not rename over a file; a checkpoint's name is always new
                self._store.mv(self._at(_PARTIAL + local.name), final)


Place = LocalPlace | RemotePlace


def at(name: str) -> Place:
    return RemotePlace(name) if remote.is_url(name) else LocalPlace(name)
