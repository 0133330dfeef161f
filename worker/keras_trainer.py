"""The compiled step: one forward and one backward pass, or several with a local optimizer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import idl
from psserver.client import local_steps
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.keras import builtin, definition, optimizers
from psserver.keras.model import Model
from psserver.optim.optimizers import Optimizer
from psserver.tensors.layout import Array, Rows

Batch = tuple[Array, Array]


class KerasTrainer(Model):
    def __init__(self, job: Job, data: Dataset, optimizer: Optimizer) -> None:
        self._optimizer = optimizers.to_keras(optimizer) if job.local_steps != 1 else None
        super().__init__(job.model, *definition.for_worker(job, data))
        if self._optimizer is not None:
            self._optimizer.build(list(self._with_role(idl.Role.TRAINABLE).values()))

    def _with_role(self, role: int) -> dict[int, Any]:
        return {p: weight for p, weight in enumerate(self.keras.weights) if self.layout[p].role == role}

    def trace(self) -> None:
        self._step = self.compiled(self._gradient_step if self._optimizer is None else self._local_step, labelled=True)

    def warm_up(self) -> None:
        """Trace and run once before any lease is held. The first download undoes its effect."""
        with self.user_errors("in a training step"):
            if self._optimizer is None:
                self._step(*self.batch(self.data.train[:2]))
            elif not tf.config.functions_run_eagerly():
                self._step.get_concrete_function()  # running it would move the optimizer's slots

    def batch(self, samples: Samples) -> Batch:
        return self.inputs(samples.x), self.targets(samples.y)

    def rows(self, batches: Sequence[Batch]) -> Rows:
        return {}

    def _loss_and_gradients(self, x: Any, y: Any) -> tuple[Any, dict[int, Any]]:
        trainable = {p: weight.value for p, weight in self._with_role(idl.Role.TRAINABLE).items()}
        with tf.GradientTape() as tape:
            loss = self.loss(x, y, self.keras(x, training=True), training=True)
        gradients = tape.gradient(loss, trainable)
        # An embedding's gradient repeats indices; making it dense sums them.
        return loss, {p: tf.convert_to_tensor(g) for p, g in gradients.items() if g is not None}

    def _gradient_step(self, x: Any, y: Any) -> tuple[Any, dict[int, Any]]:
        loss, gradients = self._loss_and_gradients(x, y)
        averaged = self._with_role(idl.Role.AVERAGED)
        return loss, gradients | {p: tf.identity(weight.value) for p, weight in averaged.items()}

    def _local_step(self, x: Any, y: Any) -> Any:
        loss, gradients = self._loss_and_gradients(x, y)
        assert self._optimizer is not None
        self._optimizer.apply(list(gradients.values()), [self.keras.weights[p] for p in gradients])
        return loss

    def train(self, weights: Sequence[Array], batches: Sequence[Batch], rate: float) -> tuple[float, dict[int, Array]]:
        with self.user_errors("in a training step"):
            self.load(weights)
            if self._optimizer is None:
                loss, tensors = self._step(*batches[0])
                arrays = {position: np.asarray(tensor) for position, tensor in tensors.items()}
                arrays |= local_steps.batch_statistics(self.layout, weights, arrays, 1)
            else:
                self._optimizer.learning_rate = max(rate, 1e-12)  # FTRL divides by it
                loss = np.mean([self._step(*batch) for batch in batches])
                arrays = local_steps.changes(self.layout, weights, self.weights.read(), len(batches))
        return float(loss) * builtin.loss_unit(self.name, self.data), arrays
