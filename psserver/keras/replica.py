"""A worker's copy of the model in a job of rounds. It trains with Keras's own step and the user's own optimizer."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.keras import builtin, optimizers
from psserver.keras.model import Model
from psserver.keras.step import TrainingStep, loss_in
from psserver.keras.weights import Weights
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)


class KerasReplica(Model):
    def __init__(self, job: Job, network: Any, data: Dataset, optimizer: Optimizer) -> None:
        """`optimizer` is the ps's, which applies where the user's model brings none."""
        optimizers.install(network, job, optimizer)
        if any(each.use_ema for each in optimizers.all_of(network)):
            log.warning("warning: the optimizer's moving average (use_ema) stays here; the result is the merged model")
        self._job = job
        self._loss: float | None = None
        super().__init__(job.model, network, data)

    def trace(self) -> None:
        job, signature = self._job, self.batch_signature(labelled=True)
        schedule = Schedule(job.warmup_steps or 0, job.decay_steps)
        self._step = TrainingStep(self.keras, schedule, keep_momentum=job.momentum is not None, signature=signature)

    def batch(self, samples: Samples) -> tuple[Array, Array]:
        return self.inputs(samples.x), self.targets(samples.y)

    def train(self, batch: tuple[Array, Array], step: int, workers: int) -> None:
        """`step` is the job's, for the learning rate."""
        with self.user_errors("in a training step"):
            logs = self._step.among(workers).run(step, batch)
            self._loss = (loss := loss_in(logs)) and loss * builtin.loss_unit(self.name, self.data)

    def warm_up(self, sizes: Sequence[int], workers: int) -> float:
        """Compiles the step for batches of these sizes, and times the last. `load` must follow."""
        batches = [self.batch(self.data.train[:size]) for size in sizes]
        self.add({position: np.zeros(tensor.shape, tensor.dtype) for position, tensor in enumerate(self.layout)})
        with self.user_errors("in a training step"):
            self._step.among(workers).trace(batches[-1])
            with _restoring(self.keras.optimizer.variables):
                for batch in batches:
                    self.train(batch, 0, workers)
                began = time.monotonic()
                self.train(batches[-1], 0, workers)
                return time.monotonic() - began

    def read(self) -> dict[int, Array]:
        return self.weights.read_live()

    def add(self, changes: Mapping[int, Array]) -> None:
        self.weights.add(changes)

    def take_loss(self) -> float | None:
        """Keras's own is the mean since the metrics were reset."""
        loss, self._loss = self._loss, None
        self.keras.reset_metrics()
        return loss


@contextlib.contextmanager
def _restoring(variables: Iterable[Any]) -> Iterator[None]:
    """A new optimizer's slots are mostly zeros, which need no copy."""
    saved = [(variable, copy if (copy := Weights.copy_of(variable)).any() else None) for variable in variables]
    yield
    for variable, value in saved:
        variable.assign(keras.ops.zeros(variable.shape, variable.dtype) if value is None else value)
