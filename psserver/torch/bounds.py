"""Finds the bounds that a loop puts its parameters back within after a step, and puts the merged model within them.

The merge's momentum may carry a weight past a clamp, and the mean of two unit vectors is shorter than either.
"""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from psserver.torch.tensors import Tensors, fingerprint

Record = dict[str, float]  # each limit, by its tensor's position and its kind

_FIRST_BATCHES = 3  # of each epoch, which are all watched
_CHEAP, _WORTH_IT = 0.002, 0.05  # of the time for later ones: until the loop has edited a parameter, and from then on
_SLICES = ("rows", "columns", "whole")
_NORMS = [f"{slices} {rule}" for slices in _SLICES for rule in ("equal", "under")]
_SIMPLICES = [f"{slices} sum" for slices in _SLICES]


def _norms(tensor: Any, kind: str) -> Any:
    every = tuple(range(tensor.ndim))
    axes = {"rows": every[1:], "columns": every[:1], "whole": every}[kind.split()[0]]
    return torch.linalg.vector_norm(tensor, 1 if kind in _SIMPLICES else 2, dim=axes, keepdim=True)


def _within(tensor: Any, kind: str, limit: float) -> Any:
    if kind in ("min", "max"):
        return tensor.clamp(**{kind: limit})
    if kind == "orthogonal":
        left, _, right = torch.linalg.svd(tensor.flatten(1).cpu().double(), full_matrices=False)
        return (limit * left @ right).to(tensor).view_as(tensor)
    tensor = tensor.clamp(min=0) if kind in _SIMPLICES else tensor
    scale = (limit / _norms(tensor, kind)).nan_to_num(1, 1)
    return tensor * (scale.clamp(max=1) if kind.endswith("under") else scale)


def _holds(tensor: Any, kind: str, limit: float) -> bool:
    if kind != "orthogonal":
        return _is_close(_within(tensor, kind, limit), tensor)
    vectors = _fewest_vectors(tensor).float() / limit
    if not _is_close(lengths := vectors.norm(dim=1).to(tensor), torch.ones_like(lengths)):  # which spares the product
        return False
    return bool((vectors @ vectors.T).fill_diagonal_(0).abs().max() < 10 * _tolerance(tensor))


def _fewest_vectors(tensor: Any) -> Any:
    matrix = tensor.flatten(1)
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T


def _tolerance(tensor: Any) -> float:
    return max(1e-5, 2 * float(torch.finfo(tensor.dtype).eps))


def _is_close(one: Any, other: Any) -> bool:
    return bool(torch.allclose(one, other, _tolerance(one), 1e-12))


def _fitted(old: Any, new: Any) -> dict[str, float]:
    """Finds the bounds that have made `new` of `old`, if any have."""
    if torch.equal(old.clamp(lowest := float(new.min()), highest := float(new.max())), new):
        sides = ("min", lowest, new > old), ("max", highest, new < old)
        return {kind: limit for kind, limit, moved in sides if moved.any()}
    if _is_close(old, new):  # any would fit a change that is as small as rounding
        return {}
    # A loop has many ways onto a simplex or to orthogonal vectors, so these are told by the result alone.
    sets = {kind: float(_norms(new, kind).max()) for kind in _SIMPLICES if lowest >= 0}
    if new.ndim > 1 and len(vectors := _fewest_vectors(new)) > 1:
        sets = {"orthogonal": float(vectors[0].norm())} | sets
    limits = ((kind, float(_norms(new, kind).max())) for kind in _NORMS)
    found = itertools.chain(
        ({kind: limit} for kind, limit in limits if _is_close(_within(old, kind, limit), new)),
        ({kind: limit} for kind, limit in sets.items() if _holds(new, kind, limit)),
    )
    return next(found, {})


class Bounds:
    """A limit counts once it is seen twice, since a decay by hand looks like one that moves."""

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._positions = tensors, {id(place.tensor): p for p, place in enumerate(tensors.places)}
        self._seen, self.record = Record(), Record()
        self._edited: set[int] = set()  # the parameters that the loop has changed after a step
        self._stepped: dict[int, Any] = {}  # a copy of each of those as its step left it, and the others' checksums
        self._batches, self._due_at, self._seconds = 0, math.inf, 0.0

    def begin_epoch(self, *, is_shared: bool) -> None:
        self._batches, self._due_at, self._stepped = 0, 0.0 if is_shared else math.inf, {}

    def after_step(self, optimizer: Any) -> None:
        if (began := time.monotonic()) < self._due_at:
            return
        for tensor in (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad):
            if (position := self._positions.get(id(tensor))) is not None:
                self._stepped[position] = tensor.detach().clone() if position in self._edited else fingerprint(tensor)
        self._seconds += time.monotonic() - began

    def after_batch(self) -> None:
        if not self._stepped:
            return
        began, self._batches = time.monotonic(), self._batches + 1
        while self._stepped:
            position, old = self._stepped.popitem()
            new = self._tensors.places[position].tensor.detach()
            if position in self._edited:
                self._compare(position, old, new)
            elif old != fingerprint(new):
                self._edited.add(position)
        seconds, self._seconds = self._seconds + time.monotonic() - began, 0.0
        self._due_at = began + seconds / (_WORTH_IT if self._edited else _CHEAP) * (self._batches >= _FIRST_BATCHES)

    def _compare(self, position: int, old: Any, new: Any) -> None:
        for name in [name for name in self.record if name.startswith(f"{position} ")]:
            if not _holds(new, name.partition(" ")[2], self.record[name]):
                del self.record[name]  # the loop has let go of it
        for kind, limit in _fitted(old, new).items():
            if math.isclose(self._seen.get(name := f"{position} {kind}", math.nan), limit, rel_tol=_tolerance(new)):
                self.record[name] = limit
            self._seen[name] = limit

    def apply(self, records: Sequence[Record]) -> None:
        """Applies what any copy has found, so that all are left with the same model."""
        for name, limit in {name: limit for record in records for name, limit in record.items()}.items():
            position, _, kind = name.partition(" ")
            tensor = self._tensors.places[int(position)].tensor.data
            tensor.copy_(_within(tensor, kind, limit))
            self._tensors.touch()
