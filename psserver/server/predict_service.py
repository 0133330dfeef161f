"""The Predict service. It reads the Store's queue to time pushes, and batches inference."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import gevent
from gevent.event import AsyncResult
from gevent.queue import Full, Queue

import idl
from predictor import events
from predictor.forecast import Forecaster
from predictor.inference import BATCH_ROWS, Inference
from psserver import limits
from psserver.errors import PSError, first_line
from psserver.layout import Array, Version
from psserver.server.peer import Peer
from psserver.server.pools import Pool
from psserver.server.store_service import StoreService
from psserver.wire import batches

if TYPE_CHECKING:
    from psserver.keras.served import ServedModel

T = TypeVar("T")


class _Request(NamedTuple):
    inputs: Array
    result: "AsyncResult[tuple[Version, Array]]"


class PredictService:
    def __init__(self, store: StoreService, queue: "Queue[events.Event]", model: "ServedModel | None") -> None:
        self._store, self._queue, self._model = store, queue, model
        self._forecaster = Forecaster()
        self._timers: dict[str, gevent.Greenlet[..., None]] = {}
        self._requests: Queue[_Request] = Queue(limits.PREDICT_QUEUE)
        self._inference = None if model is None else Inference(model)
        self._pool = Pool(1)

    def follow_events(self) -> None:
        for event in self._queue:
            self._forecaster.observe(event)
            if isinstance(event, events.StepBegan | events.Left) and event.session in self._timers:
                self._timers.pop(event.session).kill(block=False)
            if isinstance(event, events.StepBegan):
                delay = max(0.0, self._forecaster.release_time(event) - time.monotonic())
                release = self._store.parking.release
                self._timers[event.session] = gevent.spawn_later(delay, release, event.session, event.ticket)
            elif isinstance(event, events.Left):
                self._store.parking.forget(event.session)

    def forecast(self, peer: Peer) -> list[idl.Arrival]:
        return self._forecaster.arrivals(time.monotonic())

    def predict(self, peer: Peer, inputs: idl.Batch) -> idl.Answer:
        if self._model is None:
            raise PSError("this ps is a plain store (--model none), so it cannot predict", idl.ErrorCode.NOT_READY)
        request = _Request(self._model.conform(batches.unpack(inputs, peer.assembly.take())), AsyncResult())
        try:
            self._requests.put_nowait(request)
        except Full:
            raise PSError(f"{limits.PREDICT_QUEUE} predict calls are waiting", idl.ErrorCode.BUSY) from None
        outcome = request.result.get()
        assert outcome is not None
        version, outputs = outcome
        batch, peer.outgoing = batches.pack(outputs, reply=True)
        return idl.Answer(version=version.message(), outputs=batch, classes=list(self._model.classes))

    def answer_requests(self) -> None:
        """What arrives during one pass of the model shares the next, so no request waits on a timer."""
        for first in self._requests:
            group = [first]
            while not self._requests.empty() and sum(len(r.inputs) for r in group) < BATCH_ROWS:
                group.append(self._requests.get())
            self._answer(group)

    def _answer(self, group: list[_Request]) -> None:
        inference = self._inference
        assert inference is not None
        try:
            with self._store.stopwatch.measure("compute"):
                version, outputs = self.on_live_model(lambda: inference.answer([r.inputs for r in group]))
        except Exception as error:
            if len(group) == 1:
                group[0].result.set_exception(PSError(f"the model failed on this input: {first_line(error)}"))
                return
            for request in group:  # one caller's bad input must not fail the others
                self._answer([request])
            return
        for request, rows in zip(group, outputs, strict=True):
            request.result.set((version, rows))

    def on_live_model(self, work: Callable[[], T]) -> tuple[Version, T]:
        """Do `work` on the model's thread, with the newest weights loaded."""
        weights, inference = self._store.store.weights, self._inference
        assert inference is not None

        def loaded() -> T:
            inference.load(weights.version, weights.arrays)
            return work()

        return weights.version, self._pool.run(loaded)
