"""The Shards service on ps 0: it gives the others their share, serves them its log, and gathers their state."""

import contextlib
import logging
from collections.abc import Callable
from functools import partial

from gevent.event import Event

import idl
from psserver import limits
from psserver.client import shards
from psserver.client.connection import Connection
from psserver.errors import InputError, PSError, first_line
from psserver.layout import Array
from psserver.server.changes import Changes
from psserver.server.depot import Depot
from psserver.server.monitor import Monitor
from psserver.server.options import Options
from psserver.server.peer import Peer
from psserver.server.pools import Pool
from psserver.server.transfers import Transfers
from psserver.spec import parse_address
from psserver.store.journal import Journal
from psserver.store.store import Store
from psserver.store.update import Update
from psserver.wire import blobs, pieces, rows

log = logging.getLogger(__name__)

_SILENCE_SECONDS = 30.0
_STOP_SECONDS = 5.0


class Leader:
    def __init__(
        self,
        store: Store,
        monitor: Monitor,
        transfers: Transfers,
        describe: Callable[[], idl.Description],
        own: Options,
    ) -> None:
        self._store, self._monitor, self._describe, self._credentials = store, monitor, describe, own.credentials
        self.changes = Changes()
        self.journal = store.journal = Journal(own.shards, self.changes.announce)
        self.depot = Depot(store.coordinator.version.generation, transfers, own.max_in_flight, limits.DEPOSIT_SECONDS)
        self.out_of_step = Event()
        self.save: Callable[[], bool] = lambda: False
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
        self._store.coordinator.hear(session)
        return self.depot.deposit(peer, key, upload)

    def collect(self, peer: Peer, session: str, generation: int, ticket: int) -> idl.Collected:
        return self.depot.collect(peer, generation, ticket)

    def deposited(self, key: str) -> Update:
        if (update := self.depot.deposits.take(key)) is None:
            raise PSError("it no longer has that deposit", idl.ErrorCode.BUSY)
        return update

    def send(self, request: idl.Download) -> idl.Weights:
        """Has every shard offer its slice of one version."""
        sharding, tickets = self._store.sharding, []
        assert sharding is not None
        self._check_complete()
        ids = rows.unpack(sharding.layout, request.rows)

        def download_of(index: int) -> idl.Download:
            return idl.Download(
                codec=request.codec,
                have=request.have,
                tensors=request.tensors,
                rows=rows.pack(sharding.rows(ids, index)),
            )

        reply = self.depot.transfers.encode(download_of(0), lambda: tickets.append(self.journal.send(download_of)))
        self.depot.offer(tickets[0], reply)
        return idl.Weights(version=reply.version.message(), blob=blobs.pack([], reply=True)[0], ticket=tickets[0])

    # For the other shards

    def attach(self, peer: Peer, index: int, address: str) -> idl.Share:
        self._check_index(index)
        if index in self._following:
            log.warning("warning: ps %d has lost its share; all shards go back to the last checkpoint", index)
            self.out_of_step.set()
            raise PSError("it is going back to its last checkpoint", idl.ErrorCode.BUSY)
        if not self._store.initialized:
            raise PSError("no client has initialized it yet", idl.ErrorCode.BUSY)
        self._shards[index].address = str(parse_address(address))
        peer.outgoing = pieces.split(chunk for item in blobs.bundle(self._store.shares[index]) for chunk in item.chunks)
        version, counts = self._store.coordinator.version.message(), self._store.shard.counts
        return idl.Share(version=version, description=self._describe(), counts=counts, state=peer.outgoing.popleft())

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
        if generation != self.depot.generation or not self._shards[index].address:
            raise PSError("ps 0 has started again; attach anew", idl.ErrorCode.NOT_READY)
        if index not in self._following:
            self._following.add(index)
            del self._store.shares[index]
            log.info("ps %d attached, at %s", index, self._shards[index].address)
            self.changes.announce()
        self._monitor.count_traffic(index, traffic)
        self._monitor.take_spans(f"ps {index}", spans)
        self.changes.wait_until(lambda: self.journal.read(index, played))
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

    def whole(self, own: list[Array], ticket: int) -> list[Array]:
        """From this shard's state, and the ticket of the others' at the same version."""
        self._check_complete()
        calls = [partial(self._fetch_state, index, ticket, len(own)) for index in range(1, len(self._shards))]
        return self._pool.run(lambda: self._store.joined([own, *shards.in_parallel(calls)]))

    def _fetch_state(self, index: int, ticket: int, count: int) -> list[Array]:
        assert self._store.sharding is not None
        address, layout = parse_address(self._shards[index].address), self._store.sharding.layouts[index]
        tensors = [layout[position] for position in self._store.owners[:count]]
        try:
            with contextlib.closing(Connection(address, self._credentials, _SILENCE_SECONDS)) as connection:
                size = sum(tensor.nbytes for tensor in tensors)
                return blobs.unbundle(tensors, shards.collect(connection, "", self.depot.generation, ticket, size).data)
        except OSError as error:
            raise PSError(f"cannot reach ps {index} at {address} ({first_line(error)})", idl.ErrorCode.BUSY) from None

    def expire(self) -> None:
        for key in self.depot.expire():
            self.journal.append(idl.Action.DROP, key)

    def stop_others(self) -> None:
        self.journal.append(idl.Action.STOP)
        self.changes.wait_until(lambda: self._stopped >= self._following, _STOP_SECONDS)
