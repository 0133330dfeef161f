"""Bounds the bytes of all blobs on their way in or out. Greenlets only."""

from collections import deque

import gevent
from gevent.event import Event

from idl import ErrorCode
from psserver.errors import PSError


class Budget:
    def __init__(self, capacity: int, patience: float) -> None:
        self.capacity = capacity
        self.used = 0
        self._patience = patience
        self._waiting: deque[Event] = deque()

    def acquire(self, size: int) -> None:
        """Waits in turn, so that a stream of small blobs cannot starve a large one."""
        if size > self.capacity:
            raise PSError(
                f"a blob of {size:,} bytes passes the ps's {self.capacity:,} bytes in flight; "
                "raise its --max-in-flight",
                ErrorCode.LIMIT,
            )
        if self._waiting or self.used + size > self.capacity:
            self._wait_for_room(size)
        self.used += size

    def release(self, size: int) -> None:
        self.used -= size
        self._wake_first()

    def _wait_for_room(self, size: int) -> None:
        busy = PSError(f"its {self.capacity:,} bytes in flight (--max-in-flight) are taken", ErrorCode.BUSY)
        turn = Event()
        self._waiting.append(turn)
        try:
            with gevent.Timeout(self._patience, busy):
                while self._waiting[0] is not turn or self.used + size > self.capacity:
                    turn.clear()
                    turn.wait()
        finally:
            self._waiting.remove(turn)
            self._wake_first()

    def _wake_first(self) -> None:
        if self._waiting:
            self._waiting[0].set()
