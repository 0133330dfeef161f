"""A user's arrays and row ids, checked and put in the form that the ps holds them in."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from psserver.errors import InputError, first_line
from psserver.tensors.layout import Array, Tensor

Values = Mapping[str, ArrayLike]


def items(values: Values) -> Iterable[tuple[str, ArrayLike]]:
    if not isinstance(values, Mapping) or not values:
        got = "an empty one" if isinstance(values, Mapping) else type(values).__name__
        raise InputError(f"expected a mapping of names to arrays, got {got}")
    return values.items()


def to_array(what: str, values: Any) -> Array:
    """In this machine's byte order."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {first_line(error)}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def conform(tensor: Tensor, values: ArrayLike, *, copy: bool) -> Array:
    array = to_array(f"tensor {tensor.name!r}", values)
    if array.shape != tensor.shape:
        raise InputError(f"tensor {tensor.name!r} has shape {array.shape}, expected {tensor.shape}")
    if array.dtype == tensor.dtype:
        return array.copy() if copy else array
    if not np.can_cast(array.dtype, tensor.dtype, "same_kind"):
        raise InputError(f"tensor {tensor.name!r} has dtype {array.dtype}, expected {tensor.dtype}")
    with np.errstate(over="ignore"):  # what overflows is refused as Inf
        converted = array.astype(tensor.dtype, order="C")
    if converted.dtype.kind != "f" and not np.array_equal(converted, array):
        raise InputError(f"tensor {tensor.name!r} has values that do not fit {tensor.dtype}")
    return converted


class Ids(NamedTuple):
    """Ids of any shape and order, perhaps with repeats, as a batch of an embedding's inputs has them."""

    distinct: Array
    places: Array  # of each given id in `distinct`

    @classmethod
    def of(cls, name: str, given: ArrayLike) -> "Ids":
        ids = to_array(f"the rows of {name!r}", given)
        if ids.size and ids.dtype.kind not in "iu":
            raise InputError(f"the row ids of {name!r} are {ids.dtype}, expected integers")
        distinct, places = np.unique(ids.astype(np.int64), return_inverse=True)
        return cls(distinct, places.reshape(ids.shape))

    def as_asked(self, rows: Array) -> Array:
        return np.asarray(rows.take(self.places, axis=0))

    def summed(self, table: Tensor, values: ArrayLike, *, repeats: bool) -> Array:
        """A new array with a row for each distinct id."""
        row = table.shape[1:]
        given = conform(dataclasses.replace(table, shape=(*self.places.shape, *row), table=False), values, copy=False)
        rows = np.zeros((len(self.distinct), *row), table.dtype)
        if self.places.size == len(self.distinct):
            rows[self.places] = given
        elif repeats:
            with np.errstate(all="ignore"):  # what overflows is refused as Inf
                np.add.at(rows, self.places, given)
        else:
            raise InputError(f"the parameters give a row of {table.name!r} twice")
        return rows
