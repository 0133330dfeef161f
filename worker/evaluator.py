"""`worker-daemon --evaluator`: scores the weights after each epoch on its own machine, and at the end."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import idl
from psserver.client.session import Session
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.observe.summary import scores_text

if TYPE_CHECKING:
    from psserver.keras.model import Model

log = logging.getLogger("psserver.worker")

_POLL_SECONDS = 0.25


def run(session: Session, job: Job, data: Dataset, check: Callable[["Model"], None]) -> None:
    from psserver.keras.served import ServedModel

    model = ServedModel.of(job, data)
    check(model)
    log.info("%s evaluates %s on %s samples", session.name, job.model, f"{len(data.test):,}")
    due = every = job.evaluate_every or 1
    while True:
        status: idl.Status = session.control.call("get_global_status")
        epoch, over = status.totals.samples_applied // len(data.train), status.state != idl.JobState.TRAINING
        if over or epoch >= due:
            snapshot = session.download()
            model.load(list(snapshot.values()))
            log.info("after epoch %d, at step %d: %s", epoch, snapshot.version.step, scores_text(model.evaluate()))
            due = (epoch // every + 1) * every
        if over:
            return
        time.sleep(_POLL_SECONDS)
