"""The sums, extremes and lists that a loop builds over an epoch. Each copy adds to them, and all end with the whole."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from psserver.torch.values import is_number

SUM, MAX, MIN, APPEND = "sum", "max", "min", "append"

_OF_TORCHMETRICS = {"dim_zero_sum": SUM, "dim_zero_max": MAX, "dim_zero_min": MIN}


class Total(NamedTuple):
    rule: str
    get: Callable[[], Any]
    put: Callable[[Any], None]


def of_attribute(rule: str, owner: Any, name: str) -> Total:
    return Total(rule, lambda: getattr(owner, name), lambda value: setattr(owner, name, value))


def of_array(get: Callable[[], Any]) -> Total:
    """Sums in place, since the array may be a caller's."""
    return Total(SUM, get, lambda value: get().__setitem__(..., value))


def of_metric(name: str, metric: Any) -> dict[str, Total]:
    """Lists the states of a TorchMetrics metric that have a fixed size."""
    rules = {state: _OF_TORCHMETRICS.get(getattr(how, "__name__", "")) for state, how in metric._reductions.items()}
    fixed = (state for state in rules if isinstance(getattr(metric, state), torch.Tensor))
    return {f"{name}.{state}": of_attribute(rule, metric, state) for state in fixed if (rule := rules[state])}


def is_metric(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and hasattr(value, "_reductions")


def _now(total: Total) -> Any:
    value = total.get()
    if total.rule == APPEND:
        return len(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value + 0


class Totals:
    """It lasts for one epoch."""

    def __init__(self, find: Callable[[], Mapping[str, Total]]) -> None:
        """`find` lists them. One that it lists only later has begun at 0."""
        self._find = find
        self._first = {name: _now(total) for name, total in find().items()}
        self._lists = {name: total for name, total in find().items() if total.rule == APPEND}
        self.begin_stretch()

    def begin_stretch(self) -> None:
        self._start = {name: _now(total) for name, total in self._find().items()}
        self._positions: dict[str, list[int]] = {name: [] for name in self._lists}

    def jump(self, name: str, value: Any) -> None:
        """Sets a sum to what the whole job has by now, which is no part of this copy's."""
        total = self._find()[name]
        self._start[name] += value - total.get()
        total.put(value)

    def after_batch(self, progress: int) -> None:
        for name, total in self._lists.items():
            own = self._positions[name]
            own += [progress] * (len(total.get()) - self._start[name] - len(own))

    def record(self) -> dict[str, Any]:
        """Gives what this stretch has added."""
        record = {}
        for name, total in self._find().items():
            if total.rule == APPEND:
                items = list(total.get())[self._start[name] :]
                record[name] = (
                    list(zip(self._positions[name], items, strict=False)) if all(map(is_number, items)) else None
                )
            else:
                record[name] = _now(total) - self._start.get(name, 0) if total.rule == SUM else _now(total)
        return record

    def combine(self, records: Sequence[Mapping[str, Any]]) -> None:
        for name, total in self._find().items():
            parts = [record[name] for record in records if name in record]
            if not parts or any(part is None for part in parts):
                continue
            if total.rule == APPEND:
                items = sorted((item for part in parts for item in part), key=lambda item: item[0])
                total.get()[self._first[name] :] = [value for _, value in items]
            elif total.rule == SUM:
                total.put(sum(parts, self._first.get(name, 0)))
            elif isinstance(parts[0], torch.Tensor) and parts[0].ndim:
                total.put((torch.amax if total.rule == MAX else torch.amin)(torch.stack(parts), 0))
            else:
                total.put((max if total.rule == MAX else min)(parts))
