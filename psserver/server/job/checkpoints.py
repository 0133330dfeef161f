"""Writes ps 0's checkpoints while training goes on. The writer is held only to copy slots and tables."""

import logging
import time

from gevent.event import Event
from gevent.lock import Semaphore

from psserver.errors import PSError, first_line
from psserver.server.job import preparation
from psserver.server.job.preparation import Prepared
from psserver.server.monitor import Monitor
from psserver.server.rpc.pools import Pool
from psserver.server.shards.sole import Sole
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import Folder
from psserver.storage.schema import Header, SavedFit
from psserver.tensors.layout import Array, Layout

log = logging.getLogger(__name__)

_CHEAP = 0.1  # of the time


class Checkpoints:
    def __init__(self, role: Sole, monitor: Monitor, prepared: Prepared, folder: Folder) -> None:
        self._role, self._monitor, self._prepared, self._folder = role, monitor, prepared, folder
        self._disk, self._saving, self._hurried = Pool(1), Semaphore(), Event()
        self._superseded, self._affordable_at = False, 0.0

    def keep(self) -> None:
        while True:
            hurried = self._hurried.wait(self._prepared.description.job.checkpoint_every)
            self._hurried.clear()
            began = time.monotonic()
            self.save(again=hurried)
            self._affordable_at = began + (time.monotonic() - began) / _CHEAP

    def hurry(self) -> None:
        """Has the next one written now, if that is cheap."""
        if time.monotonic() >= self._affordable_at:
            self._hurried.set()

    def save(self, *, again: bool = False) -> bool:
        """Whether the folder now has the version that was current. `again` is for a change that made no version."""
        store, monitor = self._role.store, self._monitor
        with self._saving:
            try:
                with self._role.writer:
                    version = store.coordinator.version
                    if not store.initialized or self._superseded or (version == monitor.checkpointed and not again):
                        return True
                    saved = store.checkpoint(self._prepared.for_checkpoint(), monitor.history.save())
                    whole = self._role.request_state(slots=True)
                saved.arrays = whole(saved.arrays)
                self._disk.run(lambda: self._folder.save(saved))
            except (OSError, MemoryError, PSError) as error:
                return self._failed(error)
            monitor.note_checkpoint(version)
            return True

    def header(self, layout: Layout, fit: SavedFit) -> Header:
        """For the weights of a script's call, with no data leased."""
        job = preparation.for_script(self._prepared.given, fit).for_checkpoint()
        header = self._role.store.header(job, self._monitor.history.save(), layout)
        header["fit"], header["coordinator"]["cursor"], header["coordinator"]["unapplied"] = fit, 0, []
        return header

    def supersede(self, layout: Layout, weights: list[Array], fit: SavedFit) -> bool:
        """Writes the start of a script's next call, which is this process's last checkpoint."""
        with self._saving:
            saved = Checkpoint(self.header(layout, fit), weights)
            try:
                self._disk.run(lambda: self._folder.save(saved))
            except OSError as error:
                return self._failed(error)
            self._superseded = True
            return True

    def _failed(self, error: Exception) -> bool:
        log.warning("warning: no checkpoint written to %s: %s", self._folder.name, first_line(error))
        return False
