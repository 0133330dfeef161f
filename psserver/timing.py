"""Times the phases of a step in bounded memory. Any thread may use one stopwatch.

`wait` is the time for which the step stood still. Another phase that talks to the ps is
*hidden* for as long as it ran outside any `wait`.
"""

import math
import os
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

import idl
from psserver.phases import PHASES

_HIDEABLE = ("encode", "upload", "download", "decode")
_BATCH = 256
_SPANS = 50_000  # kept between two takes
_BUCKETS_PER_DOUBLING = 16  # so a percentile is within 2.2%


class _Phase:
    def __init__(self) -> None:
        self.total = self.hidden = 0.0
        self.buckets: Counter[int] = Counter()

    def percentile(self, share: float) -> float:
        rank = share * self.buckets.total()
        for bucket, count in sorted(self.buckets.items()):
            rank -= count
            if rank <= 0:
                return float(2 ** (bucket / _BUCKETS_PER_DOUBLING))
        return 0.0


class Stopwatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic, *, has_step: bool = True) -> None:
        """A ps has no step of its own, so nothing there counts as hidden."""
        self._clock = clock
        self._has_step = has_step
        self.cpu_seconds = 0.0  # of all threads, while a step computes
        self._lock = threading.Lock()
        self._unsorted: deque[tuple[str, float, float]] = deque()
        self._phases = {name: _Phase() for name in PHASES}
        self._spans: deque[tuple[int, float, float]] | None = None
        # Seconds waited in the past, and when the current wait began. One tuple, read without the lock.
        self._waited: tuple[float, float | None] = (0.0, None)

    def record(self, phase: str, seconds: float, hidden: float = 0.0) -> None:
        # Sorted in batches: just after a large blob, every line of code here would be a cache miss.
        self._unsorted.append((phase, seconds, hidden))
        if self._spans is not None:
            self._spans.append((PHASES.index(phase), self._clock() - seconds, seconds))
        if len(self._unsorted) > _BATCH:
            self._sort()

    def keep_spans(self) -> None:
        self._spans = deque(maxlen=_SPANS)

    def take_spans(self) -> idl.Spans | None:
        if self._spans is None:
            return None
        with self._lock:
            taken = [self._spans.popleft() for _ in range(len(self._spans))]
        return idl.Spans(now=self._clock(), spans=np.array(taken, "<f8").tobytes())

    def _sort(self) -> None:
        with self._lock:
            while self._unsorted:
                phase, seconds, hidden = self._unsorted.popleft()
                entry = self._phases[phase]
                entry.total += seconds
                entry.hidden += hidden
                entry.buckets[round(math.log2(max(seconds, 1e-7)) * _BUCKETS_PER_DOUBLING)] += 1

    def start(self) -> tuple[float, float]:
        """A mark for `stop`, for a phase that no `with` block can enclose."""
        now = self._clock()
        waited, since = self._waited
        return now, waited if since is None else waited + now - since

    def stop(self, phase: str, mark: tuple[float, float]) -> None:
        now, waited = self.start()
        seconds = now - mark[0]
        hides = self._has_step and phase in _HIDEABLE
        self.record(phase, seconds, max(0.0, seconds - (waited - mark[1])) if hides else 0.0)

    def measure(self, phase: str) -> "_Measurement":
        return _Measurement(self, phase)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The step stands still. Only the thread that runs the step calls this."""
        began, waited = self.start()
        self._waited = (waited, began)
        try:
            yield
        finally:
            seconds = self._clock() - began
            self._waited = (waited + seconds, None)
            self.record("wait", seconds)

    def report(self) -> idl.Report:
        processor = idl.Processor(machine=socket.gethostname(), cores=os.cpu_count() or 1, seconds=self.cpu_seconds)
        return idl.Report(stopwatch=self.timings(), processor=processor)

    def timings(self) -> dict[str, idl.Timing]:
        self._sort()
        with self._lock:
            return {
                name: idl.Timing(
                    count=phase.buckets.total(),
                    total=phase.total,
                    hidden=phase.hidden,
                    p50=phase.percentile(0.5),
                    p99=phase.percentile(0.99),
                )
                for name, phase in self._phases.items()
            }


class _Measurement:
    """A class, since a generator would double the cost on the path of every call."""

    __slots__ = ("_cpu", "_mark", "_phase", "_stopwatch")

    def __init__(self, stopwatch: Stopwatch, phase: str) -> None:
        self._stopwatch, self._phase = stopwatch, phase

    def __enter__(self) -> None:
        self._mark, self._cpu = self._stopwatch.start(), time.process_time() if self._phase == "compute" else None

    def __exit__(self, *_: object) -> None:
        self._stopwatch.stop(self._phase, self._mark)
        if self._cpu is not None:
            self._stopwatch.cpu_seconds += time.process_time() - self._cpu


def format_timings(title: str, timings: dict[str, idl.Timing]) -> str:
    lines = [title, f"  {'phase':<9}{'count':>8}{'total s':>10}{'hidden s':>10}{'p50 ms':>10}{'p99 ms':>10}"]
    for name in PHASES:
        if (t := timings.get(name)) is not None:
            lines.append(
                f"  {name:<9}{t.count:>8}{t.total:>10.2f}{t.hidden:>10.2f}{t.p50 * 1e3:>10.2f}{t.p99 * 1e3:>10.2f}"
            )
    return "\n".join(lines)
