"""Leases the batches of an epoch's validation to the copies. Nothing of it is saved: the chief can redo it alone.

Invariant: each batch that is committed is in exactly one of the records.
"""

import math
from collections.abc import Callable

import idl
from psserver.errors import InputError
from psserver.store.ledger import UNKNOWN, DataPlan, Ledger, Part


class Validation:
    def __init__(self, chief: str, scored: idl.Scored, clock: Callable[[], float]) -> None:
        if not 0 < scored.batches < UNKNOWN:
            raise InputError(f"the validation has {scored.batches} batches")
        self.chief, self._digest, self._clock = chief, scored.digest, clock
        self._ledger = Ledger(DataPlan(scored.batches, 1, 1))
        self._leases: dict[str, Part] = {}
        self._records: dict[str, tuple[int, bytes]] = {}  # each with the start of its last range
        self._leased_at = clock()

    def claim(self, session: str, scored: idl.Scored, copies: int) -> idl.Scoring:
        """Commits the range that the session has scored, and gives it another. A repeated claim gets the same."""
        ledger, lease = self._ledger, self._leases.get(session)
        if lease is not None and lease[0] == scored.start:
            ledger.commit(self._leases.pop(session))
            self._records[session] = lease[0], bytes(scored.record)
        # A copy whose range was taken away has batches in its metrics that another scores too.
        if scored.digest != self._digest or scored.start != self._records.get(session, (None,))[0]:
            return idl.Scoring(is_over=True)
        if session == self.chief and ledger.next_start() is None and self._clock() - self._leased_at > scored.patience:
            for other in [each for each in self._leases if each != session]:
                ledger.give_back(self._leases.pop(other))
        if session not in self._leases and ledger.next_start() is not None:
            fair = math.ceil((ledger.plan.total - ledger.cursor) / (2 * max(1, copies)))
            self._leases[session], self._leased_at = ledger.take(max(1, min(scored.wanted, fair))), self._clock()
        if session in self._leases:
            return idl.Scoring(start=self._leases[session][0], stop=self._leases[session][1])
        if session != self.chief:
            return idl.Scoring(is_over=True)
        records: list[bytes | memoryview] | None = (
            [record for _, record in self._records.values()] if ledger.finished else None
        )
        return idl.Scoring(is_over=ledger.finished, records=records)
