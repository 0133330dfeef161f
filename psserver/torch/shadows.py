"""Tensors that the user's objects keep beside the model in the shape of its parameters, such as a moving average.

Rounds do not merge them. A copy that starts again gets the chief's.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from psserver.errors import InputError
from psserver.torch import frames
from psserver.torch.probe import blend_toward

Holders = Callable[[], Mapping[str, Any]]  # lists the objects by name
_Path = tuple[Any, ...]

_DEPTH, _SAMPLED = 4, 256
_MOST_WATCHED, _WATCHED_BATCHES = 32, 128  # after each search
_OPAQUE = (torch.optim.Optimizer, DataLoader, Dataset, type, ModuleType, FunctionType)
_MOST_BLEND, _CHANGES = 0.25, 3  # a copy of the last step's weights looks like a blend of a half


def _members(holder: Any) -> Mapping[Any, Any]:
    if isinstance(holder, torch.nn.Module):
        return dict(holder.named_parameters())
    if isinstance(holder, dict | list | tuple):
        return holder if isinstance(holder, dict) else dict(enumerate(holder))
    is_ours = type(holder).__module__.startswith("psserver")
    return {} if is_ours or isinstance(holder, _OPAQUE) else getattr(holder, "__dict__", {})


def _tensors_in(holder: Any, path: _Path, seen: set[int], most: int) -> Iterator[tuple[_Path, Any]]:
    """Passes over a container of more than the `most` items, which is data."""
    if isinstance(holder, torch.Tensor):
        yield from [(path, holder)] * (len(path) > 1)
    elif len(path) <= _DEPTH and id(holder) not in seen:
        seen.add(id(holder))
        is_data = isinstance(holder, dict | list | tuple) and len(holder) > most
        for key, member in () if is_data else list(_members(holder).items()):
            yield from _tensors_in(member, (*path, key), seen, most)


def _roots(holders: Holders, model: Any) -> dict[str, Any]:
    """Adds the attributes of the model's modules that are the user's own."""
    own = ((name or "model", each) for name, each in model.named_modules() if frames.is_users(each))
    attributes = {f"{name}.{k}": v for name, each in own for k, v in vars(each).items() if not k.startswith("_")}
    return {**attributes, **holders()}


def find(holders: Holders, model: Any) -> dict[_Path, Any]:
    """Lists them by their holder's name and the keys below it."""
    shapes, seen = {each.shape for each in model.parameters()}, {id(model)}
    known = {each.data_ptr() for each in itertools.chain(model.parameters(), model.buffers())}
    roots, most = _roots(holders, model).items(), 2 * len(known) + 16
    found = (item for name, each in roots for item in _tensors_in(each, (name,), seen, most))
    dense = ((path, each) for path, each in found if type(each.data) is torch.Tensor and each.layout == torch.strided)
    return {
        path: each.detach()
        for path, each in dense
        if each.shape in shapes and each.is_floating_point() and each.data_ptr() not in known
    }


class AverageWatch:
    """Refuses one that follows the weights from step to step, as it would follow this copy's steps alone."""

    def __init__(self, holders: Holders, model: Any) -> None:
        self._holders, self._model = holders, model
        self._batches = self._searched_at = 0
        self._last: dict[_Path, Any] = {}  # the first entries of each holder's first and last tensor
        self._fits = Counter[_Path]()  # its latest changes that were blends

    def after_batch(self) -> None:
        self._batches += 1
        if self._last and self._batches - self._searched_at <= _WATCHED_BATCHES:
            self._compare(_roots(self._holders, self._model))
        if self._batches.bit_count() == 1:  # a holder may be filled late
            found = find(self._holders, self._model)
            groups = (list(own) for _, own in itertools.groupby(found, key=lambda path: path[:-1]))
            paths = [path for own in groups for path in (own[0], own[-1])][:_MOST_WATCHED]
            self._last, self._searched_at = {path: _sample(found[path]) for path in paths}, self._batches

    def _compare(self, roots: Mapping[str, Any]) -> None:
        for path, old in self._last.items():
            tensor = roots.get(path[0])
            for key in path[1:]:
                tensor = _members(tensor).get(key)
            if not isinstance(tensor, torch.Tensor) or (new := _sample(tensor)).shape != old.shape:
                continue
            if not torch.equal(new, old):
                students = (_sample(each) for each in self._model.parameters() if each.shape == tensor.shape)
                self._fits[path] = (self._fits[path] + 1) * ((blend_toward(students, old, new) or 1) < _MOST_BLEND)
                self._last[path] = new
            if self._fits[path] >= _CHANGES:
                raise InputError(
                    f"{path[0]} keeps a moving average of the weights, which would follow one copy's steps alone; "
                    "keep it in a module that the job has, as in join([model, average], optimizer)"
                )


def _sample(tensor: Any) -> Any:
    return tensor.detach().flatten()[:_SAMPLED].to("cpu", torch.float64, copy=True)
