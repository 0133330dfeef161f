"""Rounds in which each copy has data of its own, so that a fast one must not outvote a slow one.

Invariant: each merge takes every owner to the same share of its epoch, as nearly as whole batches allow.
"""

import math
from dataclasses import dataclass

import idl
from psserver.errors import InputError
from psserver.store.coordinator import Coordinator
from psserver.store.ledger import UNKNOWN, Ledger, Part
from psserver.store.rounds import RoundRules, RoundScheduler, Worker
from psserver.store.sessions import SessionRecord, printable

_NEVER = 1e9  # seconds; such a round ends by its steps alone


def add_owner(ledger: Ledger, own: idl.OwnData) -> bool:
    """Gives a copy's data a part of the epoch. Returns whether it had none."""
    plan, name = ledger.plan, printable(own.owner[:200])
    if not 0 <= own.batches < UNKNOWN // max(1, plan.owners):
        raise InputError(f"{name} has {own.batches:,} batches of its own")
    for owner, digest, start, stop in plan.owned:
        if owner == own.owner:
            if stop - start != own.batches:
                raise InputError(
                    f"{name} has {own.batches:,} batches of its own, but {stop - start:,} in the epoch under way; "
                    "give it the data that it had, or use --restart"
                )
            return False
        if digest and digest == own.digest:
            raise InputError(
                f"{name} and {printable(owner[:200])} hold the same data, although own_data=True; let "
                "psserver.rank() choose it, or give psctl run --exclude PATH so that each host reads its own PATH"
            )
    if len(plan.owned) >= plan.owners:
        raise InputError(f"the call has its {plan.owners} copies with their own data, so {name} cannot take part")
    if not plan.is_cut:
        ledger.add_owned(own.owner, own.digest, own.batches)
    return not plan.is_cut


@dataclass(frozen=True)
class LevelRules(RoundRules):
    def start(self, coordinator: Coordinator, weight_bytes: int) -> "LevelRounds":
        return LevelRounds(coordinator, self, weight_bytes)


class LevelRounds(RoundScheduler):
    def __init__(self, coordinator: Coordinator, rules: RoundRules, weight_bytes: int) -> None:
        super().__init__(coordinator, rules, weight_bytes)
        self._owners: dict[str, str] = {}  # by session
        self._planned: tuple[Ledger, int] | None = None  # the epoch and its progress, for which the next two hold
        self._share = self._step = 0.0  # of an epoch: that the open round is to reach, and that a round takes

    def observe(self, session: SessionRecord, pace: idl.Pace | None) -> None:
        super().observe(session, pace)
        if pace is None or pace.epoch is None or pace.epoch.own is None:
            raise InputError("the chief has own_data=True, so every copy needs it")
        self._owners[session.id] = pace.epoch.own.owner

    def _parts(self) -> dict[str, Part]:
        """Gives each owner's part of the epoch, once all are known."""
        plan = self._ledger.plan
        has_all = plan.is_cut or len(plan.owned) == plan.owners
        return {owner: (start, stop) for owner, _, start, stop in plan.owned if has_all}

    def _due(self, part: Part, rounds: int = 1) -> int:
        """Counts the batches that an owner has to add in so many rounds, from the open one on."""
        ledger, size = self._ledger, part[1] - part[0]
        if self._planned != (ledger, ledger.applied):
            self._plan_round()
        left = ledger.left_in(part, with_open=True)
        return min(left, round(size * (self._share + (rounds - 1) * self._step)) - (size - left))

    def _plan_round(self) -> None:
        ledger, parts, present = self._ledger, self._parts(), self._present()
        self._begin_round(present)
        self._planned, sizes = (ledger, ledger.applied), {owner: stop - start for owner, (start, stop) in parts.items()}
        slowest = max(sizes.get(self._owners[each.session.id], 0) * each.pace.step_seconds for each in present)
        step = min(self._length.seconds / (slowest or 1), self._most_samples(len(parts)) / (ledger.plan.samples or 1))
        self._step = max(step, 1 / max(1, *sizes.values()))
        lefts = ((sizes[owner], ledger.left_in(part, with_open=True)) for owner, part in parts.items())
        # A batch is due once the share has passed its middle.
        first = min(((size - left + 0.5) / size for size, left in lefts if left), default=1.0)
        self._share = first + self._step - 0.5 / max(1, *sizes.values())

    def _present(self) -> list[Worker]:
        trains = self._coordinator.members.trains
        return [each for each in self._workers.values() if each.arrived_at is not None or trains(each.session)]

    def claim(self, session: SessionRecord, *, wanted: int) -> tuple[list[idl.Lease], idl.RoundPlan]:
        leases, plan = super().claim(session, wanted=wanted)
        plan.seconds, plan.workers = _NEVER, max(1, self._ledger.plan.owners)
        if (part := self._parts().get(self._owners[session.id])) is not None:
            parts = dict(sorted(self._parts().items()))
            plan.own_start, plan.own_sizes = part[0], [stop - start for start, stop in parts.values()]
            plan.owner = list(parts).index(self._owners[session.id])
        return leases, plan

    def _may_start(self) -> bool:
        return bool(self._parts())

    def _top_up(self, worker: Worker) -> int:
        coordinator, session = self._coordinator, worker.session
        if (part := self._parts().get(owner := self._owners[session.id])) is None:
            return 1
        for other in self._workers.values():  # the owner's earlier life, whose heartbeat has yet to time out
            if other is not worker and self._owners[other.session.id] == owner and other.session.leases:
                if other.session.connections:
                    raise InputError("two copies hold the same data, although own_data=True")
                coordinator.work.revoke(other.session)
        while self._due(part) > 0 and (left := self._ledger.left_in(part, with_open=False)):
            leased = self._ledger.left_in(part, with_open=True) - left
            if (lacking := self._due(part, 2) - leased) <= 0:
                break
            coordinator.lease(session, lacking, part[0])
            coordinator.start_clock()
        return max(1, self._due(part))

    def _weight(self, worker: Worker, staleness: int) -> float:
        """Weighs all deltas alike. One with more steps is longer, so each batch counts the same."""
        return 1 / self._ledger.plan.owners

    def _most_momentum(self) -> float:
        return 1 - 1 / self._ledger.plan.owners

    def due_at(self) -> float:
        arrived = {self._owners[each.session.id] for each in self._workers.values() if each.arrived_at is not None}
        is_due = arrived and all(owner in arrived or self._due(part) <= 0 for owner, part in self._parts().items())
        return -math.inf if is_due else math.inf
