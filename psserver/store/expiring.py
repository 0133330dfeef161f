"""Things that wait on a shard to be called for, within a bound on their bytes and on their time."""

from collections.abc import Callable
from typing import Generic, TypeVar

import idl
from psserver.errors import PSError

K = TypeVar("K")
T = TypeVar("T")

_SMALLEST = 4096  # so that empty things are bounded too


class ExpiringBuffer(Generic[K, T]):
    def __init__(self, capacity: int, seconds: float, clock: Callable[[], float]) -> None:
        self._capacity, self._seconds, self._clock = capacity, seconds, clock
        self._held: dict[K, tuple[T, int, float]] = {}  # oldest first
        self._used = 0

    def has_room(self, size: int) -> bool:
        return not self._held or self._used + max(size, _SMALLEST) <= self._capacity

    def put(self, key: K, thing: T, size: int, *, evict: bool = False) -> None:
        """One thing always fits. Beyond that, the oldest make room or the caller is told to wait."""
        self.take(key)
        size = max(size, _SMALLEST)
        while not self.has_room(size):
            if not evict:
                raise PSError(f"its {self._capacity:,} bytes in flight (--max-in-flight) are taken", idl.ErrorCode.BUSY)
            self.take(next(iter(self._held)))
        self._held[key] = thing, size, self._clock() + self._seconds
        self._used += size

    def take(self, key: K) -> T | None:
        if key not in self._held:
            return None
        thing, size, _ = self._held.pop(key)
        self._used -= size
        return thing

    def __contains__(self, key: K) -> bool:
        return key in self._held

    def expire(self) -> list[K]:
        now = self._clock()
        keys = [key for key, (_, _, deadline) in self._held.items() if deadline < now]
        for key in keys:
            self.take(key)
        return keys
