"""The Store service. It runs on the hub."""

import time
from collections.abc import Mapping
from functools import partial

import idl
from psserver.config.description import Description
from psserver.errors import InputError
from psserver.server.job.durability import Durability
from psserver.server.job.lifecycle import Lifecycle
from psserver.server.monitor import Monitor
from psserver.server.rpc.connection_calls import ConnectionCalls
from psserver.server.rpc.peer import Peer
from psserver.server.rpc.pools import Pool
from psserver.server.services.parking import Parking
from psserver.server.shards.downloads import check_download
from psserver.server.shards.sole import Sole
from psserver.store.attachments import OPTIMIZER
from psserver.store.rounds import RoundScheduler
from psserver.store.sessions import SessionRecord
from psserver.store.shard import Run
from psserver.tensors.layout import Array, Layout, check_values
from psserver.wire import blobs, pieces

_disk = Pool(2)


def first_weights(peer: Peer, tensors: Layout, blob: idl.Blob, run: Run, held: Mapping[int, Array]) -> list[Array]:
    """Decodes a run's first weights, of which the blob lacks those that are `held`."""
    data, wanted = peer.assembly.take(), [(p, idl.Codec.RAW) for p in range(len(tensors)) if p not in held]
    if [(s.tensor, s.codec) for s in blob.sections] != wanted:
        raise InputError("initialize takes every tensor, raw and in order")
    arrays = blobs.decode(tensors, blob.sections, data)
    arrays |= {p: array.reshape(-1).view(tensors[p].dtype).reshape(tensors[p].shape) for p, array in held.items()}
    for position, array in arrays.items():
        run(partial(check_values, tensors[position], array, idl.Kind.PARAMETERS), array.nbytes)
    return [arrays[position] for position in range(len(tensors))]


def attachment_reply(peer: Peer, data: Array | None) -> idl.Attachment:
    if data is None:
        return idl.Attachment()
    peer.reserve(len(data))
    peer.outgoing = pieces.split([data.data])
    return idl.Attachment(piece=peer.outgoing.popleft())


class StoreService(ConnectionCalls):
    def __init__(
        self,
        role: Sole,
        lifecycle: Lifecycle,
        monitor: Monitor,
        parking: Parking,
        description: Description,
        token: str | None,
        durability: Durability,
    ) -> None:
        super().__init__(token)
        self._role, self._lifecycle, self._monitor, self._parking = role, lifecycle, monitor, parking
        self._store, self._coordinator, self._stopwatch = role.store, lifecycle.coordinator, monitor.stopwatch
        self._description, self._durability = description, durability
        self._slots = object()  # stands for the optimizer's present slots

    def _mark_alive(self, peer: Peer, session: str) -> SessionRecord:
        member = self._coordinator.members.mark_alive(session)
        peer.accounts = (self._coordinator.totals, member.status.totals)
        return member

    # Without a session

    def describe(self, peer: Peer) -> idl.Description:
        return self._description.message(self._store.layout if self._store.initialized else None, self._role.addresses)

    def get_global_status(self, peer: Peer) -> idl.Status:
        return self._monitor.status(self._lifecycle.state)

    def stop(self, peer: Peer) -> None:
        peer.after_last_piece = self._lifecycle.stopping.set  # once the caller has its answer

    def report_ending(self, peer: Peer, ending: int, cause: str) -> None:
        self._monitor.take_ending(ending, cause)

    def await_stop(self, peer: Peer) -> idl.Stopped:
        lifecycle, peer.stops = self._lifecycle, True

        def forget() -> None:
            lifecycle.stoppers.discard(peer)
            lifecycle.changes.announce()

        lifecycle.stoppers.add(peer)
        peer.on_close = forget
        lifecycle.stopping.set()
        lifecycle.changes.wait_until(lambda: lifecycle.stop_result)
        peer.after_last_piece = forget if lifecycle.stop_result else None
        return lifecycle.stop_result or idl.Stopped(done=False)

    def initialize(self, peer: Peer, layout: list[idl.Tensor], blob: idl.Blob) -> bool:
        arrays = first_weights(peer, tensors := Layout.of(layout), blob, self._store.run, {})
        with self._role.writer:
            self._lifecycle.check_open()
            is_first = self._store.initialize(tensors, arrays)
        self._durability.await_safe(self._coordinator.version.message(), None)
        return is_first

    # Membership and leases

    def join(self, peer: Peer, session: str, name: str, device: str) -> None:
        self.join_as(peer, session, name, device, None)

    def join_as(self, peer: Peer, session: str, name: str, device: str, is_worker: bool | None) -> None:
        member = self._coordinator.members.join(session, name, device, is_worker)

        def disconnect() -> None:
            member.connections -= 1

        peer.on_close()
        peer.on_close, member.connections = disconnect, member.connections + 1
        self._mark_alive(peer, session)

    def heartbeat(self, peer: Peer, session: str, report: idl.Report | None, spans: idl.Spans | None) -> int:
        member = self._mark_alive(peer, session)
        member.take_report(report)
        self._monitor.take_spans(member.name, spans)
        return self._lifecycle.state

    def leave(self, peer: Peer, session: str, report: idl.Report | None, spans: idl.Spans | None) -> None:
        member = self._coordinator.sessions.find(session)
        member.take_report(report, last=True)
        self._monitor.take_spans(member.name, spans)
        self._coordinator.members.leave(member)
        self._lifecycle.notify()

    def claim(self, peer: Peer, session: str, want_leases: int) -> idl.Grant:
        member = self._mark_alive(peer, session)
        self._store.policy.observe(member, None)
        return self._await_grant(member, want_leases)

    def claim_round(self, peer: Peer, session: str, pace: idl.Pace, want_leases: bool) -> idl.Grant:
        member = self._mark_alive(peer, session)
        self._store.policy.observe(member, pace)
        if (fit := self._store.fit) is not None and pace.epoch is not None and fit.is_open(pace.epoch):
            fit.steer(member, pace.epoch)
            if pace.epoch.own is not None:
                fit.add_owner(pace.epoch.own)
                self._lifecycle.notify()
        return self._await_grant(member, want_leases, pace.epoch)

    def _await_grant(self, member: SessionRecord, want_leases: int, epoch: idl.Epoch | None = None) -> idl.Grant:
        grant = idl.Grant(state=self._lifecycle.state, leases=[])

        def is_answered() -> bool:
            nonlocal grant
            grant = self._grant(member, want_leases, epoch)
            is_asked = grant.plan is not None and (grant.plan.finish or grant.plan.slots_wanted)
            return is_asked or bool(grant.leases) or want_leases <= 0 or grant.state != idl.JobState.TRAINING

        self._lifecycle.changes.wait_until(is_answered)
        return grant

    def _grant(self, member: SessionRecord, wanted: int, epoch: idl.Epoch | None = None) -> idl.Grant:
        state, trainers, fit = self._lifecycle.state, self._coordinator.trainers, self._store.fit
        if fit is not None and not fit.is_open(epoch):
            state = idl.JobState.FINISHED
        if state != idl.JobState.TRAINING or self._lifecycle.all_applied.is_set():
            wanted = 0
        with self._stopwatch.measure("data"):
            leases, plan = self._store.policy.claim(member, wanted=wanted)
        if plan is not None and fit is not None:
            plan.steering, plan.shared = fit.steering, fit.shared()
        if self._coordinator.trainers != trainers:
            self._lifecycle.notify()  # others may be waiting for this one to start
        return idl.Grant(state=state, leases=leases, plan=plan)

    # Attachments

    def append(self, peer: Peer, session: str, piece: idl.Piece, is_first: bool) -> None:
        self._mark_alive(peer, session)
        if is_first:
            peer.take_appended()
            peer.began_after = self._slots
        data = peer.assembly.take()
        peer.reserve(len(peer.appended.held) + len(data))  # all of it, where the disk has no room
        _disk.run(lambda: peer.appended.write(data), inline=is_first)

    def put_attachment(self, peer: Peer, session: str, name: str) -> None:
        member, data, fit = self._mark_alive(peer, session), peer.take_appended(), self._store.fit
        self._lifecycle.check_open()
        if name == OPTIMIZER:
            if fit and not fit.is_chief(member):
                is_first = fit.phase == idl.Phase.CLOSED and name not in self._store.attachments
                if not (fit.phase == idl.Phase.OPEN or is_first) or peer.began_after is not self._slots:
                    return  # the chief's, which its callbacks may have changed, have overtaken these or are about to
            self._slots = object()
        self._store.attachments.put(name, data)
        if name == OPTIMIZER and isinstance(policy := self._store.policy, RoundScheduler):
            policy.slots_wanted = False
            self._lifecycle.notify()

    def attachment(self, peer: Peer, session: str, name: str) -> idl.Attachment:
        member, policy = self._mark_alive(peer, session), self._store.policy
        if name == OPTIMIZER and name not in self._store.attachments and isinstance(policy, RoundScheduler):
            if not policy.can_get_slots(member):
                return idl.Attachment()
            policy.slots_wanted = True
            self._lifecycle.notify()
            if not self._lifecycle.changes.wait_until(lambda: name in self._store.attachments):
                return idl.Attachment(is_coming=True)
        return attachment_reply(peer, self._store.attachments.get(name))

    # Uploads

    def non_blocking_upload(self, peer: Peer, session: str, upload: idl.Upload) -> idl.Receipt:
        member = self._mark_alive(peer, session)
        return self._once_safe(member, self._apply(peer, member, upload))

    def upload(self, peer: Peer, session: str, upload: idl.Upload) -> idl.Receipt:
        member = self._mark_alive(peer, session)
        return self._once_safe(member, self._apply_and_wait(peer, member, upload))

    def await_receipt(self, peer: Peer, session: str) -> idl.Receipt:
        member = self._mark_alive(peer, session)
        return self._once_safe(member, self._await_step(member))

    def exchange(self, peer: Peer, session: str, upload: idl.Upload, download: idl.Download) -> idl.Exchanged:
        check_download(self._store.layout, download)  # a failure after the upload would hide its receipt
        receipt = self._apply_and_wait(peer, member := self._mark_alive(peer, session), upload)
        applied = receipt.outcome == idl.Outcome.APPLIED
        return idl.Exchanged(receipt=receipt, weights=self._send(peer, member, download) if applied else None)

    def _apply(self, peer: Peer, member: SessionRecord, upload: idl.Upload) -> idl.Receipt:
        update = self._role.receive(peer, upload)
        mark = self._stopwatch.start()
        with self._role.writer:
            self._stopwatch.stop("wait", mark)
            self._lifecycle.check_open()
            self._role.confirm(upload)
            self._durability.expect_upload(member, update.kind)
            with self._stopwatch.measure("apply"):
                receipt = self._store.upload(member, update, upload.deposit or "")
        del update
        self._lifecycle.notify()
        grant = self._grant(member, upload.want_leases) if upload.want_leases else None
        return idl.Receipt(outcome=receipt.outcome, version=receipt.version, reason=receipt.reason, grant=grant)

    def _apply_and_wait(self, peer: Peer, member: SessionRecord, upload: idl.Upload) -> idl.Receipt:
        receipt = self._apply(peer, member, upload)
        return self._await_step(member) if receipt.outcome == idl.Outcome.GATHERED else receipt

    def _await_step(self, member: SessionRecord) -> idl.Receipt:
        self._lifecycle.changes.wait_until(
            lambda: member.receipt is None or member.receipt.outcome != idl.Outcome.GATHERED
        )
        if member.receipt is None:
            raise InputError("this session has made no upload")
        return member.receipt

    def _once_safe(self, member: SessionRecord, receipt: idl.Receipt) -> idl.Receipt:
        if receipt.outcome == idl.Outcome.APPLIED:
            self._durability.await_safe(receipt.version, member)
        return receipt

    # Downloads

    def download(self, peer: Peer, session: str, download: idl.Download) -> idl.Weights:
        self._store.steps.count_toward_quorum(member := self._mark_alive(peer, session))
        check_download(self._store.layout, download)
        return self._send(peer, member, download)

    def _send(self, peer: Peer, member: SessionRecord, download: idl.Download) -> idl.Weights:
        """Encodes the newest version while it is being synced, and answers once no crash can undo it."""
        weights = self._role.send(peer, download)
        self._durability.await_safe(weights.version, member)
        return weights

    def non_blocking_download(
        self, peer: Peer, session: str, download: idl.Download, prefetch: idl.Prefetch
    ) -> idl.Push:
        self._mark_alive(peer, session)
        arrived = time.monotonic()
        released = self._parking.park(session, prefetch)
        held = time.monotonic() - arrived
        return idl.Push(held_seconds=held, weights=self.download(peer, session, download) if released else None)

    def hurry(self, peer: Peer, session: str, ticket: int) -> None:
        self._mark_alive(peer, session)
        self._parking.release(session, ticket)
