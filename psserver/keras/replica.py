"""A worker's copy of the model in a job of rounds. It trains with Keras's own step and the user's own optimizer."""

import contextlib
import logging
import statistics
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.keras import backends, optimizers
from psserver.keras.local_optimizer import LocalOptimizer
from psserver.keras.model import Model
from psserver.keras.roles import all_layers
from psserver.keras.weights import Weights
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

# Each of N workers makes 1/N of the steps, so Keras's 0.99 would leave BatchNorm's statistics N times as stale.
_SHARED_NORM_MOMENTUM = 0.9


class KerasReplica(Model):
    def __init__(self, job: Job, network: Any, data: Dataset, optimizer: Optimizer) -> None:
        """`optimizer` is the ps's, which applies where the user's model brings none."""
        optimizers.install(network, job, optimizer)
        schedule = Schedule(job.warmup_steps or 0, job.decay_steps)
        self._optimizers = [
            LocalOptimizer(each, schedule, keep_momentum=job.momentum is not None)
            for each in optimizers.all_of(network)
        ]
        if any(each.use_ema for each in optimizers.all_of(network)):
            log.warning("warning: the optimizer's moving average (use_ema) stays here; the result is the merged model")
        self._norms = [
            (layer, layer.momentum)
            for layer in all_layers(network)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.momentum > _SHARED_NORM_MOMENTUM
        ]
        self._losses: list[float] = []
        super().__init__(job.model, network, data)

    def trace(self) -> None:
        self._step: backends.Step | None = None
        self._shared = False

    def _step_for(self, shared: bool) -> backends.Step:
        changing = [each for each in self._optimizers if each.has_momentum_to_give]
        if self._step is None or ((changing or self._norms) and shared != self._shared):
            for layer, own in self._norms:
                layer.momentum = _SHARED_NORM_MOMENTUM if shared else own
            for each in changing:
                why = "the merge has the momentum (--momentum overrides this)" if shared else "this worker is alone"
                log.info("the optimizer's %s, since %s", each.share(shared), why)
            progress = [each.progress for each in self._optimizers]
            self._step = backends.current().training_step(self.keras, progress, self.batch_signature(labelled=True))
        self._shared = shared
        return self._step

    def batch(self, samples: Samples) -> tuple[Array, Array]:
        return self.inputs(samples.x), self.targets(samples.y)

    def train(self, batch: tuple[Array, Array], step: float, *, shared: bool) -> None:
        """`step` is the job's, for the learning rate."""
        with self.user_errors("in a training step"):
            if (loss := self._step_for(shared)(step, *batch)) is not None:
                self._losses.append(float(loss))

    def warm_up(self, sizes: Sequence[int], *, shared: bool) -> float:
        """Compiles the step for batches of these sizes, and times the last. `load` must follow."""
        batches = [self.batch(self.data.train[:size]) for size in sizes]
        self.add({position: np.zeros(tensor.shape, tensor.dtype) for position, tensor in enumerate(self.layout)})
        with self.user_errors("in a training step"):
            if not self.keras.optimizer.built and len(self._optimizers) == 1:
                self.keras.optimizer.build(self.keras.trainable_variables)
            with _restoring(self.keras.optimizer.variables):
                for batch in batches:
                    self.train(batch, 0, shared=shared)
                began = time.monotonic()
                self.train(batches[-1], 0, shared=shared)
                return time.monotonic() - began

    def read(self) -> dict[int, Array]:
        return self.weights.read_live()

    def add(self, changes: Mapping[int, Array]) -> None:
        self.weights.add(changes)

    def take_loss(self) -> float | None:
        losses, self._losses = self._losses, []
        self.keras.reset_metrics()
        if not losses:
            return None
        return losses[-1] if backends.current().LOSS_IS_A_RUNNING_MEAN else statistics.mean(losses)


@contextlib.contextmanager
def _restoring(variables: Iterable[Any]) -> Iterator[None]:
    """A new optimizer's slots are mostly zeros, which need no copy."""
    saved = [(variable, copy if (copy := Weights.copy_of(variable)).any() else None) for variable in variables]
    yield
    for variable, value in saved:
        variable.assign(keras.ops.zeros(variable.shape, variable.dtype) if value is None else value)
