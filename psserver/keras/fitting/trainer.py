"""A copy's own model during a call of `fit`: its steps, and what they have added to the metrics."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np

import idl
from psserver.keras import backends, optimizers, roles
from psserver.keras.fitting.feeds import batch_size_of
from psserver.keras.step import TrainingStep, loss_in
from psserver.keras.weights import Weights
from psserver.tensors.layout import Array

_COMPILED_SHAPES = 4  # after so many, a step has been compiled for any

# A schedule goes on from one call to the next, by the steps of all copies.
_steps_made = weakref.WeakKeyDictionary[Any, int]()


class Trainer:
    def __init__(self, model: Any, first_batch: Any, workers: int, *, keep_momentum: bool) -> None:
        """It builds whatever is unbuilt."""
        self.model, self._step = model, TrainingStep(model, keep_momentum=keep_momentum)
        self._step.among(workers).trace(first_batch)
        self.layout = roles.layout_of(model)
        self.weights = Weights(model, self.layout)
        self.logs: Any = None  # of the last step
        self._rates = [each._learning_rate for each in optimizers.all_of(model)]
        self._rates = [rate for rate in self._rates if isinstance(rate, keras.Variable)]
        self._rates_set: list[float] | None = None
        self.steps_before = _steps_made.get(model.optimizer) if model.optimizer else 0
        if self.steps_before is None:
            self.steps_before = int(keras.ops.convert_to_numpy(optimizers.unwrapped(model.optimizer)._iterations))
        self._shapes: set[str] = set()
        self._samples, self._loss = 0, list[float]()
        self.begin_epoch()

    def end(self, steps: int) -> None:
        if self.model.optimizer is not None:
            _steps_made[self.model.optimizer] = (self.steps_before or 0) + steps

    def train(self, batch: Any, step: int, workers: int) -> bool:
        """Whether it ran as it will from now on, with nothing to compile."""
        shapes = f"{min(workers, 4)} {[tuple(getattr(part, 'shape', ())) for part in keras.tree.flatten(batch)]}"
        compiled = shapes in self._shapes or len(self._shapes) >= _COMPILED_SHAPES
        if not compiled:
            self._shapes.add(shapes)
        self.logs = self._step.among(workers).run((self.steps_before or 0) + step, batch)
        self._samples += batch_size_of(batch)
        self._loss = [] if (loss := loss_in(self.logs)) is None else [loss]
        return compiled

    @property
    def learning_rates(self) -> list[float]:
        """Those that callbacks can set."""
        return [float(backends.current().view(rate)) for rate in self._rates]

    @learning_rates.setter
    def learning_rates(self, values: list[float]) -> None:
        if values != self._rates_set and len(values) == len(self._rates):
            for rate, value in zip(self._rates, values, strict=True):
                rate.assign(value)
            self._rates_set = values

    # Metrics, whose variables add up across workers as they do under tf.distribute

    def begin_epoch(self) -> None:
        self.model.reset_metrics()
        self._counted, self._rates_set = self._metrics(), None

    def _metrics(self) -> Array:
        values = [backends.current().view(variable).ravel() for variable in self.model.metrics_variables]
        return np.concatenate([np.zeros(0), *values])

    def take_tally(self) -> idl.Tally:
        before, samples, self._counted, self._samples = self._counted, self._samples, self._metrics(), 0
        grown = self._counted - before if len(before) == len(self._counted) else self._counted  # or it was unbuilt
        return idl.Tally(samples=samples, metrics=grown.astype("<f8").tobytes())

    def epoch_logs(self, sums: Array) -> dict[str, Any]:
        """As one machine would report them, from the sum of every worker's tallies."""
        self.model.reset_metrics()
        if len(sums) == len(totals := self._metrics()):
            totals += sums
            for variable in self.model.metrics_variables:
                own, totals = np.split(totals, [int(np.prod(variable.shape))])
                variable.assign(own.reshape(variable.shape).astype(variable.dtype))
        if self.logs is None:
            return dict(self.model.get_metrics_result())
        return dict(self.model._get_metrics_result_or_logs(self.logs))

    # As a replica in rounds

    def read(self) -> dict[int, Array]:
        return self.weights.read_live()

    def load(self, arrays: Sequence[Array]) -> None:
        self.take_tally()  # of steps that no longer count
        if self.weights.write(arrays):
            self._step.forget()

    def add(self, changes: Mapping[int, Array]) -> None:
        self.weights.add(changes)

    def take_loss(self) -> float | None:
        return self._loss.pop() if self._loss else None
