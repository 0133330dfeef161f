"""What each worker's steps have added to the metrics, and how the chief makes one machine's logs of them all."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from psserver.client.epochs import DIVERGED
from psserver.errors import InputError
from psserver.keras import variables
from psserver.keras.fitting import graph
from psserver.keras.fitting.values import Decoder, Encoder
from psserver.keras.fitting.watch import Watch
from psserver.keras.replica import KerasReplica
from psserver.tensors.layout import Array

_FAR = 1e9  # from any value that a metric holds, and within an int32
_SUM, _MAX, _MIN, _LAST, _MEAN = "sum", "max", "min", "last", "mean"


class Tally(NamedTuple):
    """A stretch of one worker's steps, from the last time that it took the ps's weights."""

    samples: int = 0
    position: int = -1  # of its last batch
    updates: Sequence[int] = ()  # of each optimizer
    start: Sequence[Array] = ()  # the metrics' variables, if they did not start from zero
    values: Sequence[Array] = ()
    logs: Any = None
    diverged: bool = False

    def encode(self) -> bytes:
        return json.dumps(Encoder().encode(self._asdict())).encode()

    @classmethod
    def decode(cls, record: bytes, model: Any) -> "Tally":
        plain = Decoder().decode(json.loads(record.removeprefix(DIVERGED)))
        if "sums" in plain:  # of format 2
            ends = np.cumsum([np.prod(variable.shape, dtype=int) for variable in model.metrics_variables])
            parts = zip(np.split(np.array(plain["sums"]), ends[:-1]), model.metrics_variables, strict=False)
            return cls(1, values=[np.resize(part, variable.shape) for part, variable in parts])
        return cls(**plain | {"diverged": record.startswith(DIVERGED)})


def values_of(model: Any) -> list[Array]:
    return [np.array(variables.view(variable)) for variable in model.metrics_variables]


def users_variables(model: Any) -> set[int]:
    """Gives the id of each variable that a metric of the user's updates by its own rule."""
    metrics = (inner for metric in model.metrics for inner in _with_inner(metric))
    own = (each for each in metrics if not type(each).update_state.__module__.startswith("keras."))
    return {id(variable) for each in own for variable in each._variables}


def find_rules(replica: KerasReplica, batch: Any, workers: int) -> list[str]:
    """Finds how each variable of the metrics combines. Keras's own are sums; a user's are tried on a batch."""
    model, own = replica.model, list(replica.model.metrics_variables)
    custom = users_variables(model)
    if not custom or not (suspects := [variable for variable in own if id(variable) in custom]):
        return [_SUM] * len(own)
    model.reset_metrics()
    with replica.trials(batch, workers) as trial:

        def after(values: Sequence[Array]) -> list[Array]:
            trial(list(zip(own, values, strict=True)))
            return values_of(model)

        start = values_of(model)
        twice = after(once := after(start))
        far = (
            [np.full_like(a, _FAR * sign) if id(v) in custom else a for v, a in zip(own, start, strict=True)]
            for sign in (1, -1)
        )
        found = map(_rule_of, start, once, twice, *map(after, far))
        return [rule if any(each is v for v in suspects) else _SUM for each, rule in zip(own, found, strict=True)]


@contextlib.contextmanager
def refusing_python_state(model: Any) -> Iterator[None]:
    """Refuses a metric that an eager step changes outside its variables, since only those are added up."""
    own = [m for metric in model.metrics for m in _with_inner(metric) if graph.own_names(type(m)) is not None]
    watch = Watch((((each.name,), each) for each in own), (), quick=True)
    yield
    if changes := [change for change in watch.changes() if not change.is_new and graph.is_data(change.value)]:
        raise InputError(
            f"the metric {changes[0].path[0]} keeps {changes[0].path[-1]} outside its variables, so the copies' "
            "cannot be added up; make that with add_variable"
        )


def are_exact(rules: Sequence[str]) -> bool:
    """Says whether the copies' values combine to just what one machine's would be."""
    return set(rules) <= {_SUM, _MAX, _MIN}


def _with_inner(metric: Any) -> list[Any]:
    return [metric, *(deep for inner in getattr(metric, "metrics", metric._metrics) for deep in _with_inner(inner))]


def _rule_of(start: Array, once: Array, twice: Array, from_high: Array, from_low: Array) -> str:
    if start.dtype == bool:
        return _MIN if start.all() else _MAX
    stays_high, stays_low = (from_high > _FAR / 2).all(), (from_low < -_FAR / 2).all()
    if (once != start).any() and np.allclose(twice - once, once - start, rtol=1e-3, atol=0):
        return _SUM
    if np.array_equal(twice, once) and (stays_high or stays_low):
        return _SUM if stays_high and stays_low else _MAX if stays_high else _MIN
    return _LAST if np.array_equal(from_high, once) and np.array_equal(from_low, once) else _MEAN


def epoch_logs(model: Any, tallies: Sequence[Tally], rules: Sequence[str]) -> dict[str, Any]:
    """Gives the metrics the values that one machine's would have, and makes the logs that `model.fit` would."""
    model.reset_metrics()
    own, first = list(model.metrics_variables), values_of(model)
    tallies = sorted(
        (each for each in tallies if each.samples and len(each.values) == len(own)), key=lambda t: t.position
    )
    for place, variable in enumerate(own if tallies else ()):
        values, rule = [tally.values[place] for tally in tallies], rules[place] if len(tallies) > 1 else _LAST
        if rule == _SUM:
            starts = [tally.start[place] for tally in tallies if tally.start]
            value = first[place] + np.sum(values, 0, np.float64) - np.sum(starts, 0, np.float64)
        elif rule == _MEAN:
            value = np.average(values, 0, [tally.samples for tally in tallies])
        else:
            value = values[-1] if rule == _LAST else (np.max if rule == _MAX else np.min)(values, 0)
        variables.assign(variable, np.asarray(value))
    last = next((tally.logs for tally in reversed(tallies) if tally.logs is not None), None)
    return dict(model.get_metrics_result() if last is None else model._get_metrics_result_or_logs(last))


def plain_logs(logs: Any) -> Any:
    return keras.tree.map_structure(lambda value: np.asarray(keras.ops.convert_to_numpy(value)), logs)
