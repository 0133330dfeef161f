"""Trains the job's Keras model with its own optimizer: in rounds, or with `--local-steps`."""

import dataclasses
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from psserver.client.local_steps import LocalSteps
from psserver.client.rounds import RoundDriver
from psserver.client.session import Session
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.keras import builtin, definition, optimizers
from psserver.keras.model import Model
from psserver.keras.replica import KerasReplica
from psserver.keras.step import TrainingStep, loss_in
from psserver.optim.optimizers import Optimizer
from psserver.optim.schedule import Schedule
from psserver.tensors.layout import Array
from psserver.wire import codecs
from worker.read_ahead import ReadAhead

log = logging.getLogger("psserver.worker")


class _Replica(KerasReplica):
    loss_unit = 1.0

    def take_loss(self) -> float | None:
        """Gives the round's mean, in the labels' own unit. Keras's is the mean since the metrics were reset."""
        self.model.reset_metrics()
        return (loss := super().take_loss()) and loss * self.loss_unit


class RoundTrainer(Model):
    def __init__(self, job: Job, network: Any, data: Dataset, optimizer: Optimizer) -> None:
        """`optimizer` is the ps's, which applies where the user's model brings none."""
        optimizers.install(network, job, optimizer)
        super().__init__(job.model, network, data)
        schedule, signature = Schedule(job.warmup_steps or 0, job.decay_steps), self.batch_signature(labelled=True)
        own = optimizers.all_of(network)
        step = TrainingStep(network, own, schedule, keep_momentum=job.momentum is not None, signature=signature)
        self.replica = _Replica(network, step)
        self.replica.loss_unit = builtin.loss_unit(job.model, data)
        self.replica.state.anchor([0] * len(own), 0)  # a schedule starts with the job, whatever the model has seen

    def batch(self, samples: Samples) -> tuple[Array, Array]:
        return self.inputs(samples.x), self.targets(samples.y)

    def train(self, batch: tuple[Array, Array], step: int, workers: int) -> None:
        with self.user_errors("in a training step"):
            self.replica.train(batch, step, workers)

    def warm_up(self, sizes: Sequence[int], workers: int) -> float:
        """Compiles the step for batches of these sizes. Returns the time that the last takes."""
        batches = [self.batch(self.data.train[:size]) for size in sizes]
        with self.user_errors("in a training step"):
            self.replica.step.build(batches[-1], workers)
            with self.replica.trials(batches[-1], workers):
                step, offsets = self.replica.step.with_workers(workers), self.replica.state.offsets
                for batch in batches:
                    step.run(offsets, batch)
                began = time.monotonic()
                loss_in(step.run(offsets, batches[-1]))
                return time.monotonic() - began


def trainer_of(job: Job, data: Dataset, optimizer: Optimizer) -> RoundTrainer:
    return RoundTrainer(job, *definition.for_worker(job, data), optimizer)


def train(session: Session, trainer: RoundTrainer, own: Job, ps: Job) -> int:
    """Trains until the job is over, and returns its state. `own` is the ps's job under this worker's flags."""
    data, size, stopwatch = trainer.data, own.batch_size, session.stopwatch
    if own.codec == "topk":
        log.info("topk does not mix with the momentum of rounds, so this worker uses the job's codec")
    codec = None if own.codec in (ps.codec, "auto", "topk") else codecs.BY_NAME[own.codec]
    seconds = trainer.warm_up([each for each in (len(data.train) % size, size) if each], ps.workers)
    driver = RoundDriver(session, trainer.replica, size, seconds, codec=codec, overlap=not own.blocking)
    steps_per_epoch = math.ceil(len(data.train) / ps.batch_size)
    trainer.replica.last_step = steps_per_epoch * (ps.epochs or 0)
    ahead = ReadAhead(lambda start, stop: trainer.batch(data.leased(start, stop, ps.seed)))
    for start, stop, progress, workers in driver.batches():
        with stopwatch.measure("data"):
            batch = ahead.batch((start, stop), driver.next_batch())
        epoch, place = divmod(progress, len(data.train))
        with stopwatch.measure("compute"):
            trainer.train(batch, epoch * steps_per_epoch + place // ps.batch_size, workers)
    return driver.holdings.state


def trainer_for_local_steps(job: Job, data: Dataset, optimizer: Optimizer) -> RoundTrainer:
    """Makes one that has the ps's optimizer, and no schedule, since each lease brings its rate."""
    network, data = definition.for_worker(job, data)
    network.optimizer = None
    return RoundTrainer(dataclasses.replace(job, warmup_steps=0, decay_steps=None), network, data, optimizer)


def train_local_steps(session: Session, trainer: RoundTrainer, job: Job) -> int:
    """Trains until the job is over, and returns its state."""
    data, replica, stopwatch, last_rate = trainer.data, trainer.replica, session.stopwatch, None
    trainer.warm_up([min(job.batch_size, len(data.train))], 1)
    driver = LocalSteps(session, replica, job)
    for step, (start, stop, rate) in enumerate(driver.batches()):
        with stopwatch.measure("data"):
            batch = trainer.batch(data.leased(start, stop, job.seed))
        with stopwatch.measure("compute"):
            if rate != last_rate:
                trainer.keras.optimizer.learning_rate = max(last_rate := rate, 1e-12)  # FTRL divides by it
            if not step and driver.has_trained:
                replica.ftrl.note_missed_training()
            replica.ftrl.before_step(shared=True)
            trainer.train(batch, step, 1)
    return driver.holdings.state
