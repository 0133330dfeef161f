"""The driver's preset for `--local-steps`. Each lease is one round, and its delta is a step of the ps."""

from collections.abc import Callable, Iterator

import idl
from psserver.client.driver import Driver, Merged
from psserver.client.holdings import Holdings
from psserver.client.outgoing import Outgoing
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.client.snapshot import Snapshot
from psserver.config.job import Job

_ROOM_TO_OVERLAP = 3  # versions of staleness for each worker; a delta that began beside an exchange takes two


class LocalSteps(Driver):
    def __init__(self, session: Session, replica: Replica, job: Job) -> None:
        super().__init__(session, replica)
        self.holdings = Holdings()
        self._batch_size, self._is_sync = job.batch_size, job.mode == "sync"
        is_tight = job.max_staleness is not None and job.max_staleness < _ROOM_TO_OVERLAP * job.workers
        # One lease is trained on while the exchange of the one before is in flight.
        self._wanted = 1 if job.blocking or self._is_sync or is_tight else 2
        self._lease_is_trained = False

    @property
    def has_trained(self) -> bool:
        """Says whether the weights that the replica has taken hold any worker's steps."""
        return self._base.version.step > 0

    def batches(self) -> Iterator[tuple[int, int, float]]:
        """Gives the start, the stop and the learning rate of each batch to train on, until the job is over."""
        while goes_on := self._start():
            while goes_on:
                lease = self.holdings.first
                start, stop = self.holdings.take(self._batch_size)
                self._lease_is_trained = stop == lease.stop
                yield start, stop, lease.learning_rate
                goes_on = self.after_step()

    def _start(self) -> bool:
        self.holdings.clear()
        if goes_on := self.holdings.await_lease(lambda: self._session.claim(self._wanted)):
            with self._session.stopwatch.waiting():
                self.begin(self._session.download())
        return goes_on

    def _round_is_over(self) -> bool:
        return self._lease_is_trained

    def _must_wait(self) -> bool:
        return not self.holdings or (self._lease_is_trained and self._since.count > 0)

    def _with_work(self, outgoing: Outgoing) -> Outgoing:
        (lease,) = self.holdings.cut()
        return outgoing._replace(lease=lease, scale=lease.delta_scale, want_leases=self._wanted)

    def _transfer(self, outgoing: Outgoing, on_sent: Callable[[], None]) -> tuple[idl.Receipt, Snapshot | None]:
        if self._is_sync:  # the step may be waiting for this worker's next delta
            return self._session.upload(outgoing, until_applied=False), None
        return super()._transfer(outgoing, on_sent)

    def _adopt(self, merged: Merged) -> bool:
        assert merged.grant is not None
        return (
            self.holdings.accept(merged.grant) and bool(self.holdings or self._since.count) and super()._adopt(merged)
        )
