"""Turns the queue's events into each worker's next arrival, and the time to release its weights."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import idl
from predictor.estimate import Estimate
from predictor.events import Event, Joined, Left, StepBegan, Uploaded

DEVIATIONS = 2.5
TIMER_SLACK = 0.002  # seconds by which a timer or a thread may be late
_PAST = 300  # arrivals


@dataclass
class _Worker:
    name: str
    step: Estimate = field(default_factory=Estimate)
    transfer: Estimate = field(default_factory=Estimate)
    began: float | None = None
    # A worker that prefetches times its own steps, which is truer than the gaps between its uploads.
    reports_steps: bool = False


class PastArrival(NamedTuple):
    """Both are seconds after the worker's arrival before."""

    worker: str
    forecast: float
    actual: float


class Forecaster:
    def __init__(self) -> None:
        self.past: deque[PastArrival] = deque(maxlen=_PAST)
        self._workers: dict[str, _Worker] = {}

    def observe(self, event: Event) -> None:
        if isinstance(event, Joined):
            self._workers[event.session] = _Worker(event.name)
        elif isinstance(event, Left):
            self._workers.pop(event.session, None)
        elif (worker := self._workers.get(event.session)) is not None:
            if isinstance(event, Uploaded):
                self._uploaded(worker, event)
            else:
                self._step_began(worker, event)

    def _uploaded(self, worker: _Worker, event: Uploaded) -> None:
        if not worker.reports_steps:
            if worker.began is not None:
                self._stepped(worker, event.at - worker.began)
            worker.began = event.at

    def _step_began(self, worker: _Worker, event: StepBegan) -> None:
        worker.reports_steps, worker.began = True, event.at
        if event.step_seconds is not None:
            self._stepped(worker, event.step_seconds)
        if event.transfer_seconds is not None:
            worker.transfer.observe(event.transfer_seconds)

    def _stepped(self, worker: _Worker, seconds: float) -> None:
        if worker.step.count and 0 <= seconds < 1e9:
            self.past.append(PastArrival(worker.name, worker.step.mean, seconds))
        worker.step.observe(seconds)

    def release_time(self, event: StepBegan) -> float:
        """When to answer the call that this event parked. With no history, at once."""
        worker = self._workers.get(event.session)
        if worker is None:
            return event.at
        deviation = (worker.step.deviation**2 + worker.transfer.deviation**2) ** 0.5
        lead = DEVIATIONS * deviation + worker.transfer.mean + TIMER_SLACK
        return float(event.at + max(0.0, worker.step.mean - lead))

    def arrivals(self, now: float) -> list[idl.Arrival]:
        due = [
            (worker.began + worker.step.mean, worker)
            for worker in self._workers.values()
            if worker.began is not None and worker.step.count
        ]
        return [
            idl.Arrival(
                worker=worker.name,
                seconds=max(0.0, at - now),
                step_seconds=worker.step.mean,
                deviation_seconds=worker.step.deviation,
            )
            for at, worker in sorted(due, key=lambda pair: pair[0])
        ]
