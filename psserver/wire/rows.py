"""The ids of a table's rows on the wire: int64, ascending and distinct."""

from collections.abc import Sequence

import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array, Layout, Rows


def pack(rows: Rows) -> list[idl.Rows] | None:
    return [idl.Rows(tensor=p, ids=bytes_of(ids.astype(np.int64, copy=False))) for p, ids in rows.items()] or None


def unpack(layout: Layout, message: Sequence[idl.Rows] | None) -> Rows:
    rows: dict[int, Array] = {}
    for entry in message or ():
        name = layout.at(entry.tensor).name
        if entry.tensor in rows or len(entry.ids) % 8:
            raise InputError(f"the rows of {name!r} must be given once, as 8 bytes each")
        ids = rows[entry.tensor] = np.frombuffer(entry.ids, np.int64)
        if (ids[1:] <= ids[:-1]).any():
            raise InputError(f"the row ids of {name!r} must be ascending and distinct")
    check(layout, rows)
    return rows


def check(layout: Layout, rows: Rows) -> None:
    for position, ids in rows.items():
        tensor = layout[position]
        if not tensor.table:
            raise InputError(f"tensor {tensor.name!r} is not a table; name it in `tables` when initializing")
        if len(ids) and not 0 <= ids[0] <= ids[-1] < tensor.shape[0]:
            outside = ids[0] if ids[0] < 0 else ids[-1]
            raise InputError(f"table {tensor.name!r} has no row {outside}; expected 0 to {tensor.shape[0] - 1}")
    if (count := sum(map(len, rows.values()))) > limits.ROWS:
        raise InputError(f"the call names {count:,} rows, and the limit is {limits.ROWS:,}", idl.ErrorCode.LIMIT)
