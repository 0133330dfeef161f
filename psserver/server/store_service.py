"""The Store service. It runs on the hub; whoever holds `writer` is the one writer."""

import math
import time
from collections.abc import Callable
from functools import partial

from gevent.event import Event
from gevent.lock import Semaphore

import idl
from predictor import events
from psserver.description import Description
from psserver.errors import InputError, PSError
from psserver.layout import Layout, check_values
from psserver.server.changes import Changes
from psserver.server.connection_calls import ConnectionCalls
from psserver.server.downloads import check_download
from psserver.server.leader import Leader
from psserver.server.monitor import Monitor
from psserver.server.options import Options
from psserver.server.parking import Parking
from psserver.server.peer import Peer
from psserver.server.pools import Pool
from psserver.server.transfers import Transfers
from psserver.store.coordinator import Coordinator
from psserver.store.sessions import Session
from psserver.store.store import Store
from psserver.store.update import Update
from psserver.wire import blobs


class StoreService(ConnectionCalls):
    def __init__(
        self,
        coordinator: Coordinator,
        monitor: Monitor,
        description: Description,
        options: Options,
        emit: Callable[[events.Event], None],
    ) -> None:
        super().__init__(options.credentials.token)
        self.coordinator, self.monitor, self.stopwatch = coordinator, monitor, monitor.stopwatch
        self._write = Pool(1).run_sized
        self.store = Store(coordinator, self._write)
        self.parking, self.changes, self.writer = Parking(), Changes(), Semaphore()
        self.closed = False
        self.all_applied, self.finished, self.exported, self.stopping = Event(), Event(), Event(), Event()
        self._description, self._emit = description.to_json(), emit
        self._transfers = Transfers(lambda: self.store.shard, self.writer, self.stopwatch)
        self._milestone, self._milestone_reached = math.inf, Event()
        self.leader: Leader | None = None
        if options.shards > 1:
            self.leader = Leader(self.store, monitor, self._transfers, self.describe, options)

    @property
    def state(self) -> int:
        if self.exported.is_set():
            return idl.JobState.EXPORTED
        if self.finished.is_set():
            return idl.JobState.FINISHED
        if self.stopping.is_set():
            return idl.JobState.STOPPING
        return idl.JobState.SERVING if self.coordinator.ledger is None else idl.JobState.TRAINING

    def notify(self) -> None:
        """Wake the calls that wait for a step, a lease or a departure."""
        if self.coordinator.ledger is not None and self.coordinator.ledger.finished:
            self.all_applied.set()
        if self.coordinator.totals.samples_applied >= self._milestone:
            self._milestone_reached.set()
        self.changes.announce()

    def await_samples(self, count: int) -> None:
        """For one greenlet, which is then not woken at every update."""
        self._milestone, self._milestone_reached = count, Event()
        self._milestone_reached.wait()

    def _check_open(self) -> None:
        if self.closed:
            raise PSError("it is shutting down", idl.ErrorCode.BUSY)

    def _hear(self, peer: Peer, session: str) -> Session:
        member = self.coordinator.hear(session)
        peer.accounts = (self.coordinator.totals, member.status.totals)
        return member

    # Without a session

    def describe(self, peer: Peer | None = None) -> idl.Description:
        layout = self.store.layout.message() if self.store.initialized else None
        return idl.Description(
            layout=layout, job=self._description, shards=self.leader.addresses if self.leader else None
        )

    def get_global_status(self, peer: Peer | None = None) -> idl.Status:
        return self.monitor.status(self.state)

    def stop(self, peer: Peer) -> None:
        peer.after_last_piece = self.stopping.set  # once the caller has its answer

    def initialize(self, peer: Peer, layout: list[idl.Tensor], blob: idl.Blob) -> bool:
        tensors, data = Layout.of(layout), peer.assembly.take()
        if [(s.tensor, s.codec) for s in blob.sections] != [(p, idl.Codec.RAW) for p in range(len(tensors))]:
            raise InputError("initialize takes every tensor, raw and in order")
        arrays = list(blobs.decode(tensors, blob.sections, data).values())
        with self.writer:
            for tensor, array in zip(tensors, arrays, strict=True):
                self._write(partial(check_values, tensor, array, idl.Kind.PARAMETERS), tensor.nbytes)
            self._check_open()
            return self.store.initialize(tensors, arrays)

    # Membership and leases

    def join(self, peer: Peer, session: str, name: str, device: str) -> None:
        self.coordinator.join(session, name, device)
        self._hear(peer, session)

    def heartbeat(self, peer: Peer, session: str, report: idl.Report | None, spans: idl.Spans | None) -> int:
        member = self._hear(peer, session)
        member.take_report(report)
        self.monitor.take_spans(member.name, spans)
        return self.state

    def leave(self, peer: Peer, session: str, report: idl.Report | None, spans: idl.Spans | None) -> None:
        member = self.coordinator.sessions.find(session)
        member.take_report(report, last=True)
        self.monitor.take_spans(member.name, spans)
        self.coordinator.leave(member)
        self.notify()

    def claim(self, peer: Peer, session: str, want_leases: int) -> idl.Grant:
        member = self._hear(peer, session)
        self.changes.wait_until(lambda: self._grant(member, want_leases).leases or self.state != idl.JobState.TRAINING)
        return self._grant(member, 0)

    def _grant(self, member: Session, wanted: int) -> idl.Grant:
        state, trainers = self.state, self.coordinator.trainers
        with self.stopwatch.measure("data"):
            leases = self.coordinator.claim(member, wanted if state == idl.JobState.TRAINING else 0)
        if self.coordinator.trainers != trainers:
            self.notify()  # others may be waiting for this one to start
        return idl.Grant(state=state, leases=leases)

    # Uploads

    def non_blocking_upload(self, peer: Peer, session: str, upload: idl.Upload) -> idl.Receipt:
        member = self._hear(peer, session)
        update = self._receive(peer, upload)
        mark = self.stopwatch.start()
        with self.writer:
            self.stopwatch.stop("wait", mark)
            self._check_open()
            with self.stopwatch.measure("apply"):
                receipt = self.store.upload(member, update, upload.deposit or "")
        self.notify()
        grant = self._grant(member, upload.want_leases) if upload.want_leases else None
        return idl.Receipt(outcome=receipt.outcome, version=receipt.version, reason=receipt.reason, grant=grant)

    def _receive(self, peer: Peer, upload: idl.Upload) -> Update:
        if self.leader is None and upload.deposit is None:
            return self._transfers.receive(peer, upload)
        if self.leader is None or upload.deposit is None:
            raise InputError("an upload names a deposit if, and only if, the job has several ps; see shards.thrift")
        return self.leader.deposited(upload.deposit)

    def upload(self, peer: Peer, session: str, upload: idl.Upload) -> idl.Receipt:
        receipt = self.non_blocking_upload(peer, session, upload)
        return self.await_receipt(peer, session) if receipt.outcome == idl.Outcome.GATHERED else receipt

    def await_receipt(self, peer: Peer, session: str) -> idl.Receipt:
        member = self._hear(peer, session)
        self.changes.wait_until(lambda: member.receipt is None or member.receipt.outcome != idl.Outcome.GATHERED)
        if member.receipt is None:
            raise InputError("this session has made no upload")
        return member.receipt

    def exchange(self, peer: Peer, session: str, upload: idl.Upload, download: idl.Download) -> idl.Exchanged:
        check_download(self.store.layout, download)  # a failure after the upload would hide its receipt
        receipt = self.upload(peer, session, upload)
        applied = receipt.outcome == idl.Outcome.APPLIED
        return idl.Exchanged(receipt=receipt, weights=self._send(peer, download) if applied else None)

    # Downloads

    def download(self, peer: Peer, session: str, download: idl.Download) -> idl.Weights:
        self._hear(peer, session)
        check_download(self.store.layout, download)
        return self._send(peer, download)

    def _send(self, peer: Peer, download: idl.Download) -> idl.Weights:
        return self._transfers.send(peer, download) if self.leader is None else self.leader.send(download)

    def non_blocking_download(
        self, peer: Peer, session: str, download: idl.Download, prefetch: idl.Prefetch
    ) -> idl.Push:
        self._hear(peer, session)
        arrived, ticket = time.monotonic(), prefetch.ticket
        if self.parking.announce(session, ticket):
            self._emit(events.StepBegan(session, arrived, ticket, prefetch.step_seconds, prefetch.transfer_seconds))
        released = self.parking.wait(session, ticket)
        held = time.monotonic() - arrived
        return idl.Push(held_seconds=held, weights=self.download(peer, session, download) if released else None)

    def hurry(self, peer: Peer, session: str, ticket: int) -> None:
        self._hear(peer, session)
        self.parking.release(session, ticket)
