"""Serves as a ps: ps 0, which outlives its runs, or another shard."""

import contextlib
import gc
import logging
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any

import gevent
from gevent.event import Event

import idl
from psserver import limits, recovery
from psserver.config import commands
from psserver.config.spec import Address
from psserver.errors import PSError
from psserver.observe.ending import Ending
from psserver.server.job.live_model import LiveModel
from psserver.server.job.preparation import Prepared, prepare
from psserver.server.options import Options
from psserver.server.rpc.budget import Budget
from psserver.server.rpc.changes import await_any, raise_failure
from psserver.server.rpc.listener import Listener
from psserver.server.rpc.peer import Peer
from psserver.server.run import Run
from psserver.server.services.batcher import Batcher
from psserver.server.shards.follower import Follower
from psserver.storage.checkpoint import Checkpoint
from psserver.storage.folder import Folder
from psserver.tensors import buffers
from psserver.timing import Stopwatch
from psserver.wire import blobs

log = logging.getLogger(__name__)


@contextlib.contextmanager
def _serving(
    sock: socket.socket, options: Options, elsewhere: str, new_peer: Callable[[], Peer]
) -> Iterator[tuple[Listener, Event]]:
    """Listens. Gives the listener, and the event that a signal sets."""
    signalled = Event()
    for number in commands.ending_signals():
        gevent.signal_handler(number, signalled.set)
    with contextlib.closing(Listener(sock, options.policy, new_peer, elsewhere)) as listener:
        log.info(
            "listening on %s%s", Address(*sock.getsockname()[:2]), f", as ps {options.index}" * bool(options.index)
        )
        yield listener, signalled


def follow(sock: socket.socket, leader: Address, options: Options) -> None:
    """Serves as any ps but the first."""
    role = Follower(leader, options)
    with _serving(sock, options, role.elsewhere, role.new_peer) as (listener, signalled):
        listener.offer(Store=role, Predict=role, Fits=role, Shards=role)
        await_any(task := gevent.spawn(role.run), signalled)
        role.stop(signalled=not task.dead)
    raise_failure(task)


def _free_memory() -> None:
    gc.collect()
    buffers.drop_unused()


class Server:
    """Ps 0 for as long as its process lives: the sockets, the sessions and the page. Its run can be replaced."""

    def __init__(self, prepared: Prepared, folder: Folder, checkpoint: Checkpoint | None, options: Options) -> None:
        self.folder, self.options, self.stopwatch = folder, options, Stopwatch(has_step=False)
        self.batcher, self.ending = Batcher(self._live_model, self.stopwatch), Ending(options.script)
        self._run, self._on_new_run = Run(self, prepared, checkpoint), list[Callable[[Run], None]]()
        store = self._run.role.store
        for notice in folder.notices:
            self._run.monitor.history.add_event(time.time(), notice)
        if checkpoint is not None:
            step, applied = store.coordinator.version.step, store.coordinator.totals.samples_applied
            self._run.monitor.say(f"resuming from step {step}, with {applied:,} samples applied")
        room = max(options.max_in_flight, blobs.largest_size(store.layout) if store.initialized else 0)
        self._budget = Budget(room, options.policy.stall_timeout / 3)

    def replace_run(self, checkpoint: Checkpoint) -> Run:
        """Starts a run from a checkpoint that is on the disk. Calls that wait on the old one are told to try again."""
        old = self._run
        self._run = run = Run(self, prepare(old.given, checkpoint, "cpu"), checkpoint)
        run.lifecycle.take_over(old.lifecycle)
        for connect in self._on_new_run:
            connect(run)
        old.role.release_callers()
        if old.role.store.initialized and old.role.store.layout.nbytes > limits.MIB:
            # Its parts refer to each other, so its weights would stay until Python's rare full collection.
            gevent.spawn_later(0.1, _free_memory)
            gevent.spawn_later(1.5 * limits.PARK_SECONDS, _free_memory)
        return run

    def _live_model(self) -> LiveModel[Any]:
        if self._run.live_model is None:
            raise PSError("this ps is a plain store (--model none), so it cannot predict", idl.ErrorCode.NOT_READY)
        return self._run.live_model()

    def _new_peer(self) -> Peer:
        return Peer(self._budget, lambda: self._run.largest_blob(), trusted=self.options.credentials.token is None)

    def serve_http(self, sock: socket.socket, name: str) -> None:
        from psserver.server.web import http, models, watching

        page = watching.Watching(self._run.results, self.folder.place)

        def show(run: Run) -> None:
            page.results, run.runner.before_exit = run.results, page.show_the_end

        show(self._run)
        self._on_new_run.append(show)
        http.serve(sock, [models.Models(name, self.batcher), page], self.options)

    def serve(self, sock: socket.socket) -> None:
        self._run.results.begin()
        gevent.spawn(self.batcher.answer_requests)
        with _serving(sock, self.options, self._run.role.elsewhere, self._new_peer) as (listener, signalled):
            listener.offer(**self._run.services)
            self._on_new_run.append(lambda run: listener.offer(**run.services))
            run = None
            while run is not self._run:
                run = self._run
                run.runner.run(run.loops, signalled, exit_when_done=self.options.exit_when_done)
        with contextlib.suppress(OSError):  # the last checkpoint is written, or that would have raised
            recovery.forget_log_place(self.folder)
