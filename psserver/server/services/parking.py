"""Holds each session's call for its next weights until that push is released. Greenlets only."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from gevent.event import Event

import idl
from predictor import events
from psserver import limits


@dataclass
class _Place:
    announced: int = 0
    released: int = 0
    wake: Event = field(default_factory=Event)


class Parking:
    def __init__(self, emit: Callable[[events.Event], None]) -> None:
        self._emit = emit
        self._places: dict[str, _Place] = {}

    def _place(self, session: str) -> _Place:
        if session not in self._places:
            self._places[session] = _Place()
        return self._places[session]

    def park(self, session: str, prefetch: idl.Prefetch) -> bool:
        """Whether the push was released in time. If not, the caller parks it again."""
        place, push = self._place(session), prefetch.ticket
        if push > place.announced:
            place.announced, now = push, time.monotonic()
            self._emit(events.StepBegan(session, now, push, prefetch.step_seconds, prefetch.transfer_seconds))
        if place.released < push:
            place.wake.wait(limits.PARK_SECONDS)
        return place.released >= push

    def release(self, session: str, push: int) -> None:
        """This may come before the call that it releases."""
        place = self._place(session)
        if push > place.released:
            place.released, wake, place.wake = push, place.wake, Event()
            wake.set()

    def forget(self, session: str) -> None:
        self._places.pop(session, None)
