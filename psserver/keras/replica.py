"""A worker's copy of a Keras model in rounds, under `fit` and `--model` alike. It trains with Keras's own step."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import idl
from psserver.client import randomness
from psserver.keras import optimizers, roles, variables
from psserver.keras.ftrl import LinearTerms
from psserver.keras.optimizer_state import OptimizerState
from psserver.keras.step import TrainingStep, loss_in
from psserver.keras.weights import Weights
from psserver.optim import merge
from psserver.optim.carry import FAR, Rule, rule_of
from psserver.tensors.layout import Array


class KerasReplica:
    def __init__(self, model: Any, step: TrainingStep, others: Sequence[Any] = ()) -> None:
        """The model is built. `others` are variables that training uses and the model does not own."""
        self.model, self.step, self.weights = model, step, Weights(model, others)
        self.state = OptimizerState(step.optimizers)
        self.ftrl = LinearTerms(step.optimizers, has_trained=bool(self.state.own_counts().any()))
        self.logs: Any = None  # of the last step
        self.last_step = 0  # of the job, where that is known
        self._loss: float | None = None
        self._batch: Any = None
        self._workers = 1
        is_constrained = any(weight.constraint is not None for weight in model.trainable_weights)
        self.must_finish = is_constrained or any(optimizer.use_ema for optimizer in step.optimizers)

    @property
    def most_momentum(self) -> float:
        return merge.SCHEDULE_FREE_MOMENTUM if self.state.iterates() else 1.0

    def train(self, batch: Any, step: int, workers: int) -> None:
        """Makes the job's `step`, while this many workers train."""
        self._batch, self._workers = batch, workers
        self.state.before_step(step, shared=workers > 1)
        self.ftrl.before_step(shared=workers > 1)
        logs = self.step.with_workers(workers).run(self.state.offsets, batch)
        self.state.after_step(step)
        self.step.has_run = True
        self.note_step(logs)

    def note_step(self, logs: Any) -> None:
        self.logs, self._loss = logs, loss_in(logs)

    def take_loss(self) -> float | None:
        loss, self._loss = self._loss, None
        return loss

    # Tensors

    def view(self, position: int) -> Array:
        return self.weights.view(position)

    def holds(self, position: int, array: Array) -> bool:
        return self.weights.holds(position, array)

    def write(self, arrays: Mapping[int, Array]) -> None:
        if self.state.iterates():
            self._move_iterates(
                {
                    position: np.asarray(array - self.view(position))
                    for position, array in arrays.items()
                    if array.dtype.kind == "f"
                }
            )
        self.ftrl.note_weights(lambda: not all(self.holds(position, array) for position, array in arrays.items()))
        if self.weights.write(arrays):
            self.step.forget()

    def add(self, changes: Mapping[int, Array]) -> None:
        self._move_iterates(changes)
        self.ftrl.note_weights(lambda: bool(changes))
        for position, change in changes.items():
            variables.add(self.weights.variables[position], change)

    def _move_iterates(self, changes: Mapping[int, Array]) -> None:
        iterates = self.state.iterates()
        for position, change in changes.items() if iterates else ():
            if (slot := iterates.get(id(self.weights.variables[position]))) is not None:
                variables.add(slot, change)

    def slots(self) -> Array | None:
        return self.state.pack()

    def load_slots(self, data: Array) -> None:
        self.state.unpack(data)
        self.ftrl.note_missed_training()

    def drop_momentum(self) -> None:
        self.ftrl.note_missed_training()
        for slot in self.state.first_moments():
            variables.assign(slot, np.zeros(slot.shape, np.float32))

    def squares(self) -> Array:
        return self.state.squares()

    def load_squares(self, squares: Array) -> None:
        self.state.load_squares(squares)

    def finish(self) -> None:
        roles.apply_constraints(self.model)
        self.state.follow(self.last_step, shared=False)
        optimizers.finalize(self.model)

    # Trials, which are steps that leave no trace

    @contextlib.contextmanager
    def trials(self, batch: Any, workers: int) -> Iterator[Callable[[Sequence[tuple[Any, Array]]], Any]]:
        """Gives a function that makes a step from the present state, but for some values. It returns the logs."""
        state = [*self.weights.variables, *self.model.metrics_variables, *roles.seeds_of(self.model)]
        state += [variable for optimizer in self.step.optimizers for variable in optimizer.variables]
        saved, generators = [(each, np.array(variables.view(each))) for each in state], randomness.Generators()
        states = generators.states()

        def restore(values: Sequence[tuple[Any, Array]] = ()) -> None:
            for variable, value in (*saved, *values):
                variables.assign(variable, value)
            generators.restore(states)

        def trial(values: Sequence[tuple[Any, Array]]) -> Any:
            restore(values)
            return self.step.with_workers(workers).run(self.state.offsets, batch)

        try:
            yield trial
        finally:
            restore()

    def rules(self, positions: Sequence[int]) -> dict[int, Rule | None]:
        """Makes one step twice, the second time with these tensors as the first left them."""
        watched = [self.weights.variables[position] for position in positions]
        with self.trials(self._batch, self._workers) as trial:
            values = [[np.array(variables.view(variable)) for variable in watched]]
            for _ in range(2):
                trial(list(zip(watched, values[-1], strict=True)))
                values.append([np.array(variables.view(variable)) for variable in watched])
            found = {p: rule_of(*own) for p, *own in zip(positions, *values, strict=True)}
            for position, variable in zip(positions, watched, strict=True):
                is_whole = getattr(variable, "is_whole", "int" in variable.dtype)
                if found[position] == Rule(idl.Rule.SUM) and is_whole and _wraps(trial, variable):
                    found[position] = Rule(idl.Rule.LATEST)
        return found


def _wraps(trial: Callable[[Sequence[tuple[Any, Array]]], Any], variable: Any) -> bool:
    """Tells an index into a ring from a counter."""
    room = np.iinfo(variable.dtype).max // 2 if "int" in variable.dtype else FAR
    far = np.full(variable.shape, min(FAR, room), variable.dtype)
    try:
        trial([(variable, far)])
    except Exception:  # whatever the user's step raises for an index that is out of range
        return True
    return bool((variables.view(variable) < far // 2).any())
