"""The history as a TensorBoard event file. There is one for each start of the ps, and it needs only TensorFlow."""

import time
from collections import deque

from psserver.observe.history import Point
from psserver.storage.places import LocalPlace, Place

FOLDER = "tensorboard"

_POINTS = 20_000


class EventFile:
    """The hub adds, and one other thread writes."""

    def __init__(self, first_step: int) -> None:
        self._name = f"{FOLDER}/events.out.tfevents.{time.time_ns() // 10**6}.psserver"
        self._first_step, self._began = first_step, time.time()
        self._points: list[tuple[float, Point]] = []
        self._new: deque[tuple[float, Point]] = deque()
        self._written = 0

    def add(self, point: Point) -> None:
        if len(self._points) + len(self._new) < _POINTS:
            self._new.append((time.time(), point))

    def write(self, place: Place) -> None:
        while self._new:
            self._points.append(self._new.popleft())
        if len(self._points) == self._written:
            return
        # A running TensorBoard holds a local file open, so it must grow in place. Remote stores cannot append.
        with place.growing(self._name) if isinstance(place, LocalPlace) else place.replacing(self._name) as path:
            self._write_to(str(path))
        self._written = len(self._points)

    def _write_to(self, path: str) -> None:
        import tensorflow as tf

        v1 = tf.compat.v1
        # The start of a session makes TensorBoard forget the steps that a restore has undone.
        events = [
            v1.Event(wall_time=self._began, file_version="brain.Event:2"),
            v1.Event(
                wall_time=self._began, step=self._first_step + 1, session_log=v1.SessionLog(status=v1.SessionLog.START)
            ),
        ]
        for at, point in self._points:
            tags = {name: f"train/{name}" for name in ("loss", "samples_per_second")}
            tags |= {name: name.replace("_", "/", 1) for name in point if name.startswith("test_")}
            values = [
                v1.Summary.Value(tag=tags[n], simple_value=v)
                for n, v in point.items()
                if n in tags and isinstance(v, int | float)
            ]
            events.append(v1.Event(wall_time=at, step=point["step"], summary=v1.Summary(value=values)))
        try:
            with tf.io.TFRecordWriter(path) as writer:
                for event in events:
                    writer.write(event.SerializeToString())
        except tf.errors.OpError as error:
            raise OSError(error.message) from None
