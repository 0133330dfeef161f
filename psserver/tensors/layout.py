"""What the weights are: their layout, and the version that names one state of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import idl
from psserver import limits
from psserver.errors import InputError

Array = NDArray[Any]
Rows = Mapping[int, Array]  # of tables, by position: ascending and distinct ids
NO_ROWS: Rows = MappingProxyType({})

FLOATS = ("float32", "float64")
DTYPES = (*FLOATS, "bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))


class Version(NamedTuple):
    generation: int
    step: int

    @classmethod
    def of(cls, message: idl.Version) -> "Version":
        return cls(message.generation, message.step)

    def message(self) -> idl.Version:
        return idl.Version(generation=self.generation, step=self.step)


def check_array_type(what: str, shape: Sequence[int], dtype: str) -> None:
    if dtype not in DTYPES:
        raise InputError(f"{what} has dtype {dtype[:40]!r}, expected one of {', '.join(DTYPES)}")
    if len(shape) > limits.DIMENSIONS:
        raise InputError(f"{what} has {len(shape)} dimensions, the limit is {limits.DIMENSIONS}")
    if any(size < 0 for size in shape) or math.prod(size or 1 for size in shape) >= 1 << 56:
        raise InputError(f"{what} has the impossible shape {tuple(shape)}")


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    dtype: str
    role: int = idl.Role.TRAINABLE
    blend: float = 1.0
    table: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or len(self.name) > limits.NAME_CHARACTERS:
            raise InputError(f"a tensor's name must be text of at most {limits.NAME_CHARACTERS} characters")
        check_array_type(f"tensor {self.name!r}", self.shape, self.dtype)
        if self.role != idl.Role.FROZEN and self.dtype not in FLOATS:
            raise InputError(f"tensor {self.name!r} is {self.dtype}, so it must be frozen")
        if not 0 <= self.blend <= 1:
            raise InputError(f"tensor {self.name!r} has blend {self.blend}, expected 0 to 1")
        if self.table and not (self.shape and all(self.shape[1:]) and self.role == idl.Role.TRAINABLE):
            raise InputError(
                f"tensor {self.name!r} is {self.describe()}; a table is trainable, with values in each row"
            )

    @cached_property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def tolerates_loss(self) -> bool:
        """Whether a lossy codec may carry this tensor."""
        return self.role == idl.Role.TRAINABLE and self.dtype == "float32" and self.nbytes > 0 and not self.table

    def describe(self) -> str:
        return f"{idl.Role._VALUES_TO_NAMES[self.role].lower()} {self.dtype} {self.shape}"


class Layout(tuple[Tensor, ...]):
    """The tensors in order. On the wire a tensor is known by its position."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.positions = {tensor.name: position for position, tensor in enumerate(self)}
        self.nbytes = sum(tensor.nbytes for tensor in self)
        self.trainable = [position for position, tensor in enumerate(self) if tensor.role == idl.Role.TRAINABLE]
        self.tables = {position for position, tensor in enumerate(self) if tensor.table}
        if not 0 < len(self) <= limits.TENSORS:
            raise InputError(f"the weights have {len(self)} tensors, expected 1 to {limits.TENSORS}")
        if len(self.positions) < len(self):
            raise InputError("two tensors have the same name")

    @classmethod
    def of(cls, message: Iterable[idl.Tensor]) -> "Layout":
        return cls(Tensor(t.name, tuple(t.shape), t.dtype, t.role, t.blend, t.table) for t in message)

    def message(self) -> list[idl.Tensor]:
        return [
            idl.Tensor(name=t.name, shape=list(t.shape), dtype=t.dtype, role=t.role, blend=t.blend, table=t.table)
            for t in self
        ]

    def narrowed(self, rows: Rows) -> "Layout":
        """As a blob that holds just these rows sees it."""
        if not rows:
            return self
        return Layout(replace(t, shape=(len(rows[p]), *t.shape[1:])) if p in rows else t for p, t in enumerate(self))

    def at(self, position: int) -> Tensor:
        if not 0 <= position < len(self):
            raise InputError(f"there is no tensor {position}: the layout has {len(self)}")
        return self[position]

    def position(self, name: str) -> int:
        if name not in self.positions:
            known = ", ".join(repr(tensor.name) for tensor in self[:5]) + (", ..." if len(self) > 5 else "")
            raise InputError(f"there is no tensor {name!r}; the ps has {known}")
        return self.positions[name]

    def difference(self, expected: "Layout") -> str | None:
        """The first difference by position. Names are passed over: Keras's are not stable."""
        if len(self) != len(expected):
            return f"{len(self)} tensors, expected {len(expected)}"
        for position, (mine, theirs) in enumerate(zip(self, expected, strict=True)):
            if mine.describe() != theirs.describe():
                return f"tensor {position} is {mine.describe()}, expected {theirs.describe()}"
        return None

    def difference_by_name(self, expected: "Layout") -> str | None:
        """The first difference between two mappings of arrays, whose order means nothing."""
        for name in sorted(self.positions.keys() ^ expected.positions.keys()):
            return f"tensor {name!r} is {'extra' if name in self.positions else 'missing'}"
        for mine in self:
            theirs = expected[expected.positions[mine.name]]
            if (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
                return f"{mine.name!r} is {mine.dtype} {mine.shape}, expected {theirs.dtype} {theirs.shape}"
            if mine.table != theirs.table:
                return f"{mine.name!r} is {'' if mine.table else 'not '}a table here, unlike there"
        return None


def check_values(tensor: Tensor, values: Array, kind: int) -> None:
    """Refuse whatever could put NaN or Inf into the weights, or into an optimizer's squares."""
    if kind != idl.Kind.PARAMETERS and tensor.role == idl.Role.FROZEN:
        raise InputError(f"tensor {tensor.name!r} is frozen; only an upload of parameters can change it")
    if tensor.dtype not in FLOATS:
        return
    # One pass and no temporary in the usual case: the sum of squares is finite only if every square is.
    if math.isfinite(np.vdot(values, values)):
        return
    largest = max(float(values.max()), -float(values.min()))
    if not math.isfinite(largest):
        raise InputError(f"tensor {tensor.name!r} holds NaN or Inf")
    if kind != idl.Kind.PARAMETERS and largest > math.sqrt(np.finfo(values.dtype).max):
        raise InputError(f"tensor {tensor.name!r} holds {largest:.3g}, whose square overflows {tensor.dtype}")
