"""The latest spans of every daemon's stopwatch on one clock, in the Trace Event format that Perfetto opens."""

import json
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

import idl
from psserver.phases import PHASES
from psserver.tensors.layout import Array

SPANS = 200_000


class Timeline:
    def __init__(self) -> None:
        self._batches: deque[tuple[str, Array]] = deque()
        self._count = 0

    def add(self, name: str, message: idl.Spans, now: float) -> None:
        """A sender's clock is set by when its message came, so its spans are late by that message's journey."""
        spans = np.frombuffer(message.spans, "<f8", len(message.spans) // 24 * 3).reshape(-1, 3)
        with np.errstate(all="ignore"):  # the figures are a peer's
            spans = spans + np.array([0, now - message.now, 0])
            spans = spans[np.isin(spans[:, 0], range(len(PHASES))) & ((spans >= 0) & (spans < 1e10)).all(axis=1)]
        if len(spans):
            self._batches.append((name, spans[-SPANS:]))
            self._count += len(self._batches[-1][1])
        while self._count > SPANS:
            self._count -= len(self._batches.popleft()[1])

    def as_json(self) -> str:
        by_name: dict[str, list[Array]] = {}
        for name, spans in self._batches:
            by_name.setdefault(name, []).append(spans)
        first = min((float(spans[:, 1].min()) for _, spans in self._batches), default=0.0)
        events = [
            event
            for process, name in enumerate(sorted(by_name), 1)
            for event in _events(process, name, np.concatenate(by_name[name]) - [0, first, 0])
        ]
        return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})


def _events(process: int, name: str, spans: Array) -> Iterator[dict[str, Any]]:
    """A phase has as many tracks as it needs, since spans on one track may not overlap."""
    yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    ends: list[list[int]] = [[] for _ in PHASES]
    for number, start, seconds in spans[np.argsort(spans[:, 1])].tolist():
        phase, began, lanes = PHASES[int(number)], round(1e6 * start), ends[int(number)]
        lane = next((lane for lane, end in enumerate(lanes) if end <= began), len(lanes))
        track = {"pid": process, "tid": 100_000 * process + 10_000 * int(number) + lane}
        if lane == len(lanes):
            lanes.append(0)
            yield {"ph": "M", "name": "thread_name", **track, "args": {"name": phase}}
        lanes[lane] = began + round(1e6 * seconds)
        yield {"ph": "X", "name": phase, **track, "ts": began, "dur": lanes[lane] - began}
