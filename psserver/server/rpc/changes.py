"""Lets calls wait for a condition that other greenlets bring about."""

import time
from collections.abc import Callable
from typing import Any

import gevent
from gevent.event import Event

from psserver import limits


def await_any(*ends: Any) -> None:
    """Of events and greenlets."""
    gevent.wait(ends, count=1)


def raise_failure(*tasks: Any) -> None:
    """A greenlet returns a failure that is expected, since gevent would print the traceback of a raised one."""
    for task in tasks:
        if task.dead and isinstance(failure := task.value or task.exception, BaseException):
            raise failure


class Changes:
    def __init__(self) -> None:
        self._next = Event()

    def announce(self) -> None:
        happened, self._next = self._next, Event()
        happened.set()

    def wait(self, seconds: float) -> None:
        """Until the next change, or for that long."""
        self._next.wait(min(seconds, limits.PARK_SECONDS))

    def wait_until(self, done: Callable[[], object], seconds: float = limits.PARK_SECONDS) -> bool:
        deadline = time.monotonic() + seconds
        while not done():
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self.wait(left)
        return True
