"""The loop of a job that goes step by step: take a lease and weights, and upload the gradient beside the next."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import idl
from psserver.client.holdings import Holdings
from psserver.client.outgoing import Outgoing, naming_divergence
from psserver.client.prefetch import Prefetcher
from psserver.client.session import Session, Wanted
from psserver.client.snapshot import Snapshot
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.data.samples import Samples
from psserver.errors import Diverged
from psserver.tensors.layout import Array, Layout, Rows

log = logging.getLogger("psserver.worker")


class Trainer(Protocol):
    data: Dataset
    layout: Layout

    def batch(self, samples: Samples) -> Any: ...

    def rows(self, batch: Any) -> Rows:
        """Lists the rows of each table that a batch needs."""

    def gradient(self, weights: Sequence[Array], batch: Any) -> tuple[float, dict[int, Array]]:
        """Computes the loss, and what to upload."""


class Loop:
    def __init__(self, session: Session, prefetcher: Prefetcher, trainer: Trainer, job: Job) -> None:
        self._session, self._prefetcher, self._trainer, self._job = session, prefetcher, trainer, job
        self._blocking = job.blocking or job.mode == "sync"
        # One lease is computed while the upload of the one before is still in flight.
        self._wanted = 1 if self._blocking else 2
        self._holdings = Holdings()
        self._in_flight: Future[idl.Receipt] | None = None
        self._refused = False

    def run(self) -> int:
        """Trains until the job is over, and returns its state."""
        stopwatch = self._session.stopwatch
        self._await_lease()  # waiting for other workers to start is not the network's doing
        while self._holdings:
            start, stop = self._holdings.take(self._holdings.first.stop)
            with stopwatch.measure("data"):
                batch = self._trainer.batch(self._trainer.data.leased(start, stop, self._job.seed))
                rows = self._trainer.rows(batch)
            with stopwatch.waiting():
                snapshot = self._weights(rows)
            with stopwatch.measure("compute"):
                loss, arrays = self._trainer.gradient(list(snapshot.values()), batch)
            if not math.isfinite(loss):
                raise Diverged(
                    f"training diverged: the loss is {loss} at step {snapshot.version.step}; lower --learning-rate"
                )
            with stopwatch.waiting():
                self._send(Outgoing(arrays, base=snapshot.version, loss=loss, want_leases=self._wanted, rows=rows))
                self._await_lease()
        return self._holdings.state

    def _weights(self, rows: Rows) -> Snapshot:
        if rows:
            return self._prefetcher.part(Wanted(list(range(len(self._trainer.layout))), rows))
        refused, self._refused = self._refused, False
        return self._prefetcher.next(fresh=refused)

    def _send(self, outgoing: Outgoing) -> None:
        self._settle()  # before the cut, since that grant still lists this lease
        (lease,) = self._holdings.cut()
        outgoing = outgoing._replace(lease=lease)
        if self._blocking:
            self._take(self._upload(outgoing))
        else:
            self._in_flight = self._session.in_background(lambda: self._upload(outgoing))

    def _upload(self, outgoing: Outgoing) -> idl.Receipt:
        with naming_divergence(self._trainer.layout, outgoing, "lower --learning-rate"):
            # Never `until_applied`: in sync mode, the step may be waiting for this worker's next gradient.
            return self._session.upload(outgoing, until_applied=False)

    def _settle(self) -> None:
        if self._in_flight is not None:
            in_flight, self._in_flight = self._in_flight, None
            self._take(in_flight.result())

    def _take(self, receipt: idl.Receipt) -> None:
        if receipt.outcome == idl.Outcome.REFUSED:
            self._refused = True
            log.debug("the ps refused an upload: %s", receipt.reason)
        if receipt.grant is not None:
            self._holdings.accept(receipt.grant)

    def _await_lease(self) -> None:
        """Returns with a lease to compute, or with none when the job is over."""
        if not self._holdings:
            self._settle()
            self._holdings.await_lease(lambda: self._session.claim(self._wanted))
