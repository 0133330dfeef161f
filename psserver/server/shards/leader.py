"""The Shards service on ps 0: it gives the others their share, serves them its log, and gathers their state."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial

import gevent
from gevent.event import Event
from gevent.lock import Semaphore

import idl
from psserver import limits
from psserver.client import shards
from psserver.client.connection import Connection
from psserver.config.description import Description
from psserver.config.spec import parse_address
from psserver.errors import InputError, PSError, first_line
from psserver.server.monitor import Monitor
from psserver.server.options import Options
from psserver.server.rpc.changes import Changes
from psserver.server.rpc.peer import Peer
from psserver.server.rpc.pools import Pool
from psserver.server.shards.pending import PendingSlices
from psserver.server.shards.sole import DEPOSIT_RULE, Sole, StartAgain
from psserver.store.expiring import ExpiringBuffer
from psserver.store.journal import Journal
from psserver.store.store import Store
from psserver.store.update import Encoded, Update
from psserver.tensors.layout import Array
from psserver.wire import blobs, pieces, rows
from psserver.wire.protocol import check

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 30.0
_STOP_SECONDS = 5.0
_ALIVE_SECONDS = 3 * limits.PARK_SECONDS  # within which a living shard calls again


class Leader(Sole):
    holds_all = False

    def __init__(self, store: Store, monitor: Monitor, description: Description, own: Options) -> None:
        super().__init__(store, monitor.stopwatch, keeps_bytes=description.job.durable)
        self._monitor, self._description, self._credentials = monitor, description, own.credentials
        self.changes = Changes()
        self.journal = store.journal = Journal(own.shards, self.changes.announce)
        generation = store.coordinator.version.generation
        self.pending = PendingSlices(generation, self._transfers, own.max_in_flight)
        self._dropped = ExpiringBuffer[str, None](own.max_in_flight, limits.DEPOSIT_SECONDS, time.monotonic)
        self._copies = ExpiringBuffer[tuple[str, int], Encoded](
            own.max_in_flight, limits.DEPOSIT_SECONDS, time.monotonic
        )
        self._heard: dict[int, tuple[Peer, float]] = {}
        self._awaited_since = math.inf
        # They stay open, since a certificate may expire in mid-job.
        self._connections: dict[int, Connection] = {}
        self._fetching = Semaphore()
        self._out_of_step, self._is_replaced = Event(), False
        self._shards = monitor.shards = [
            idl.ShardStatus(address="", bytes_up=0, bytes_down=0) for _ in range(own.shards)
        ]
        self._shards[0].address = str(own.address)
        self._following: set[int] = set()
        self._stopped: set[int] = set()
        self._pool = Pool(2)

    @property
    def addresses(self) -> list[str]:
        return [shard.address for shard in self._shards]

    @property
    def complete(self) -> bool:
        return len(self._following) == len(self._shards) - 1

    # For clients

    def deposit(self, peer: Peer, session: str, key: str, upload: idl.Upload) -> int:
        self.store.coordinator.members.mark_alive(session)
        self.pending.deposit(peer, session, key, upload)
        return self.pending.generation

    def collect(self, peer: Peer, session: str, generation: int, ticket: int) -> idl.Collected:
        return self.pending.collect(peer, generation, ticket)

    def receive(self, peer: Peer, upload: idl.Upload) -> Update:
        if upload.deposit is None:
            raise InputError(DEPOSIT_RULE)
        if (update := self.pending.deposits.take(upload.deposit)) is None:
            raise PSError("it no longer has that deposit", idl.ErrorCode.BUSY)
        for index in range(1, len(self._shards)) if update.encoded else ():
            if (copy := self._copies.take((upload.deposit, index))) is None:
                raise PSError(f"ps {index} has sent no copy of its slice for the log", idl.ErrorCode.BUSY)
            update.encoded.append(copy)
        return update

    def confirm(self, upload: idl.Upload) -> None:
        if str(upload.deposit) in self._dropped:
            raise PSError("it no longer has that deposit", idl.ErrorCode.BUSY)

    def send(self, peer: Peer, request: idl.Download) -> idl.Weights:
        """Has every shard offer its slice of one version."""
        sharding, tickets = self.store.sharding, []
        assert sharding is not None
        self._check_complete()
        ids = rows.unpack(sharding.layout, request.rows)

        def download_of(index: int) -> idl.Download:
            return idl.Download(
                codec=request.codec,
                have=request.have,
                tensors=request.tensors,
                rows=rows.pack(sharding.rows(ids, index)),
                exact=request.exact,
                dithered=request.dithered,
            )

        reply = self._transfers.encode(download_of(0), lambda: tickets.append(self.journal.send(download_of)))
        self.pending.offer(tickets[0], reply)
        return idl.Weights(version=reply.version.message(), blob=blobs.pack([], reply=True)[0], ticket=tickets[0])

    # For the other shards

    def attach(self, peer: Peer, index: int, address: str, protocol: int) -> idl.Share:
        check(caller=protocol)
        self._check_index(index)
        self._check_vacant(peer, index)
        if index in self._following:
            log.warning("warning: ps %d has lost its share; all shards go back to the last checkpoint", index)
            self._out_of_step.set()
            raise PSError("it is going back to its last checkpoint", idl.ErrorCode.BUSY)
        if not self.store.initialized:
            raise PSError("no client has initialized it yet", idl.ErrorCode.BUSY)
        self._shards[index].address, self._heard[index] = str(parse_address(address)), (peer, time.monotonic())
        peer.outgoing = pieces.split(chunk for item in blobs.bundle(self.store.shares[index]) for chunk in item.chunks)
        version, counts = self.store.coordinator.version.message(), self.store.shard.counts
        description = self._description.message(self.store.layout, self.addresses)
        state, has_velocity = peer.outgoing.popleft(), self.store.coordinator.rules.has_velocity
        return idl.Share(
            version=version, description=description, counts=counts, state=state, has_velocity=has_velocity
        )

    def _check_vacant(self, peer: Peer, index: int) -> None:
        """Refuses a second shard with a living one's index. One that starts again finds the one before it silent."""
        if (before := self._heard.get(index)) is None or before[0] is peer:
            return
        self.changes.wait_until(lambda: before[0].closed or self._heard[index] is not before, _ALIVE_SECONDS)
        if self._heard[index] is not before or (before[0].in_transit and not before[0].closed):
            raise InputError(
                f"ps {index} is running already, at {self._shards[index].address}; give each its own --index"
            )

    def abandon(self, peer: Peer | None, keys: list[str]) -> None:
        with self.writer:
            for key in keys:
                self.pending.deposits.take(key)
                for index in range(1, len(self._shards)):
                    self._copies.take((key, index))
                self._dropped.put(key, None, 0, evict=True)
                self.store.drop(key)

    def copy_deposit(self, peer: Peer, index: int, key: str, upload: idl.Upload) -> None:
        self._check_index(index)
        if self.store.sharding is not None:
            ids, data = rows.unpack(self.store.sharding.layouts[index], upload.rows), peer.assembly.take()
            self._copies.put((key, index), Encoded(upload.blob.sections, data, ids), len(data))

    def follow(
        self,
        peer: Peer,
        index: int,
        generation: int,
        played: int,
        traffic: dict[str, idl.Totals],
        spans: idl.Spans | None,
    ) -> list[idl.Entry]:
        self._check_index(index)
        if generation != self.pending.generation or not self._shards[index].address:
            raise PSError("ps 0 has started again; attach anew", idl.ErrorCode.NOT_READY)
        self._heard[index] = peer, time.monotonic()
        if index not in self._following:
            self._following.add(index)
            del self.store.shares[index]
            log.info("ps %d attached, at %s", index, self._shards[index].address)
            self.changes.announce()
        self._monitor.count_traffic(index, traffic)
        self._monitor.take_spans(f"ps {index}", spans)
        self.changes.wait_until(lambda: self._is_replaced or self.journal.read(index, played))
        entries = self.journal.read(index, played)
        if entries and entries[-1].action == idl.Action.STOP:
            peer.after_last_piece = partial(self._note_stopped, index)
        return entries

    def _note_stopped(self, index: int) -> None:
        self._stopped.add(index)
        self.changes.announce()

    def checkpoint(self, peer: Peer) -> None:
        if not self.save():
            raise PSError("ps 0 could not write a checkpoint; see its log", idl.ErrorCode.INTERNAL)

    def _check_index(self, index: int) -> None:
        if not 0 < index < len(self._shards):
            raise InputError(f"ps 0 has {len(self._shards)} shards, so there is no ps {index}; give each the same spec")

    def _check_complete(self) -> None:
        if not self.changes.wait_until(lambda: self.complete):
            missing = min(set(range(1, len(self._shards))) - self._following)
            raise PSError(f"ps {missing} has not attached; is its ps-daemon running?", idl.ErrorCode.BUSY)

    # For ps 0 itself

    def problem(self) -> str | None:
        now, patience = time.monotonic(), self._description.job.heartbeat_timeout
        if self.store.initialized:
            self._awaited_since = min(self._awaited_since, now)
        for index in set(range(1, len(self._shards))) - self._stopped:
            if index not in self._heard and now - self._awaited_since > patience:
                return f"ps {index} has not attached, so training stands still; is its ps-daemon running?"
            peer, heard_at = self._heard.get(index, (None, now))
            if (
                peer
                and not peer.in_transit
                and now - heard_at > (min(patience, _ALIVE_SECONDS) if peer.closed else patience)
            ):
                where = self._shards[index].address
                return f"ps {index} at {where} has been silent for {now - heard_at:.0f} s, so training stands still"
        return None

    def request_state(self, *, slots: bool) -> Callable[[list[Array]], list[Array]]:
        return partial(self._whole_state, self.journal.send_state(slots=slots))

    def _whole_state(self, ticket: int, own: list[Array]) -> list[Array]:
        self._check_complete()
        calls = [partial(self._fetch_state, index, ticket, len(own)) for index in range(1, len(self._shards))]
        with self._fetching:
            return self._pool.run(lambda: self.store.joined([own, *shards.in_parallel(calls)]))

    def _fetch_state(self, index: int, ticket: int, count: int) -> list[Array]:
        assert self.store.sharding is not None
        address, layout = parse_address(self._shards[index].address), self.store.sharding.layouts[index]
        tensors = [layout[position] for position in self.store.state_tensor_positions[:count]]
        try:
            if index not in self._connections or self._connections[index].closed:
                self._connections[index] = Connection(address, self._credentials, _SILENCE_SECONDS)
            size = sum(tensor.nbytes for tensor in tensors)
            state = shards.collect(self._connections[index], "", self.pending.generation, ticket, size)
            return blobs.unbundle(tensors, state.data)
        except OSError as error:
            raise PSError(f"cannot reach ps {index} at {address} ({first_line(error)})", idl.ErrorCode.BUSY) from None

    def run(self) -> StartAgain:
        gevent.spawn(self._save_once_complete)
        while not self._out_of_step.wait(limits.PARK_SECONDS):
            self._dropped.expire()
            self._copies.expire()
            self.abandon(None, self.pending.expire())
        return StartAgain()

    def _save_once_complete(self) -> None:
        """Writes a first checkpoint once all have attached, since any shard's restart goes back to one."""
        self.changes.wait_until(lambda: self.complete, math.inf)
        self.save()

    def release_callers(self) -> None:
        self._is_replaced = True
        self.changes.announce()

    def stop(self, *, signalled: bool) -> None:
        if not signalled:  # after a signal, the others wait for this one's return
            self.journal.append(idl.Entry(action=idl.Action.STOP))
            self.changes.wait_until(lambda: self._stopped >= self._following, _STOP_SECONDS)
