"""A copy's own model during a call of `fit`: what training can change, its steps, and their tally."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras.src.utils.python_utils import is_default

from psserver.client.epochs import Counted
from psserver.keras import optimizers, roles, variables
from psserver.keras.fitting import graph, numbers, tallies
from psserver.keras.fitting.feeds import batch_size_of
from psserver.keras.fitting.sources import Source
from psserver.keras.fitting.tallies import Tally
from psserver.keras.optimizer_state import OptimizerState
from psserver.keras.replica import KerasReplica
from psserver.keras.step import TrainingStep
from psserver.tensors.layout import Layout

_COMPILED_SHAPES = 4  # after so many, a step has been compiled for any
_TELLING_STEPS = 20  # after which a weight that has had no gradient is taken to get none


class Trainer:
    def __init__(self, model: Any, data: Any, source: Source, workers: int, momentum: float | None) -> None:
        """`source` reads `data`, and `momentum` is `--momentum`."""
        sample, self._sizes_vary = source.sample, source.has_short_batch
        self.model, self._sample, self.workers, self._keeps_momentum = model, sample, workers, momentum is not None
        for optimizer in optimizers.leaves_of(model) if momentum is not None else ():
            optimizers.set_flag(optimizer, "momentum", momentum or 0.0)
        model.make_train_function()
        self._function, step = model.train_function, self._step()
        layers = [layer for layer in roles.all_layers(model) if layer is not model or _has_own_build(model)]
        if keras.backend.backend() != "tensorflow" or not all(layer.built for layer in layers):
            # Otherwise it waits for what the first callbacks do, as under `model.fit`.
            step.build(sample, workers, sizes_vary=self._sizes_vary)
        reached = [owner for _, owner in graph.walk({"model": model, "data": data})]
        self.is_eager = keras.backend.backend() == "torch" or model.run_eagerly
        of_model = (owner for _, owner in graph.walk({"model": model}) if not isinstance(owner, keras.Metric))
        counters = numbers.assigned_by_steps(of_model) if self.is_eager else []
        self.replica = KerasReplica(model, step, [*_other_variables(model, reached), *counters])
        settings = {id(v) for each in step.optimizers for v in graph.members(each).values() if graph.is_variable(v)}
        self.carried = {id(owner) for owner in reached if graph.is_variable(owner)} - settings  # or each copy's own
        self._shapes, self._has_checked_metrics = set[str](), False
        self._steps = self._samples = self._stretch_samples = 0
        self._rules: list[str] | None = None
        self.begin_stretch()

    def _step(self) -> TrainingStep:
        """Gives the step that goes with the model's train function. As in Keras, its traces last as long as that."""
        step: TrainingStep | None = getattr(self._function_now(), "psserver_step", None)
        if step is None or step.keep_momentum != self._keeps_momentum:
            reached = (owner for _, owner in graph.walk({"model": self.model}))
            step = TrainingStep(self.model, optimizers.all_of(self.model, reached), keep_momentum=self._keeps_momentum)
            self._function_now().psserver_step = step
        return step

    def _function_now(self) -> Any:
        self.model.make_train_function()  # which a callback's `compile` has dropped
        return self.model.train_function

    def refresh(self, step: int, *, has_changes: bool) -> None:
        """Follows what callbacks have done. It leaves the model ready for the job's `step`."""
        replica = self.replica
        if self._function_now() is not self._function:
            replica.state.remember()
            self._function, replica.step, self._rules = self.model.train_function, self._step(), None
            replica.state, self._shapes, self._steps = OptimizerState(replica.step.optimizers), set(), 0
            replica.state.anchor(replica.state.counts(), step)
            self._first_updates = replica.state.own_counts()
        elif has_changes and not replica.step.has_run:
            replica.step.forget()
        if not replica.step.has_run:
            replica.step.build(self._sample, self.workers, sizes_vary=self._sizes_vary)

    def layout(self) -> Layout:
        """Gives momentum to the variables that the optimizers train. A teacher may be `trainable` and not be one."""
        own, step = self.replica.weights.variables, self.replica.step
        trained = {id(weight) for weight in self.model.trainable_weights} | {
            id(v) for v in own if v.trainable and isinstance(v, variables.Foreign)
        }
        if step.has_gradient:
            with_gradient = {
                id(v) for v in own if id(v.get() if isinstance(v, variables.Foreign) else v) in step.has_gradient
            }
            if not self.is_eager or self._steps >= _TELLING_STEPS:
                trained = with_gradient | {id(v) for v in own if v.trainable and isinstance(v, variables.Foreign)}
        return roles.layout_of(self.model, own, trained)

    def train(self, batch: Any, position: int, step: int, workers: int) -> bool:
        """Makes a step. Returns whether it ran as it will from now on, with nothing to compile."""
        shapes = f"{min(workers, 4)} {[tuple(getattr(part, 'shape', ())) for part in keras.tree.flatten(batch)]}"
        compiled = shapes in self._shapes or len(self._shapes) >= _COMPILED_SHAPES
        if not compiled:
            self._shapes.add(shapes)
        if self.is_eager and workers > 1 and not self._has_checked_metrics:
            self._has_checked_metrics = True
            with tallies.refusing_python_state(self.model):
                self.replica.train(batch, step, workers)
        else:
            self.replica.train(batch, step, workers)
        size, self.workers, self._steps, self._position = batch_size_of(batch), workers, self._steps + 1, position
        self._samples, self._stretch_samples = self._samples + size, self._stretch_samples + size
        return compiled

    def logs(self, *, may_try: bool) -> Any:
        """Gives the last step's logs, or else perhaps those of a trial, which needs a copy of all variables."""
        if self.replica.logs is None and may_try:
            with self.replica.trials(self._sample, self.workers) as trial:
                self.replica.logs = tallies.plain_logs(trial(()))
        return {} if self.replica.logs is None else self.replica.logs

    def poison(self) -> None:
        """Leaves the model as a divergence under `model.fit` would."""
        for weight in self.model.trainable_weights:
            variables.assign(weight, np.full(weight.shape, np.nan))

    # Tallies

    def begin_stretch(self) -> None:
        self.model.reset_metrics()
        start = tallies.values_of(self.model)
        self._start = start if any(values.any() for values in start) else []
        self._first_updates, self._position = self.replica.state.own_counts(), -1
        self._samples = self._stretch_samples = 0

    def take_tally(self) -> Counted:
        samples, self._samples, logs = self._samples, 0, self.replica.logs if self._stretch_samples else None
        updates = (self.replica.state.own_counts() - self._first_updates).tolist()
        values, logs = tallies.values_of(self.model), None if logs is None else tallies.plain_logs(logs)
        return Counted(
            samples, Tally(self._stretch_samples, self._position, updates, self._start, values, logs).encode()
        )

    def metric_rules(self) -> list[str]:
        if self._rules is None or len(self._rules) != len(self.model.metrics_variables):
            self._rules = tallies.find_rules(self.replica, self._sample, self.workers)
        return self._rules

    def epoch_logs(self, stretches: Sequence[Tally]) -> dict[str, Any]:
        return tallies.epoch_logs(self.model, stretches, self.metric_rules() if len(stretches) > 1 else ())


def _has_own_build(model: Any) -> bool:
    return not model.weights or not is_default(type(model).build)


def _other_variables(model: Any, reached: list[Any]) -> list[Any]:
    """Lists the variables that training can reach and the model does not own, such as one in a loss's closure."""
    owners = [model, *(each for each in reached if isinstance(each, keras.Metric | keras.optimizers.Optimizer))]
    owned = [variable for owner in owners for variable in owner.variables]
    known = {id(each) for variable in owned for each in (variable, getattr(variable, "_value", None))}
    others = [each for each in reached if graph.is_variable(each) and id(each) not in known]
    backing = {id(each._value) for each in others if isinstance(each, keras.Variable)}
    return [
        each if isinstance(each, keras.Variable) else variables.Foreign("variable", lambda each=each: each)  # type: ignore[misc]
        for each in others
        if id(each) not in backing and "string" not in str(each.dtype) and None not in tuple(each.shape)
    ]
