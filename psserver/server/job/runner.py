"""Runs a job on ps 0: keeps its clock, exports at its end, and stops it cleanly."""

import logging
import math
from collections.abc import Callable, Sequence

import gevent
from gevent.event import Event

import idl
from psserver.errors import PSError, first_line
from psserver.observe.ending import STOPPED
from psserver.server.job.checkpoints import Checkpoints
from psserver.server.job.lifecycle import Lifecycle
from psserver.server.job.results import Results
from psserver.server.monitor import Monitor
from psserver.server.rpc.changes import await_any, raise_failure
from psserver.server.shards.sole import Sole, StartAgain

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
_GOODBYE_SECONDS, _BETWEEN_CALLS_SECONDS, _STOP_RESULT_SECONDS = 15.0, 1.0, 2.0
_EXPORT_RETRY_SECONDS = 5.0


class Runner:
    def __init__(
        self, role: Sole, lifecycle: Lifecycle, monitor: Monitor, checkpoints: Checkpoints, results: Results
    ) -> None:
        self._role, self._lifecycle, self._monitor = role, lifecycle, monitor
        self._checkpoints, self._results = checkpoints, results
        self._unwritten: str | None = None
        self.before_exit: Callable[[], None] = lambda: None
        monitor.health.watch("results", lambda: self._unwritten)

    def run(self, loops: Sequence[Callable[[], object]], signalled: Event, *, exit_when_done: bool) -> None:
        """Runs until another run replaces this one, the ps is to end, or any of `loops` returns."""
        lifecycle, self._signalled, self._exit_when_done = self._lifecycle, signalled, exit_when_done
        own = self._role.run, self._tick, self._checkpoints.keep, self._checkpoints.keep_folder, self._finish_when_done
        tasks = [gevent.spawn(loop) for loop in (*own, *loops)]
        await_any(signalled, lifecycle.stopping, lifecycle.replaced, *tasks)
        if lifecycle.stopping.is_set():
            self._await_goodbyes()
        if lifecycle.replaced.is_set():
            gevent.killall(tasks, block=False)
            return
        if any(isinstance(task.value, StartAgain) for task in tasks) and not signalled.is_set():
            raise StartAgain
        lifecycle.closed = True  # so the last checkpoint holds every upload that was acknowledged
        if lifecycle.all_applied.is_set() and not any(task.dead for task in tasks):
            await_any(lifecycle.exported, *tasks)
        saved = self._checkpoints.save()
        self._role.stop(signalled=signalled.is_set())
        if not lifecycle.exported.is_set():
            self._results.log_stopwatches()
        try:
            raise_failure(*(task for task in tasks if not isinstance(task.value, StartAgain)))
            if not saved:
                raise PSError(f"the last checkpoint failed: {self._checkpoints.problem()}")
        except Exception as error:
            self._monitor.ending.fail(first_line(error))
            raise
        finally:
            self._tell_the_end()
        if failure := self._monitor.ending.failure:
            raise PSError(failure)
        if self._monitor.ending.outcome == STOPPED and self._role.store.initialized:
            log.info(
                "stopped at step %d; --out %s resumes it", lifecycle.coordinator.version.step, self._results.folder
            )

    def _tell_the_end(self) -> None:
        """Gives summary.json, `psctl stop` and an open page the same outcome."""
        lifecycle, ending = self._lifecycle, self._monitor.ending
        if self._checkpoints.overflowed:
            ending.divergence = self._checkpoints.problem()
        ending.close()
        if ending.failure or not lifecycle.exported.is_set():
            self._results.write_progress()
        lifecycle.stop_result = idl.Stopped(done=True, failure=ending.failure)
        lifecycle.changes.announce()
        lifecycle.changes.wait_until(lambda: not lifecycle.stoppers, _STOP_RESULT_SECONDS)
        self.before_exit()

    def _tick(self) -> StartAgain:
        while not self._role.store.needs_restore:
            self._lifecycle.coordinator.members.expire()
            if (fit := self._role.store.fit) is not None and (cause := fit.lacking_data()):
                self._monitor.ending.fail(cause)
                self._lifecycle.stopping.set()
            self._lifecycle.notify()
            self._monitor.tick()
            gevent.sleep(_TICK_SECONDS)
        return StartAgain()

    def _await_goodbyes(self) -> None:
        """Lets workers hear of the end from the ps, and not by finding it gone. They leave their stopwatches."""
        lifecycle, ending, seconds = self._lifecycle, self._monitor.ending, _GOODBYE_SECONDS
        if ending.script_has_ended:  # in the chief; another copy may still work, and fail
            seconds = math.inf
        elif ending.script and not lifecycle.in_call:  # copies that run their own code hear nothing
            seconds = _BETWEEN_CALLS_SECONDS

        def is_over() -> bool:
            awaited = any(session.status.is_worker for session in lifecycle.coordinator.sessions.active())
            return self._signalled.is_set() or lifecycle.replaced.is_set() or not awaited

        lifecycle.notify()
        lifecycle.changes.wait_until(is_over, seconds)

    def _finish_when_done(self) -> PSError | None:
        """Writes the results once all data is applied. Returning ends the ps."""
        lifecycle = self._lifecycle
        lifecycle.all_applied.wait()
        # Before workers hear of the end, or a crash now would leave work and nobody to do it.
        while not self._checkpoints.save() and not lifecycle.closed:
            if self._checkpoints.overflowed:
                return PSError(f"the job has no result: {self._checkpoints.problem()}")
            if self._role.holds_all:
                break
            gevent.sleep(1)  # a shard may be lost, and with it the last steps
        # Likewise the model: once the workers have ended, a scheduler may delete the ps.
        if failure := self._write(self._results.write_model):
            return failure
        lifecycle.finished.set()
        self._await_goodbyes()
        if failure := self._write(self._results.write_rest):
            return failure
        lifecycle.exported.set()
        if not self._exit_when_done:
            log.info("still serving; psctl stop ends this ps")
            Event().wait()
        return None

    def _write(self, results: Callable[[], None]) -> PSError | None:
        lifecycle, name = self._lifecycle, self._results.folder
        while True:
            try:
                self._checkpoints.save()
                results()
                self._unwritten = None
                return None
            except (OSError, PSError) as error:
                if isinstance(error, PSError) and error.code != idl.ErrorCode.BUSY:
                    return error
                # The result may exist only in this process, so a full disk is waited out.
                self._unwritten = f"no results written to {name}: {first_line(error)}; trying again"
                if self._signalled.wait(_EXPORT_RETRY_SECONDS) or lifecycle.stopping.is_set():
                    return PSError(f"cannot write the results to {name}: {first_line(error)}")
