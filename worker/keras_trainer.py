"""The compiled step of a job that goes step by step: one forward and one backward pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import idl
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.keras import builtin, definition
from psserver.keras.model import Model
from psserver.optim import carry
from psserver.tensors.layout import Array, Rows

Batch = tuple[Array, Array]


class KerasTrainer(Model):
    def __init__(self, job: Job, data: Dataset) -> None:
        super().__init__(job.model, *definition.for_worker(job, data))

    def _with_role(self, role: int) -> dict[int, Any]:
        return {p: weight for p, weight in enumerate(self.keras.weights) if self.layout[p].role == role}

    def trace(self) -> None:
        self._step = self.compiled(self._gradient_step, labelled=True)

    def warm_up(self) -> None:
        """Traces the step and runs it once, before any lease is held. The first download undoes its effect."""
        with self.user_errors("in a training step"):
            self._step(*self.batch(self.data.train[:2]))

    def batch(self, samples: Samples) -> Batch:
        return self.inputs(samples.x), self.targets(samples.y)

    def rows(self, batch: Batch) -> Rows:
        return {}

    def _gradient_step(self, x: Any, y: Any) -> tuple[Any, dict[int, Any]]:
        trainable = {p: weight.value for p, weight in self._with_role(idl.Role.TRAINABLE).items()}
        with tf.GradientTape() as tape:
            loss = self.loss(x, y, self.keras(x, training=True), training=True)
        # An embedding's gradient repeats indices; making it dense sums them.
        gradients = {p: tf.convert_to_tensor(g) for p, g in tape.gradient(loss, trainable).items() if g is not None}
        averaged = self._with_role(idl.Role.AVERAGED)
        return loss, gradients | {p: tf.identity(weight.value) for p, weight in averaged.items()}

    def gradient(self, weights: Sequence[Array], batch: Batch) -> tuple[float, dict[int, Array]]:
        with self.user_errors("in a training step"):
            self.load(weights)
            loss, tensors = self._step(*batch)
        arrays = {position: np.asarray(tensor) for position, tensor in tensors.items()}
        for position, tensor in enumerate(self.layout):
            if tensor.role == idl.Role.AVERAGED:
                rule = carry.Rule(idl.Rule.BLEND, tensor.blend)
                arrays[position] = carry.to_send(rule, weights[position], arrays[position], 1 - rule.blend)
        return float(loss) * builtin.loss_unit(self.name, self.data), arrays
