"""An optimizer's slots that are weights themselves: a master copy, slow weights, or the point that it steps from.

It computes the weights from them, so it would undo a merge unless they move with it. PyTorch's own have none.
"""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

_NEAR = 0.5  # of the weights' norm; other slots begin at 0, or at one value throughout

_judged = weakref.WeakKeyDictionary[Any, dict[str, bool]]()  # for each optimizer's slots: whether that is one


def slots_by_weight(optimizer: Any) -> dict[Any, dict[str, Any]]:
    """Gives an optimizer's `state`, but for what it keeps there of no one parameter, such as a count of steps."""
    return {weight: own for weight, own in optimizer.state.items() if torch.is_tensor(weight) and isinstance(own, dict)}


def _fits(weight: Any, slot: Any) -> bool:
    return bool(torch.is_tensor(slot) and slot.shape == weight.shape and slot.is_floating_point())


def after_step(optimizer: Any) -> None:
    """Judges each slot that is new, by the largest parameter that has it."""
    if type(optimizer).__module__.startswith("torch.optim."):
        return
    judged = _judged.setdefault(optimizer, {"p0": False})  # Prodigy only measures how far the weights have come
    states = slots_by_weight(optimizer)
    for name in {name for state in states.values() for name in state} - judged.keys():
        pairs = ((weight, state[name]) for weight, state in states.items() if _fits(weight, state.get(name)))
        largest = sorted(pairs, key=lambda pair: pair[0].numel())[-1:]
        judged[name] = any((slot.to(weight) - weight).norm() < _NEAR * weight.norm() for weight, slot in largest)


def names(optimizer: Any) -> list[str]:
    return [name for name, is_iterate in _judged.get(optimizer, {}).items() if is_iterate]


def adopt_names(optimizer: Any, found: list[str]) -> None:
    _judged.setdefault(optimizer, {}).update(dict.fromkeys(found, True))


def of(optimizer: Any, weight: Any) -> list[Any]:
    slots = (optimizer.state.get(weight, {}).get(name) for name in names(optimizer))
    return [slot for slot in slots if _fits(weight, slot)]


def shifted(optimizer: Any, state: Mapping[Any, dict[str, Any]], found: list[str], sign: int) -> dict[Any, Any]:
    """Adds the weights to these slots of a `state_dict`, or subtracts them. They travel so, to suit any replica."""
    weights = dict(enumerate(weight.detach() for group in optimizer.param_groups for weight in group["params"]))

    def moved(weight: Any, own: dict[str, Any]) -> dict[str, Any]:
        return own | {name: own[name] + sign * weight.to(own[name]) for name in found if _fits(weight, own.get(name))}

    return {key: moved(weights[key], own) if found and key in weights else own for key, own in state.items()}
