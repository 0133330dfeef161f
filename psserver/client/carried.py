"""A worker's books on the tensors that have no gradient. They travel only once a step is seen to change them."""

import time
from collections.abc import Sequence

import idl
from psserver.client.replica import Replica
from psserver.optim import carry, merge
from psserver.optim.carry import Rule
from psserver.tensors.layout import Array, Layout

_CHEAP = 0.01  # of the time, for comparing tensors that have not changed so far


class CarriedTensors:
    def __init__(self, layout: Layout, replica: Replica) -> None:
        self._layout, self._replica = layout, replica
        self._positions = [p for p, tensor in enumerate(layout) if tensor.role != idl.Role.TRAINABLE]
        self._start: dict[int, Array] = {}  # each one's value without the steps that are not yet sent
        self._merged: dict[int, Array] = {}
        self._rules: dict[int, Rule] = {}  # of those that have changed
        self._probed: dict[int, Rule | None] = {}
        self._directions: dict[int, set[int]] = {}  # MAX if it has risen, MIN if it has fallen
        self._search_at = 0.0

    def load(self, weights: Sequence[Array]) -> None:
        """Gives the replica the ps's values."""
        self._replica.write({p: weights[p] for p in self._positions if not self._replica.holds(p, weights[p])})
        self._merged = {position: weights[position] for position in self._positions}
        self._start = dict(self._merged)

    def forget_rules(self) -> None:
        """Has them found anew, since a decay may follow a schedule."""
        self._probed.clear()

    def _is_statistic(self, position: int) -> bool:
        return self._layout[position].role == idl.Role.AVERAGED and self._layout[position].blend < 1

    def _keep(self, position: int, steps: int, shared_steps: int) -> float:
        return merge.kept(self._rules[position].blend, steps, shared_steps * self._is_statistic(position))

    def _changed(self, *, is_last: bool) -> list[int]:
        changed = [p for p in self._rules if not self._replica.holds(p, self._start[p])]
        if is_last or time.monotonic() >= self._search_at:
            began = time.monotonic()
            others = (position for position in self._positions if position not in self._rules)
            changed += [p for p in others if not self._replica.holds(p, self._start[p])]
            self._search_at = began + (time.monotonic() - began) / _CHEAP
        return changed

    def take(self, steps: int, shared_steps: int, *, is_last: bool) -> tuple[dict[int, Array], list[idl.Carry]]:
        """Makes the upload of the tensors that these steps have changed, and the rules that it must name."""
        ends = {position: self._replica.view(position).copy() for position in self._changed(is_last=is_last)}
        self._find_rules(list(ends))
        arrays = {}
        for position, end in ends.items():
            rule, keep = self._rules[position], self._keep(position, steps, shared_steps)
            arrays[position], self._start[position] = carry.to_send(rule, self._start[position], end, keep), end
        named = {position: self._rules[position] for position in ends if not self._is_statistic(position)}
        return arrays, [idl.Carry(tensor=p, rule=rule.kind, blend=rule.blend) for p, rule in named.items()]

    def _find_rules(self, changed: list[int]) -> None:
        """Does so for a worker that is alone too, since another may join before its delta is merged."""
        if unknown := [p for p in changed if not self._is_statistic(p) and p not in self._probed]:
            self._probed |= self._replica.rules(unknown)
        for position in changed:
            if self._is_statistic(position):
                self._rules[position] = Rule(idl.Rule.BLEND, self._layout[position].blend)
            else:
                self._rules[position] = self._probed.get(position) or self._rule_by_direction(position)

    def _rule_by_direction(self, position: int) -> Rule:
        start, end, seen = (
            self._start[position],
            self._replica.view(position),
            self._directions.setdefault(position, set()),
        )
        seen |= {kind for kind, moved in ((idl.Rule.MAX, end > start), (idl.Rule.MIN, end < start)) if moved.any()}
        return Rule(next(iter(seen))) if len(seen) == 1 else Rule()

    def adopt(self, weights: Sequence[Array], steps: int, shared_steps: int) -> None:
        """Takes a merge's values, beneath what the steps since the last upload have done."""
        new = {p: weights[p] for p in self._positions if weights[p] is not self._merged[p]}
        self._find_rules(changed := [p for p in new if not self._replica.holds(p, self._start[p])])
        own = {
            p: carry.adopted(
                self._rules[p], new[p], self._start[p], self._replica.view(p), self._keep(p, steps, shared_steps)
            )
            for p in changed
        }
        self._replica.write(new | own)
        self._start, self._merged = self._start | new, self._merged | new
