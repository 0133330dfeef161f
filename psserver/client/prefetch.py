"""Has the next step's weights on their way while this step computes.

Each `next` ends one step and begins another. One fetch is in flight, on its own connection.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

import idl
from psserver.client.connection import Connection
from psserver.client.session import Answer, Received, Session, Wanted
from psserver.client.snapshot import Snapshot

MODES = ("off", "eager", "timed")

_STALE_AFTER_STEPS, _STALE_SLACK_SECONDS = 3, 0.1


class _Fetched(NamedTuple):
    snapshot: Snapshot
    at: float
    size: int


class _Parked(NamedTuple):
    at: float
    answer: Answer


class Prefetcher:
    def __init__(self, session: Session, mode: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._session, self._mode, self._clock = session, mode, clock
        self._channel = session.open_channel()
        self._lock = threading.Lock()
        self._pending: Future[_Fetched] | None = None
        self._ticket = 0
        self._began: float | None = None
        self._last_step: float | None = None
        self._transfer: float | None = None
        self._hits = self._misses = self._pushes = self._wasted_bytes = 0
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        if mode != "off":
            # A daemon thread, since a parked call must not keep a program from exiting.
            threading.Thread(target=self._serve, name="psserver-prefetch", daemon=True).start()

    def close(self, *, finish: bool) -> None:
        """Closes the session too, leaving the report with the ps."""
        self._session.close(self.report(), finish=finish)
        self._mode = "off"  # so a later call fails as on any closed session
        self._orders.put(None)

    def _serve(self) -> None:
        while (fetch := self._orders.get()) is not None:
            fetch()
            del fetch  # it holds a snapshot

    def report(self) -> idl.Report:
        report = self._session.stopwatch.report()
        report.prefetch_hits, report.prefetch_misses = self._hits, self._misses
        report.pushes, report.wasted_bytes = self._pushes, self._wasted_bytes
        return report

    def part(self, wanted: Wanted) -> Snapshot:
        """Downloads rows that depend on a step's batch, and so cannot be pushed. It overlaps an upload in flight."""
        self._misses += 1
        return self._session.download(wanted, self._channel)

    def next(self, *, fresh: bool = False) -> Snapshot:
        """Gives the next step's weights: with `fresh` as they are now, and otherwise as they were prefetched."""
        self._channel.check_process()
        if self._mode == "off":
            self._misses += 1
            self._session.drain()
            return self._session.download()
        with self._lock:
            step = None if self._began is None else self._clock() - self._began
            snapshot = self._collect(fresh)
            self._ticket += 1
            prefetch = idl.Prefetch(ticket=self._ticket, step_seconds=step, transfer_seconds=self._transfer)
            # Sent from this thread: another might not run for milliseconds, and the forecast would be that late.
            parked = self._channel.if_connected(lambda c: self._park(c, prefetch)) if self._mode == "timed" else None
            self._pending = Future()
            self._began, self._last_step, self._transfer = self._clock(), step, None
            self._orders.put(partial(self._fetch, prefetch, parked, self._pending))
            return snapshot

    def _collect(self, fresh: bool) -> Snapshot:
        pending, self._pending = self._pending, None
        hit = pending is not None and pending.done()
        if pending is not None:
            if not hit and self._mode == "timed":
                # The push may be half here already. Hurrying it never sends the weights twice.
                self._session.control.call("hurry", session=self._session.id, ticket=self._ticket)
            if pending.exception() is None:
                fetched = pending.result()
                if not fresh and not self._is_stale(fetched):
                    self._hits += hit
                    self._misses += not hit
                    return fetched.snapshot
                self._wasted_bytes += fetched.size
        self._misses += 1
        return self._session.download(channel=self._channel)

    def _is_stale(self, fetched: _Fetched) -> bool:
        """Says whether the caller has paused for far longer than its steps take."""
        return self._clock() - fetched.at > _STALE_AFTER_STEPS * (self._last_step or 0) + _STALE_SLACK_SECONDS

    def _fetch(self, prefetch: idl.Prefetch, parked: _Parked | None, result: Future[_Fetched]) -> None:
        session = self._session
        try:
            if self._mode == "eager":
                session.drain()
                with session.stopwatch.measure("download"):
                    _, received = self._channel.run(lambda connection: session.ask(connection, "download")())
                assert received is not None
                snapshot = session.absorb(received)
            else:
                received, released = self._channel.run(lambda c: self._await_push(c, prefetch, parked))
                snapshot = session.absorb(received)
                self._transfer = self._clock() - released
            result.set_result(_Fetched(snapshot, self._clock(), received.size))
            self._pushes += 1
        except Exception as error:
            result.set_exception(error)  # `next` then downloads, and meets the trouble itself

    def _park(self, connection: Connection, prefetch: idl.Prefetch) -> _Parked:
        return _Parked(self._clock(), self._session.ask(connection, "non_blocking_download", prefetch=prefetch))

    def _await_push(
        self, connection: Connection, prefetch: idl.Prefetch, parked: _Parked | None
    ) -> tuple[Received, float]:
        """Waits for the push. Returns the weights, and the time on this clock from which their transfer counts."""
        stopwatch = self._session.stopwatch
        marks: list[tuple[float, float]] = []
        connection.on_reply = lambda: marks.append(stopwatch.start())
        try:
            while True:
                if parked is None or not connection.awaits_reply:
                    parked = self._park(connection, prefetch)
                push, received = parked.answer()
                if received is not None:
                    stopwatch.stop("download", marks[0])
                    return received, parked.at + push.held_seconds
                marks.clear()
        finally:
            connection.on_reply = lambda: None
