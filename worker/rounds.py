"""Trains the job's Keras model in rounds."""

import logging
import math

from psserver.client.rounds import Rounds
from psserver.client.session import Session
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.keras import definition
from psserver.keras.replica import KerasReplica
from psserver.optim.optimizers import Optimizer
from psserver.wire import codecs

log = logging.getLogger("psserver.worker")


def replica_of(job: Job, data: Dataset, optimizer: Optimizer) -> KerasReplica:
    return KerasReplica(job, *definition.for_worker(job, data), optimizer)


def train(session: Session, replica: KerasReplica, own: Job, ps: Job) -> int:
    """`own` is the ps's job under this worker's flags. Returns the state in which the job was left."""
    data, size, stopwatch = replica.data, own.batch_size, session.stopwatch
    if own.codec == "topk":
        log.info("topk does not mix with the momentum of rounds, so this worker uses the job's codec")
    codec = None if own.codec in (ps.codec, "auto", "topk") else codecs.BY_NAME[own.codec]
    sizes = [each for each in (len(data.train) % size, size) if each]
    rounds = Rounds(session, replica, size, replica.warm_up(sizes, ps.workers), codec=codec, overlap=not own.blocking)
    steps_per_epoch = math.ceil(len(data.train) / ps.batch_size)
    for start, stop, progress, workers in rounds.batches():
        with stopwatch.measure("data"):
            batch = replica.batch(data.leased(start, stop, ps.seed))
        epoch, place = divmod(progress, len(data.train))
        with stopwatch.measure("compute"):
            replica.train(batch, epoch * steps_per_epoch + place // ps.batch_size, workers)
    return rounds.state
