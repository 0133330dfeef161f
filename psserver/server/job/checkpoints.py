"""Writes ps 0's checkpoints while training goes on. The writer is held only to copy slots and tables."""

import contextlib
import time

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

from psserver.errors import PSError, first_line
from psserver.observe import text
from psserver.server.job import preparation
from psserver.server.job.durability import Durability
from psserver.server.job.preparation import Prepared
from psserver.server.monitor import Monitor
from psserver.server.rpc.pools import Pool
from psserver.server.shards.sole import Sole
from psserver.storage import places, remote
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import Folder
from psserver.storage.schema import Header, SavedFit
from psserver.tensors.layout import Layout

_CHEAP = 0.1  # of the time
_LOOK_SECONDS, _RETRY_SECONDS = 1.0, 5.0


class Checkpoints:
    def __init__(
        self, role: Sole, monitor: Monitor, prepared: Prepared, folder: Folder, durability: Durability
    ) -> None:
        self.failure: str | None = None  # of the last try
        self.overflowed = False
        self._role, self._monitor, self._prepared, self._folder = role, monitor, prepared, folder
        self._durability, self._disk, self._saving, self._hurried = durability, Pool(1), Semaphore(), Event()
        self._superseded, self._affordable_at, self._is_local = False, 0.0, not remote.is_url(folder.name)

    def keep(self) -> None:
        every = self._prepared.description.job.checkpoint_every
        while True:
            hurried = self._hurried.wait(min(every, _RETRY_SECONDS) if self.failure else every)
            self._hurried.clear()
            began = time.monotonic()
            if not self.save(again=hurried):
                gevent.sleep(min(every, max(_LOOK_SECONDS, time.monotonic() - began)))
            self._affordable_at = began + (time.monotonic() - began) / _CHEAP

    def keep_folder(self) -> None:
        """Writes another checkpoint at once, if the folder or the newest one is deleted."""
        while True:
            gevent.sleep(_LOOK_SECONDS)
            with self._saving:
                if self._is_local and not self.failure and not self._disk.run(self._is_intact):
                    self.demand()

    def _is_intact(self) -> bool:
        with contextlib.suppress(OSError):
            return self._folder.is_intact()
        return False

    def demand(self) -> None:
        self._hurried.set()

    def hurry(self) -> None:
        """Has the next one written now, if that is cheap."""
        if time.monotonic() >= self._affordable_at:
            self.demand()

    def problem(self) -> str | None:
        if self.failure is None:
            return None
        age = self._monitor.checkpoint_age
        return f"{self.failure}; " + ("there is none yet" if age is None else f"the last is {text.duration(age)} old")

    def save(self, *, again: bool = False) -> bool:
        """Writes the current version, and returns whether that worked. `again` is for a change that made no version."""
        store, monitor = self._role.store, self._monitor
        with self._saving:
            if not store.initialized or self._superseded:
                return True
            try:
                intact = self._disk.run(self._folder.is_intact)
                with self._role.writer:
                    if (version := store.coordinator.version) == monitor.checkpointed and intact and not again:
                        return self._succeeded()
                    saved = store.checkpoint(self._prepared.for_checkpoint(), monitor.history.save())
                    whole = self._role.request_state(slots=True)
                    self._durability.begin_segment()
                saved.arrays, saved.state["time"] = whole(saved.arrays), time.time()
                self._disk.run(lambda: self._write(saved))
                self._durability.note_checkpoint(version.step)
            except (OSError, MemoryError, PSError) as error:
                return self._failed(error)
            monitor.note_checkpoint(version)
            return self._succeeded()

    def _write(self, saved: Checkpoint) -> None:
        self.overflowed = bool(name := saved.overflowed())
        if self.overflowed:
            raise PSError(f"tensor {name!r} has overflowed, so the good ones are kept; resume at a lower learning rate")
        self._save_making_room(saved)

    def _save_making_room(self, saved: Checkpoint) -> None:
        try:
            self._folder.save(saved)
        except OSError as error:
            if not places.is_full(error):
                raise
            self._durability.make_room()
            self._folder.save(saved)

    def header(self, layout: Layout, fit: SavedFit) -> Header:
        """Makes the header for the weights of a script's call, with no data leased."""
        job = preparation.for_script(self._prepared.given, fit, self._prepared.description.identity).for_checkpoint()
        header = self._role.store.header(job, self._monitor.history.save(), layout)
        header["plan"] = fit["plan"]
        header["fit"], header["coordinator"]["cursor"], header["coordinator"]["unapplied"] = fit, 0, []
        return header

    def supersede(self, saved: Checkpoint) -> bool:
        """Writes the start of the next run, which is this one's last checkpoint."""
        with self._saving:
            try:
                self._disk.run(lambda: self._save_making_room(saved))
                self.failure = None
            except OSError as error:
                return self._failed(error)
            self._superseded = True
        self.remove_older()
        return self._succeeded()

    def remove_older(self) -> None:
        """Frees the room of checkpoints from a call of `fit` that is over. Its result is a file of its own."""
        with self._saving, contextlib.suppress(OSError):
            if not self.failure:
                self._disk.run(self._folder.remove_older)

    def _succeeded(self) -> bool:
        self.failure = None
        return True

    def _failed(self, error: Exception) -> bool:
        self.failure = f"no checkpoint written to {self._folder.name}: {first_line(error)}"
        self._monitor.health.problems()
        return False
