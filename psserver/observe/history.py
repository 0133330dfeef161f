"""A job's curves in bounded space: as they fill up, every other point goes, and fewer new ones are kept."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from psserver.storage.schema import SavedHistory

Point = dict[str, Any]

POINTS, EVENTS = 400, 50


@dataclass
class _Curve:
    points: list[Point] = field(default_factory=list)
    stride: int = 1
    offered: int = 0
    last: Point | None = None

    def add(self, point: Point) -> bool:
        kept, self.last = self.offered % self.stride == 0, point
        self.offered += 1
        if kept:
            self.points.append(point)
        if len(self.points) > POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride
        return kept

    def to_the_end(self) -> list[Point]:
        return [*self.points, *([self.last] if self.last and self.points[-1:] != [self.last] else [])]


class History:
    def __init__(self) -> None:
        self._training, self._evaluations = _Curve(), _Curve()
        self.best: Point | None = None
        self.events: deque[Point] = deque(maxlen=EVENTS)

    def add(self, point: Point) -> bool:
        """Whether it is kept."""
        return self._training.add(point)

    def add_event(self, time: float, text: str) -> None:
        self.events.append({"time": time, "text": text[:500]})

    def add_evaluation(self, point: Point) -> None:
        if (self._evaluations.last or {}).get("step") != point["step"]:
            self._evaluations.add(point)

    def beats_best(self, point: Point) -> bool:
        """If so, it is the best from now on."""
        loss = point["test_loss"]
        if is_best := loss is not None and (self.best is None or loss < self.best["test_loss"]):
            self.best = point
        return is_best

    @property
    def latest_scores(self) -> dict[str, float]:
        scores = (self._evaluations.last or {}).items()
        return {name: value for name, value in scores if name.startswith("test_") and isinstance(value, float)}

    def as_json(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "evaluations": self._evaluations.to_the_end(),
            "history": self._training.to_the_end(),
        }

    def save(self) -> SavedHistory:
        curves = [vars(curve) | {"points": list(curve.points)} for curve in (self._training, self._evaluations)]
        return {"curves": curves, "best": self.best, "events": list(self.events)}

    @classmethod
    def restore(cls, saved: SavedHistory | None) -> "History":
        history = cls()
        if saved is not None:
            history._training, history._evaluations = (_Curve(**curve) for curve in saved["curves"])
            history.best = saved["best"]
            history.events.extend(saved.get("events", ()))
        return history
