"""Finds how a PyTorch loop changes the tensors that have no gradient, by watching its first batches.

A buffer that a module's `forward` changes is tried on that module's last inputs. A teacher is fitted to its student.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

import idl
from psserver.client.randomness import Generators
from psserver.optim.carry import FAR, Rule, rule_of
from psserver.torch.tensors import Tensors

_WATCHED_BATCHES, _CHANGES = 32, 3  # a moving average may begin as a copy, so its first change says little
_SMALL = 1 << 20  # values, up to which a buffer is watched before it has changed
_MISFIT = 0.1  # of a teacher's change, by its square


def blend_toward(students: Iterable[Any], old: Any, new: Any) -> float | None:
    """Finds the share of the way toward one of these by which a tensor has moved, if it has."""
    change = (new.double() - old.double()).flatten()
    for student in students:
        gap = (student.double() - old.double()).flatten()
        blend = float(change @ gap / (gap @ gap))
        if 0 < blend < 1.001 and (change - blend * gap).square().sum() < _MISFIT * (change @ change):
            return min(1.0, blend)
    return None


class Probe:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._found: dict[int, Rule | None] = {}
        self._watched: dict[int, list[int]] = {}  # the batches after which each changed, and last the number seen
        self._inputs: dict[Any, tuple[Any, Any]] = {}
        for position, place in enumerate(tensors.places):
            if place.key == "num_batches_tracked":
                self._found[position] = Rule(idl.Rule.SUM)
            elif not (isinstance(place.tensor, torch.nn.Parameter) or place.is_statistic):
                self._watched |= {position: [0]} if place.tensor.numel() <= _SMALL else {}

    def rules(self, positions: Sequence[int]) -> dict[int, Rule | None]:
        """Gives those that are known. It begins to watch the others, and those whose decay may follow a schedule."""
        for position in positions:
            if position not in self._found or (self._found[position] or Rule()).kind == idl.Rule.BLEND:
                self._watched.setdefault(position, [0])
        return {position: self._found[position] for position in positions if position in self._found}

    def before_batch(self) -> Callable[[], None]:
        """Begins to watch a batch. Call the result after it."""
        places, self._inputs = self._tensors.places, {}
        before = {position: places[position].tensor.detach().clone() for position in self._watched}
        owners = {owner for p in before if isinstance(owner := places[p].owner, torch.nn.Module)}
        hooks = [owner.register_forward_pre_hook(self._keep_inputs, with_kwargs=True) for owner in owners]

        def after() -> None:
            for hook in hooks:
                hook.remove()
            for position, old in before.items():
                self._look(position, old)
            self._inputs = {}

        return after

    def _keep_inputs(self, module: Any, arguments: Any, keywords: Any) -> None:
        self._inputs[module] = arguments, keywords

    def _look(self, position: int, old: Any) -> None:
        seen, new = self._watched[position], self._tensors.places[position].tensor.detach()
        seen[-1] += 1
        if old.shape == new.shape and not torch.equal(old, new):
            seen.insert(-1, seen[-1])
            gap = seen[-2] - seen[-3] if len(seen) > 2 else 1
            is_in_forward, rule = self._by_trial(position, old)
            rule = rule if is_in_forward else self._by_fit(old, new)
            if rule is not None and rule.kind == idl.Rule.BLEND:
                rule = rule._replace(blend=1 - (1 - rule.blend) ** (1 / gap))
            if is_in_forward or len(seen) > _CHANGES or not new.is_floating_point():
                self._found[position] = rule
                del self._watched[position]
        elif seen[-1] >= _WATCHED_BATCHES * len(seen):
            del self._watched[position]

    @contextlib.contextmanager
    def _restoring(self, module: Any) -> Iterator[Callable[[], None]]:
        """Gives a function that undoes a trial, but for the tensors of the module's own."""
        owners = [(each, key) for each in module.modules() for key in (*each._buffers, *each._parameters)]
        held = [(each, key, tensor) for each, key in owners if (tensor := getattr(each, key)) is not None]
        saved = [(each, key, tensor, tensor.detach().clone()) for each, key, tensor in held if not tensor.requires_grad]
        states = (generators := Generators()).states()

        def restore() -> None:
            for each, key, tensor, value in saved:
                tensor.data.copy_(value)
                setattr(each, key, tensor)
            generators.restore(states)

        try:
            yield restore
        finally:
            restore()

    def _by_trial(self, position: int, old: Any) -> tuple[bool, Rule | None]:
        """Returns whether the module's `forward` changes the tensor, and its rule if so."""
        place = self._tensors.places[position]
        if isinstance(place.owner, dict) or place.owner not in self._inputs:
            return False, None
        (arguments, keywords), values = self._inputs[place.owner], [self._tensors.view(position).copy()]
        with self._restoring(place.owner) as restore, torch.no_grad():

            def trial(start: Any) -> Any:
                restore()
                self._tensors.write({position: start})
                place.owner(*arguments, **keywords)
                return self._tensors.view(position).copy()

            try:
                values += [once := trial(values[0]), trial(once)]
                if np.array_equal(values[0], once):  # as a maximum is, by a batch that it has seen
                    before = old.to("cpu", torch.from_numpy(once).dtype).numpy()
                    return not np.array_equal(before, trial(before)), None
                rule = rule_of(*values)
                if rule == Rule(idl.Rule.SUM) and once.dtype.kind == "i" and once.itemsize > 2:
                    rule = Rule() if (trial(np.full_like(once, FAR)) < FAR // 2).any() else rule
            except (RuntimeError, IndexError):  # as for an index that is out of range
                return True, Rule()
        return True, rule

    def _by_fit(self, old: Any, new: Any) -> Rule | None:
        if not new.is_floating_point():
            return Rule(idl.Rule.SUM) if new.dtype != torch.bool and bool((new >= old).all()) else None
        taught = (p for p in self._tensors.places if p.is_statistic or isinstance(p.tensor, torch.nn.Parameter))
        others = (place.tensor.detach() for place in taught if place.tensor.shape == new.shape)
        students = (each for each in others if each.data_ptr() != new.data_ptr() and each.device == new.device)
        if (blend := blend_toward(students, old, new)) is not None:
            return Rule(idl.Rule.BLEND, blend)
        change = new.double() - old.double()
        return Rule(idl.Rule.SUM) if not new.ndim and float(change) == round(float(change)) else None
