"""Finds what has changed among the objects that a call of `fit` can reach, from one look to the next."""

import operator
import pickle
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import keras
import numpy as np
import xxhash

from psserver.keras.fitting import graph
from psserver.keras.fitting.graph import Key, Path
from psserver.tensors import buffers

VALUE = "value of"  # stands for a variable's value among its members

_SMALL = 256  # values, up to which a quick look reads an array or a container
_SAMPLED = 16


class Change(NamedTuple):
    path: Path  # its owner's, and then its key
    value: Any
    is_in_place: bool
    is_new: bool


def fingerprint(value: Any, *, quick: bool) -> Any:
    """Makes something that compares equal for as long as the value is the same."""
    if isinstance(value, graph.SCALARS):
        return type(value), value if value == value else "NaN"
    if graph.is_variable(value):
        return fingerprint(np.asarray(keras.ops.convert_to_numpy(value)), quick=False)
    if isinstance(value, np.ndarray) or (graph.is_tensor(value) and hasattr(value, "detach")):
        if (quick and np.prod(value.shape) > _SMALL) or not getattr(getattr(value, "flags", None), "writeable", True):
            return id(value)
        array = value if isinstance(value, np.ndarray) else value.detach().cpu().double().numpy()
        content = array.tolist() if array.dtype == object else buffers.digest(array)
        return array.shape, fingerprint(content, quick=False)
    if not isinstance(value, graph.CONTAINERS):
        return id(value)
    if len(value) > _SMALL:
        if quick:
            return id(value), len(value)
        if isinstance(value, list | tuple) and isinstance(value[0], graph.SCALARS):
            return xxhash.xxh3_64_digest(pickle.dumps(list(value)))
    items = list(value.items()) if isinstance(value, dict) else list(value)
    return [fingerprint(item, quick=quick) if graph.is_data(item) else _shallow(item, quick) for item in items]


def is_long_list(value: object) -> bool:
    """Says whether reading a value would take a pass in Python over many samples."""
    return isinstance(value, list | tuple) and len(value) > _SMALL and not isinstance(value[0], graph.SCALARS)


def _shallow(item: Any, quick: bool) -> Any:
    if isinstance(item, tuple):  # as a dictionary's item is
        return [fingerprint(part, quick=quick) if graph.is_data(part) else id(part) for part in item]
    return id(item)


class _Node:
    def __init__(self, path: Path, owner: Any, sampled: Collection[int], *, quick: bool, has_value: bool) -> None:
        self._sampled = sampled
        self.path, self._owner, self._quick, self._has_value = path, owner, quick, has_value
        self._raw: tuple[Any, ...] = ()
        self._held: Mapping[Key, Any] = {}
        self._prints: dict[Key, Any] = {}
        self._mutable: list[Key] = []
        self._read()

    def _attributes(self) -> tuple[Any, ...]:
        """Lists a Keras object's attributes, which is far quicker than finding its members."""
        return tuple(vars(self._owner).values()) if isinstance(self._owner, keras.Layer | keras.Variable) else ()

    def _print(self, key: Key) -> Any:
        if id(value := self._held[key]) in self._sampled:
            value = [id(value), len(value), *(() if self._quick else value[:: len(value) // _SAMPLED or 1])]
        return id(value) if graph.is_variable(value) and key != VALUE else fingerprint(value, quick=self._quick)

    def _read(self) -> None:
        self._raw, self._held = (
            self._attributes(),
            {**graph.members(self._owner), **({VALUE: self._owner} if self._has_value else {})},
        )
        self._prints = {key: self._print(key) for key in self._held}
        is_ours = graph.own_names(type(self._owner)) is None and self._quick
        self._mutable = [
            key
            for key, value in self._held.items()
            if key == VALUE or graph.is_tensor(value) or (isinstance(value, graph.CONTAINERS) and not is_ours)
        ]

    def changes(self) -> list[Change]:
        held, prints, raw = self._held, self._prints, self._attributes()
        if self._quick and raw and len(raw) == len(self._raw) and all(map(operator.is_, raw, self._raw)):
            if not self._mutable:
                return []
            self._prints = prints | {key: self._print(key) for key in self._mutable}
        else:
            self._read()
        return [
            Change((*self.path, key), value, key in held and held[key] is value, key not in held)
            for key, value in self._held.items()
            if key not in prints or prints[key] != self._prints[key]
        ]


class Watch:
    def __init__(
        self, nodes: Iterable[tuple[Path, Any]], carried: Collection[int], sampled: Collection[int] = (), *, quick: bool
    ) -> None:
        """It passes over the values of the `carried` variables, and most items of the `sampled` lists.

        A `quick` one reads no large array or list.
        """
        self._nodes = [
            _Node(path, owner, sampled, quick=quick, has_value=graph.is_variable(owner) and id(owner) not in carried)
            for path, owner in nodes
        ]

    def changes(self) -> list[Change]:
        """Lists what has changed since the last look, owners before their members."""
        return [change for node in self._nodes for change in node.changes()]
