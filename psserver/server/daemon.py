"""The life of a ps: start the services, checkpoint as it goes, export at the end, and stop cleanly."""

import json
import logging
import signal
import socket
import sys
import time
from dataclasses import dataclass
from typing import Any

import gevent
from gevent.event import Event
from gevent.lock import Semaphore
from gevent.queue import Queue

from predictor import events
from psserver import limits
from psserver.errors import PSError, first_line
from psserver.server import summary
from psserver.server.budget import Budget
from psserver.server.folder import Folder
from psserver.server.listener import Listener, Policy
from psserver.server.peer import Peer
from psserver.server.pools import Pool
from psserver.server.predict_service import PredictService
from psserver.server.preparation import Prepared
from psserver.server.store_service import StoreService
from psserver.spec import Address
from psserver.store.checkpoint import Checkpoint
from psserver.store.coordinator import Coordinator
from psserver.wire import blobs

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_GOODBYE_SECONDS = 15.0
_EXPORT_RETRY_SECONDS = 5.0


@dataclass(frozen=True)
class Options:
    policy: Policy
    token: str | None
    max_in_flight: int
    exit_when_done: bool


def _await_any(*ends: Any) -> None:
    gevent.wait(ends, count=1)


class Daemon:
    def __init__(self, prepared: Prepared, folder: Folder, checkpoint: Checkpoint | None, options: Options) -> None:
        self._prepared, self._folder, self._options = prepared, folder, options
        # The clock keeps generations apart even when a ps starts again with no checkpoint.
        generation = max(time.time_ns() // 10**6, checkpoint.state["generation"] + 1 if checkpoint else 0)
        queue: Queue[events.Event] = Queue(limits.EVENT_QUEUE)
        coordinator = Coordinator(prepared.rules, generation, time.monotonic, queue.put, log.info)
        self._store = StoreService(coordinator, prepared.description, options.token, queue.put)
        self._predict = PredictService(self._store, queue, prepared.model)
        self._budget = Budget(options.max_in_flight, options.policy.stall_timeout / 3)
        self._disk, self._saving = Pool(1), Semaphore()
        self._signalled = Event()
        if checkpoint is not None:
            self._store.store.restore(checkpoint)
            self._store.checkpointed = coordinator.version
            applied = coordinator.totals.samples_applied
            log.info("resuming from step %d, with %s samples applied", coordinator.version.step, f"{applied:,}")
        elif prepared.model is not None:
            self._store.store.initialize(prepared.model.layout, prepared.model.read())
        if self._store.store.initialized and self._largest_upload() > options.max_in_flight:
            self._budget.capacity = self._largest_upload()

    def _largest_upload(self) -> int:
        return blobs.largest_size(self._store.store.weights.layout)

    def _largest_blob(self) -> int:
        if not self._store.store.initialized:
            return sys.maxsize  # the budget decides
        return max(
            self._largest_upload(),
            limits.FRAME_BYTES if self._prepared.model is None else limits.PREDICT_BYTES,
        )

    def _new_peer(self) -> Peer:
        return Peer(self._budget, self._largest_blob, trusted=self._options.token is None)

    def serve(self, sock: socket.socket) -> None:
        store = self._store
        for number in (signal.SIGTERM, signal.SIGINT):
            gevent.signal_handler(number, self._signalled.set)
        listener = Listener(sock, self._options.policy, self._new_peer, Store=store, Predict=self._predict)
        log.info("listening on %s", Address(*sock.getsockname()[:2]))
        loops = (
            self._predict.follow_events,
            self._predict.answer_requests,
            self._tick,
            self._keep_checkpoints,
        )
        tasks = [gevent.spawn(loop) for loop in (*loops, self._finish_when_done)]
        _await_any(self._signalled, store.stopping, *tasks)
        if store.stopping.is_set():
            self._await_goodbyes()
        listener.close()
        store.closed = True  # so the last checkpoint holds every upload that was acknowledged
        if store.all_applied.is_set():
            _await_any(store.exported, tasks[-1])
        saved = self._checkpoint()
        if not store.exported.is_set():
            log.info("stopwatches\n%s", summary.tables(store.get_global_status()))
        for task in tasks:
            if task.dead and isinstance(failure := task.value or task.exception, BaseException):
                raise failure
        if not saved:
            raise PSError(f"the last checkpoint could not be written to {self._folder.path}")
        if not store.exported.is_set() and store.store.initialized:
            log.info("stopped at step %d; --out %s resumes it", store.coordinator.version.step, self._folder.path)

    def _tick(self) -> None:
        while True:
            self._store.coordinator.expire()
            self._store.notify()
            gevent.sleep(_TICK_SECONDS)

    def _await_goodbyes(self) -> None:
        """Workers should hear of the end from the ps, not by finding it gone, and they leave their stopwatches."""
        sessions = self._store.coordinator.sessions
        self._store.notify()
        self._store.wait_until(
            lambda: self._signalled.is_set() or not any(session.status.device for session in sessions.active()),
            _GOODBYE_SECONDS,
        )

    # Checkpoints

    def _keep_checkpoints(self) -> None:
        every = self._prepared.description.job.checkpoint_every
        assert every is not None
        while True:
            gevent.sleep(every)
            self._checkpoint()

    def _checkpoint(self) -> bool:
        """Whether the disk now has the version that was current. The writer is held only to copy the slots."""
        store = self._store
        with self._saving:
            try:
                with store.writer:
                    version = store.coordinator.version
                    if not store.store.initialized or version == store.checkpointed:
                        return True
                    state = store.store.checkpoint(self._prepared.for_checkpoint())
                self._disk.run(lambda: self._folder.save(state))
            except (OSError, MemoryError) as error:
                log.warning("warning: no checkpoint written to %s: %s", self._folder.path, first_line(error))
                return False
            store.checkpointed = version
            return True

    # The end of the job

    def _finish_when_done(self) -> PSError | None:
        """Returning ends the ps."""
        self._store.all_applied.wait()
        self._checkpoint()  # before workers hear of the end, or a crash now would leave work and nobody to do it
        self._store.finished.set()
        self._await_goodbyes()
        while True:
            try:
                self._checkpoint()
                self._export()
                break
            except OSError as error:
                # The result may exist only in this process, so a full disk is waited out.
                log.warning(
                    "warning: no results written to %s: %s; trying again",
                    self._folder.path,
                    first_line(error),
                )
                if self._signalled.wait(_EXPORT_RETRY_SECONDS) or self._store.stopping.is_set():
                    return PSError(f"cannot write the results to {self._folder.path}: {first_line(error)}")
            except PSError as error:
                return error
        self._store.exported.set()
        if not self._options.exit_when_done:
            log.info("still serving; psctl stop ends this ps")
            Event().wait()
        return None

    def _export(self) -> None:
        model, folder = self._prepared.model, self._folder
        assert model is not None

        def save_and_score() -> dict[str, float | None]:
            with folder.replacing("model.keras") as path:
                model.save(path)
            return model.evaluate()

        _, scores = self._predict.on_live_model(save_and_score)
        status = self._store.get_global_status()
        document = summary.document(status, self._prepared.description, scores)
        with folder.replacing("summary.json") as path:
            path.write_text(json.dumps(document, indent=2) + "\n")
        log.info("stopwatches\n%s", summary.tables(status))
        for line in summary.closing_lines(document, folder.path):
            log.info("%s", line)
