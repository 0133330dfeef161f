"""Holds each session's call for its next weights until that ticket is released. Greenlets only."""

from dataclasses import dataclass, field

from gevent.event import Event

from psserver import limits


@dataclass
class _Place:
    announced: int = 0
    released: int = 0
    wake: Event = field(default_factory=Event)


class Parking:
    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}

    def _place(self, session: str) -> _Place:
        if session not in self._places:
            self._places[session] = _Place()
        return self._places[session]

    def announce(self, session: str, ticket: int) -> bool:
        """Whether this ticket is new, rather than parked again."""
        place = self._place(session)
        is_new, place.announced = ticket > place.announced, max(ticket, place.announced)
        return is_new

    def wait(self, session: str, ticket: int) -> bool:
        place = self._place(session)
        if place.released < ticket:
            place.wake.wait(limits.PARK_SECONDS)
        return place.released >= ticket

    def release(self, session: str, ticket: int) -> None:
        """This may come before the call that it releases."""
        place = self._place(session)
        if ticket > place.released:
            place.released, wake, place.wake = ticket, place.wake, Event()
            wake.set()

    def forget(self, session: str) -> None:
        self._places.pop(session, None)
