"""Ps 0's ordered log for the other shards, and how one of them plays an entry of it.

Invariant: after the same entries, every shard is at the same version.
"""

from collections import deque
from collections.abc import Callable

import idl
from psserver import limits
from psserver.errors import PSError
from psserver.store.expiring import ExpiringBuffer
from psserver.store.shard import Shard
from psserver.store.update import Update

_ENTRIES_PER_READ = 1000


class Journal:
    def __init__(self, shards: int, on_append: Callable[[], None] = lambda: None) -> None:
        self.shards = shards
        self._on_append = on_append
        self._unplayed: dict[int, deque[idl.Entry]] = {index: deque() for index in range(1, shards)}
        self._played = dict.fromkeys(self._unplayed, 0)
        self._tickets = 0

    def append(self, action: int, deposit: str = "", rate: float = 0.0) -> None:
        self._append(lambda _: idl.Entry(action=action, deposit=deposit, rate=rate))

    def send(self, download_of: Callable[[int], idl.Download]) -> int:
        """The ticket under which each shard will have its download of the version that is current."""
        self._tickets += 1
        self._append(lambda index: idl.Entry(action=idl.Action.SEND, ticket=self._tickets, download=download_of(index)))
        return self._tickets

    def send_state(self, *, slots: bool) -> int:
        self._tickets += 1
        self._append(lambda _: idl.Entry(action=idl.Action.SEND_STATE, ticket=self._tickets, slots=slots))
        return self._tickets

    def _append(self, entry_of: Callable[[int], idl.Entry]) -> None:
        for index, entries in self._unplayed.items():
            entries.append(entry_of(index))
        self._on_append()

    def read(self, index: int, played: int) -> list[idl.Entry]:
        """What follows this shard's first `played` entries, as far as fits a frame. Those are forgotten."""
        entries = self._unplayed[index]
        if not 0 <= played - self._played[index] <= len(entries):
            raise PSError(f"ps {index} has played {played} entries, which the log cannot follow on from")
        for _ in range(played - self._played[index]):
            entries.popleft()
        self._played[index] = played
        taken: list[idl.Entry] = []
        size = values = 0
        for entry in entries:
            size += sum(len(rows.ids) for rows in (entry.download and entry.download.rows) or ())
            values += len((entry.download and entry.download.tensors) or ())
            if taken and (size > limits.PIECE_BYTES or values > limits.TENSORS or len(taken) == _ENTRIES_PER_READ):
                break
            taken.append(entry)
        return taken


class OutOfStep(PSError):
    """This shard cannot reach ps 0's version. All must go back to the last checkpoint."""


def play(entry: idl.Entry, shard: Shard, deposits: ExpiringBuffer[str, Update]) -> None:
    """An entry that changes the weights or the deposits."""
    if entry.action == idl.Action.APPLY:
        shard.apply(entry.rate)
        return
    if entry.action == idl.Action.MERGE:
        shard.merge(entry.rate)
        return
    update = deposits.take(entry.deposit)
    if entry.action == idl.Action.DROP:
        return
    if update is None:
        raise OutOfStep("ps 0 committed an upload whose slice is not here")
    if entry.action == idl.Action.HOLD:
        shard.hold(update, entry.rate)
    else:
        (shard.gather if entry.action == idl.Action.GATHER else shard.replace)(update)
