"""Writes ps 0's checkpoints while training goes on. The writer is held only to copy slots and tables."""

import logging

import gevent
from gevent.lock import Semaphore

from psserver.errors import PSError, first_line
from psserver.server.job.preparation import Prepared
from psserver.server.monitor import Monitor
from psserver.server.rpc.pools import Pool
from psserver.server.shards.sole import Sole
from psserver.storage.folder import Folder

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, role: Sole, monitor: Monitor, prepared: Prepared, folder: Folder) -> None:
        self._role, self._monitor, self._prepared, self._folder = role, monitor, prepared, folder
        self._disk, self._saving = Pool(1), Semaphore()

    def keep(self) -> None:
        while True:
            gevent.sleep(self._prepared.description.job.checkpoint_every)
            self.save()

    def save(self) -> bool:
        """Whether the folder now has the version that was current."""
        store, monitor = self._role.store, self._monitor
        with self._saving:
            try:
                with self._role.writer:
                    version = store.coordinator.version
                    if not store.initialized or version == monitor.checkpointed:
                        return True
                    saved = store.checkpoint(self._prepared.for_checkpoint(), monitor.history.save())
                    whole = self._role.request_state(slots=True)
                saved.arrays = whole(saved.arrays)
                self._disk.run(lambda: self._folder.save(saved))
            except (OSError, MemoryError, PSError) as error:
                log.warning("warning: no checkpoint written to %s: %s", self._folder.name, first_line(error))
                return False
            monitor.note_checkpoint(version)
            return True
