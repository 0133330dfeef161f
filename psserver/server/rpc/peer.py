"""What the ps holds for one connection: its blob in transit, and its share of the budget.

Only that connection's greenlet touches it, and all of it ends with the connection.
"""

import time
from collections import deque
from collections.abc import Callable

import idl
from psserver.errors import PSError
from psserver.server.rpc.budget import Budget
from psserver.tensors import buffers
from psserver.tensors.layout import Array
from psserver.tensors.spill import Spill
from psserver.wire.pieces import Assembly

_UNCOUNTED = 1 << 16  # bytes; the limit on connections bounds these


class Peer:
    def __init__(self, budget: Budget, largest_blob: Callable[[], int], *, trusted: bool) -> None:
        self.trusted = trusted
        self.challenge = b""
        self.assembly = Assembly(self._allocate)
        self.appended = Spill()
        self.began_after: object = None  # what the ps held as the first of those bytes came
        self.blob_began = 0.0
        self.outgoing: deque[idl.Piece] = deque()
        self.after_last_piece: Callable[[], None] | None = None
        self.accounts: tuple[idl.Totals, ...] = ()  # whose traffic this is, once a session has joined
        self.on_close: Callable[[], None] = lambda: None
        self.closed = self.stops = False  # one that `stops` the ps is waiting to hear how that went
        self._budget, self._largest_blob = budget, largest_blob
        self._reserved = 0

    @property
    def in_transit(self) -> bool:
        return self.assembly.started or bool(self.outgoing)

    def reserve(self, size: int) -> None:
        """Have room for a blob of `size` bytes until `settle` finds nothing in transit."""
        if size > max(self._reserved, _UNCOUNTED):
            self._release()  # waiting while holding a share could deadlock
            self._budget.acquire(size)
            self._reserved = size

    def take_appended(self) -> Array:
        appended, self.appended = self.appended, Spill()
        return appended.take()

    def settle(self) -> None:
        """A call has been answered."""
        if not self.outgoing and self.after_last_piece is not None:
            self.after_last_piece()
            self.after_last_piece = None
        if not self.in_transit:
            self._release()

    def drop_outgoing(self) -> None:
        self.outgoing.clear()
        self.after_last_piece = None

    def close(self) -> None:
        self.closed = True
        self.on_close()
        self.assembly.discard()
        self.appended.close()
        self.drop_outgoing()
        self._release()

    def _allocate(self, size: int) -> Array:
        if size > (limit := self._largest_blob()):
            raise PSError(f"a blob of {size:,} bytes passes the limit of {limit:,}", idl.ErrorCode.LIMIT)
        self.reserve(size)
        self.blob_began = time.monotonic()
        return buffers.allocate(size)

    def _release(self) -> None:
        if self._reserved:
            self._budget.release(self._reserved)
            self._reserved = 0
