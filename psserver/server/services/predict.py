"""The Predict service. It reads the Store's queue to time pushes, and batches inference."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gevent
from gevent.event import AsyncResult
from gevent.queue import Full, Queue

import idl
from predictor import events
from predictor.forecast import Forecaster
from predictor.inference import BATCH_ROWS
from psserver import limits
from psserver.errors import PSError, first_line
from psserver.server.job.live_model import LiveModel
from psserver.server.rpc.peer import Peer
from psserver.server.services.parking import Parking
from psserver.tensors.layout import Array, Version
from psserver.timing import Stopwatch
from psserver.wire import batches


class _Request(NamedTuple):
    inputs: Array
    result: "AsyncResult[tuple[Version, Array]]"


class PredictService:
    def __init__(
        self,
        queue: "Queue[events.Event]",
        forecaster: Forecaster,
        parking: Parking,
        live: "Callable[[], LiveModel[Any]] | None",
        stopwatch: Stopwatch,
    ) -> None:
        self._queue, self._forecaster, self._parking = queue, forecaster, parking
        self._live, self._stopwatch = live, stopwatch
        self._timers: dict[str, gevent.Greenlet[..., None]] = {}
        self._requests: Queue[_Request] = Queue(limits.PREDICT_QUEUE)

    def follow_events(self) -> None:
        for event in self._queue:
            self._forecaster.observe(event)
            if isinstance(event, events.StepBegan | events.Left) and event.session in self._timers:
                self._timers.pop(event.session).kill(block=False)
            if isinstance(event, events.StepBegan):
                delay = max(0.0, self._forecaster.release_time(event) - time.monotonic())
                self._timers[event.session] = gevent.spawn_later(
                    delay, self._parking.release, event.session, event.ticket
                )
            elif isinstance(event, events.Left):
                self._parking.forget(event.session)

    def forecast(self, peer: Peer) -> list[idl.Arrival]:
        return self._forecaster.arrivals(time.monotonic())

    def predict(self, peer: Peer, inputs: idl.Batch) -> idl.Answer:
        if self._live is None:
            raise PSError("this ps is a plain store (--model none), so it cannot predict", idl.ErrorCode.NOT_READY)
        model = self._live().model
        request = _Request(model.conform(batches.unpack(inputs, peer.assembly.take())), AsyncResult())
        try:
            self._requests.put_nowait(request)
        except Full:
            raise PSError(f"{limits.PREDICT_QUEUE} predict calls are waiting", idl.ErrorCode.BUSY) from None
        outcome = request.result.get()
        assert outcome is not None
        version, outputs = outcome
        batch, peer.outgoing = batches.pack(outputs, reply=True)
        return idl.Answer(version=version.message(), outputs=batch, classes=list(model.classes))

    def answer_requests(self) -> None:
        """What arrives during one pass of the model shares the next, so no request waits on a timer."""
        for first in self._requests:
            group = [first]
            while not self._requests.empty() and sum(len(r.inputs) for r in group) < BATCH_ROWS:
                group.append(self._requests.get())
            self._answer(group)

    def _answer(self, group: list[_Request]) -> None:
        assert self._live is not None
        live = self._live()
        try:
            weights = live.newest()
        except PSError as error:
            for request in group:
                request.result.set_exception(error)
            return
        try:
            with self._stopwatch.measure("compute"):
                outputs = live.run(weights, lambda: live.inference.answer([r.inputs for r in group]))
        except Exception as error:
            if len(group) == 1:
                group[0].result.set_exception(PSError(f"the model failed on this input: {first_line(error)}"))
                return
            for request in group:  # one caller's bad input must not fail the others
                self._answer([request])
            return
        for request, rows in zip(group, outputs, strict=True):
            request.result.set((weights.version, rows))
