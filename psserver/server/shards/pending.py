"""A shard's slices of one generation: uploads until ps 0 commits them, downloads until they are collected."""

import time

import idl
from psserver import limits
from psserver.errors import InputError, PSError
from psserver.server.rpc.changes import Changes
from psserver.server.rpc.peer import Peer
from psserver.server.shards.transfers import Reply, Transfers
from psserver.store.expiring import ExpiringBuffer
from psserver.store.update import Update
from psserver.tensors.layout import Array, Version
from psserver.wire import blobs


class PendingSlices:
    def __init__(self, generation: int, transfers: Transfers, capacity: int, deposit_seconds: float) -> None:
        self.generation, self.transfers = generation, transfers
        self.deposits: ExpiringBuffer[str, Update] = ExpiringBuffer(capacity, deposit_seconds, time.monotonic)
        self._offers: ExpiringBuffer[int, Reply] = ExpiringBuffer(capacity, limits.COLLECT_SECONDS, time.monotonic)
        self._last_ticket = 0
        self._offered = Changes()

    def deposit(self, peer: Peer, key: str, upload: idl.Upload) -> int:
        if not 0 < len(key) <= limits.NAME_CHARACTERS:
            raise InputError(f"a deposit's key has 1 to {limits.NAME_CHARACTERS} characters")
        update = self.transfers.receive(peer, upload)
        self.deposits.put(key, update, update.nbytes)
        return self.generation

    def offer(self, ticket: int, reply: Reply) -> None:
        self._offers.put(ticket, reply, reply.size, evict=True)  # the log cannot wait; a client can ask again
        self._last_ticket = max(self._last_ticket, ticket)
        self._offered.announce()

    def offer_state(self, ticket: int, version: Version, state: list[Array]) -> None:
        self.offer(ticket, Reply(version, blobs.bundle(state)))

    def collect(self, peer: Peer, generation: int, ticket: int) -> idl.Collected:
        if generation == self.generation:
            if not self._offered.wait_until(lambda: ticket <= self._last_ticket):
                return idl.Collected()
            if (reply := self._offers.take(ticket)) is not None:
                peer.reserve(reply.size)
                return idl.Collected(weights=self.transfers.deliver(peer, reply))
        raise PSError("a shard no longer has that download", idl.ErrorCode.BUSY)

    def expire(self) -> list[str]:
        """The keys of the deposits that nobody committed."""
        self._offers.expire()
        return self.deposits.expire()
