"""Python numbers that an eager step assigns, such as `self.steps += 1`. Rounds carry them like weights."""

import dis
import functools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from psserver.config.usercode import is_own_file
from psserver.keras.fitting import graph
from psserver.keras.variables import Foreign
from psserver.tensors.layout import Array

_OUTSIDE_STEPS = ("__init__", "build", "compile")
_PREFIXES = {"STORE_ATTR": "", "STORE_GLOBAL": "global ", "STORE_DEREF": "cell "}


class Number(Foreign):
    def __init__(self, owner: Any, key: str, first: float) -> None:
        self.name, self.shape, self.dtype, self.trainable = key.rpartition(" ")[2], (), "float64", False
        self.get, self._put = lambda: graph.members(owner).get(key, first), functools.partial(graph.put, owner, key)

    @property
    def is_whole(self) -> bool:
        return type(self.get()) is int

    def numpy(self) -> Array:
        return np.array(value if _is_number(value := self.get()) and value == value else 0, np.float64)

    def assign(self, array: Array) -> None:
        if _is_number(self.get()) and array != self.numpy():
            self._put(int(array) if self.is_whole and float(array).is_integer() else float(array))


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def assigned_by_steps(reached: Iterable[Any]) -> list[Number]:
    """Finds those of the objects that a model reaches. Any of the user's functions there may be part of a step."""
    reached, keys = list(reached), set[str]()
    for function in (each for each in reached if isinstance(each, types.FunctionType)):
        if is_own_file(function.__code__.co_filename) and function.__name__ not in _OUTSIDE_STEPS:
            instructions = dis.get_instructions(function)
            keys |= {_PREFIXES[each.opname] + each.argval for each in instructions if each.opname in _PREFIXES}
    found: dict[object, Number] = {}
    for owner in (each for each in reached if keys and not isinstance(each, type | dict)):
        held = {**graph.members(type(owner)), **graph.members(owner)}  # a counter may begin as its class's
        for key in sorted(key for key in keys if _is_number(held.get(key))):
            found.setdefault(_identity(owner, key), Number(owner, key, held[key]))
    return list(found.values())


def _identity(owner: Any, key: str) -> object:
    """Tells that two functions share a global or a cell."""
    kind, _, name = key.partition(" ")
    if kind == "cell" and name:
        return id(owner.__closure__[owner.__code__.co_freevars.index(name)])
    return id(getattr(owner, "__globals__", owner) if name else owner), key
