"""Writes ps 0's checkpoints while training goes on. The writer is held only to copy slots and tables."""

import logging

import gevent
from gevent.lock import Semaphore

from psserver.errors import PSError, first_line
from psserver.folder import Folder
from psserver.server.pools import Pool
from psserver.server.preparation import Prepared
from psserver.server.store_service import StoreService

log = logging.getLogger(__name__)


class Checkpoints:
    def __init__(self, service: StoreService, prepared: Prepared, folder: Folder) -> None:
        self._service, self._prepared, self._folder = service, prepared, folder
        self._disk, self._saving = Pool(1), Semaphore()

    def keep(self) -> None:
        every, leader = self._prepared.description.job.checkpoint_every, self._service.leader
        assert every is not None
        if leader is not None:
            # Any shard's restart goes back to a checkpoint, and a plain store would have to be initialized anew.
            while not leader.changes.wait_until(lambda: leader.complete):
                pass
            self.save()
        while True:
            gevent.sleep(every)
            self.save()

    def save(self) -> bool:
        """Whether the folder now has the version that was current."""
        service, monitor, leader = self._service, self._service.monitor, self._service.leader
        with self._saving:
            try:
                with service.writer:
                    version = service.coordinator.version
                    if not service.store.initialized or version == monitor.checkpointed:
                        return True
                    saved = service.store.checkpoint(self._prepared.for_checkpoint())
                    saved.state["history"] = monitor.history.save()
                    ticket = 0 if leader is None else leader.journal.send_state(slots=True)
                if leader is not None:
                    saved.arrays = leader.whole(saved.arrays, ticket)
                self._disk.run(lambda: self._folder.save(saved))
            except (OSError, MemoryError, PSError) as error:
                log.warning("warning: no checkpoint written to %s: %s", self._folder.name, first_line(error))
                return False
            monitor.note_checkpoint(version)
            return True
