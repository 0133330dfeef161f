"""Prepares a worker's next batch beside its step, where that takes long enough to be worth a thread."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

T = TypeVar("T")

_WORTH_A_THREAD = 0.001  # seconds


class ReadAhead(Generic[T]):
    def __init__(self, read: Callable[[int, int], T], clock: Callable[[], float] = time.monotonic) -> None:
        """`read` takes the start and the stop of a batch."""
        self._read, self._clock, self._seconds = read, clock, 0.0
        self._thread, self._ahead = ThreadPoolExecutor(1, "psserver-batches"), dict[tuple[int, int], Future[T]]()

    def _timed(self, start: int, stop: int) -> T:
        began, batch = self._clock(), self._read(start, stop)
        self._seconds = self._clock() - began
        return batch

    def batch(self, wanted: tuple[int, int], following: tuple[int, int] | None) -> T:
        """Gives one batch, and begins the one that will probably follow."""
        ahead, self._ahead = self._ahead, {}
        batch = ahead[wanted].result() if wanted in ahead else self._timed(*wanted)
        if following is not None and self._seconds > _WORTH_A_THREAD:
            self._ahead[following] = self._thread.submit(self._timed, *following)
        return batch
