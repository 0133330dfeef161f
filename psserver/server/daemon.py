"""The life of ps 0: start the services, checkpoint as it goes, export at the end, and stop cleanly."""

import contextlib
import logging
import signal
import socket
import sys
import time
from typing import Any

import gevent
from gevent.event import Event
from gevent.queue import Queue

import idl
from predictor import events
from psserver import limits
from psserver.errors import PSError, first_line
from psserver.folder import Folder
from psserver.observe.history import History
from psserver.server.budget import Budget
from psserver.server.changes import await_any
from psserver.server.checkpoints import Checkpoints
from psserver.server.evaluation import Evaluation
from psserver.server.listener import Listener
from psserver.server.live_model import LiveModel
from psserver.server.monitor import Monitor
from psserver.server.options import Options
from psserver.server.peer import Peer
from psserver.server.predict_service import PredictService
from psserver.server.preparation import Prepared
from psserver.server.results import Results
from psserver.server.store_service import StoreService
from psserver.spec import Address
from psserver.store.checkpoint import Checkpoint
from psserver.store.coordinator import Coordinator
from psserver.wire import blobs

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_GOODBYE_SECONDS = 15.0
_EXPORT_RETRY_SECONDS = 5.0


class StartAgain(Exception):
    """A shard has lost its share, so all must go back to the last checkpoint."""


class Daemon:
    def __init__(self, prepared: Prepared, folder: Folder, checkpoint: Checkpoint | None, options: Options) -> None:
        self._prepared, self._folder, self._options = prepared, folder, options
        job, saved = prepared.description.job, {} if checkpoint is None else checkpoint.state
        # The clock keeps generations apart even when a ps starts again with no checkpoint.
        generation = max(time.time_ns() // 10**6, saved.get("generation", 0) + 1)
        queue: Queue[events.Event] = Queue(limits.EVENT_QUEUE)
        coordinator = Coordinator(prepared.rules, generation, time.monotonic, queue.put, log.info)
        monitor = Monitor(coordinator, History.restore(saved.get("history")), timeline=bool(job.timeline))
        self._service = service = StoreService(coordinator, monitor, prepared.description, options, queue.put)
        live = None if prepared.model is None else LiveModel(prepared.model, service)
        self._predict = PredictService(service, queue, live)
        self._evaluation = None if live is None else Evaluation(service, live, job, folder.place)
        self._checkpoints = Checkpoints(service, prepared, folder)
        self._budget = Budget(options.max_in_flight, options.policy.stall_timeout / 3)
        self._signalled = Event()
        if checkpoint is not None:
            service.store.restore(checkpoint)
            monitor.note_checkpoint(coordinator.version)
            applied = coordinator.totals.samples_applied
            log.info("resuming from step %d, with %s samples applied", coordinator.version.step, f"{applied:,}")
        elif prepared.model is not None:
            service.store.initialize(prepared.model.layout, prepared.model.weights.read())
        if service.store.initialized:
            self._budget.capacity = max(options.max_in_flight, blobs.largest_size(service.store.layout))
        if service.leader is not None:
            service.leader.save = self._checkpoints.save
        self.results = Results(service, self._predict, self._evaluation, prepared.description, folder.place)

    def _largest_blob(self) -> int:
        if not self._service.store.initialized:
            return sys.maxsize  # the budget decides
        other = limits.FRAME_BYTES if self._prepared.model is None else limits.PREDICT_BYTES
        return max(blobs.largest_size(self._service.store.layout), other)

    def _new_peer(self) -> Peer:
        return Peer(self._budget, self._largest_blob, trusted=self._options.credentials.token is None)

    def status(self) -> idl.Status:
        return self._service.get_global_status()

    def serve(self, sock: socket.socket) -> None:
        service, leader = self._service, self._service.leader
        for number in (signal.SIGTERM, signal.SIGINT):
            gevent.signal_handler(number, self._signalled.set)
        services = {"Store": service, "Predict": self._predict, "Shards": leader}
        alone = "this ps has no other shards; give every ps the same spec"
        listener = Listener(sock, self._options.policy, self._new_peer, alone, **services)
        log.info("listening on %s", Address(*sock.getsockname()[:2]))
        tasks = [gevent.spawn(loop) for loop in (*self._loops(), self._finish_when_done)]
        out_of_step = Event() if leader is None else leader.out_of_step
        await_any(self._signalled, service.stopping, out_of_step, *tasks)
        if out_of_step.is_set():
            raise StartAgain
        if service.stopping.is_set():
            self._await_goodbyes()
        service.closed = True  # so the last checkpoint holds every upload that was acknowledged
        if service.all_applied.is_set() and not any(task.dead for task in tasks):
            await_any(service.exported, *tasks)
        saved = self._checkpoints.save()
        if leader is not None and not self._signalled.is_set():  # after a signal, they wait for this one's return
            leader.stop_others()
        listener.close()
        if not service.exported.is_set():
            self.results.log_stopwatches()
            with contextlib.suppress(OSError):
                self.results.write_so_far()
        for task in tasks:
            if task.dead and isinstance(failure := task.value or task.exception, BaseException):
                raise failure
        if not saved:
            raise PSError(f"the last checkpoint could not be written to {self._folder.name}")
        if not service.exported.is_set() and service.store.initialized:
            log.info("stopped at step %d; --out %s resumes it", service.coordinator.version.step, self._folder.name)

    def _loops(self) -> list[Any]:
        loops: list[Any] = [
            self._tick,
            self._predict.follow_events,
            self._predict.answer_requests,
            self._checkpoints.keep,
        ]
        if self._evaluation is not None:
            loops += [self._evaluation.take_versions, self._evaluation.score_versions, self.results.keep_events]
        return loops

    def _tick(self) -> None:
        while True:
            self._service.coordinator.expire()
            self._service.notify()
            self._service.monitor.tick()
            if self._service.leader is not None:
                self._service.leader.expire()
            gevent.sleep(_TICK_SECONDS)

    def _await_goodbyes(self) -> None:
        """Workers should hear of the end from the ps, not by finding it gone, and they leave their stopwatches."""
        sessions = self._service.coordinator.sessions
        self._service.notify()
        self._service.changes.wait_until(
            lambda: self._signalled.is_set() or not any(session.status.device for session in sessions.active()),
            _GOODBYE_SECONDS,
        )

    # The end of the job

    def _finish_when_done(self) -> PSError | None:
        """Returning ends the ps."""
        service, name = self._service, self._folder.name
        service.all_applied.wait()
        # Before workers hear of the end, or a crash now would leave work and nobody to do it.
        while not self._checkpoints.save() and service.leader is not None and not service.closed:
            gevent.sleep(1)  # a shard may be lost, and with it the last steps
        service.finished.set()
        self._await_goodbyes()
        while True:
            try:
                self._checkpoints.save()
                self.results.write_all()
                break
            except (OSError, PSError) as error:
                if isinstance(error, PSError) and error.code != idl.ErrorCode.BUSY:
                    return error
                # The result may exist only in this process, so a full disk is waited out.
                log.warning("warning: no results written to %s: %s; trying again", name, first_line(error))
                if self._signalled.wait(_EXPORT_RETRY_SECONDS) or service.stopping.is_set():
                    return PSError(f"cannot write the results to {name}: {first_line(error)}")
        service.exported.set()
        if not self._options.exit_when_done:
            log.info("still serving; psctl stop ends this ps")
            Event().wait()
        return None
