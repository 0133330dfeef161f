"""Arrays that may be larger than memory: they move to a temporary file, or make their rows as they are asked for."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, cast

import numpy as np

from psserver.errors import InputError, first_line
from psserver.limits import MIB
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array
from psserver.tensors.spill import Spill

IN_MEMORY_BYTES = 64 * MIB
BLOCK_BYTES = 4 * MIB


class Spool:
    """Collects blocks of one dtype and row shape into one array, which is memory-mapped if it is large."""

    def __init__(self) -> None:
        self._bytes, self.rows = Spill(IN_MEMORY_BYTES, may_hold_all=False), 0
        self._first: Array | None = None

    def append(self, block: Array) -> None:
        first, self.rows = self._first, self.rows + len(block)
        self._first = block if first is None else block[:0].copy()  # one alone may be mapped already
        try:
            self._bytes.writelines(() if first is None else map(bytes_of, (first, block)))
        except OSError as error:
            raise InputError(f"cannot write to {tempfile.gettempdir()}: {first_line(error)}; set TMPDIR") from None

    def array(self) -> Array:
        if len(first := cast(Array, self._first)) == self.rows:
            return first
        # Not a view of the bytes, which SciPy would take for a small part of an array, and copy.
        return np.frombuffer(self._bytes.take().data, first.dtype).reshape(self.rows, *first.shape[1:])


class LazyRows:
    """Indexes like an array, by calling `take` with the wanted rows."""

    def __init__(self, take: Callable[[Any], Any], shape: tuple[int, ...], dtype: Any) -> None:
        self._take, self.shape, self.ndim, self.dtype = take, shape, len(shape), np.dtype(dtype)
        self.nbytes = math.prod(shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Array | slice) -> Any:
        return self._take(rows)

    def held(self) -> Any:
        """Makes all rows now, if they are few enough."""
        return self if self.nbytes > IN_MEMORY_BYTES else self[:]


def collect(blocks: Iterable[Array]) -> Array:
    spool = Spool()
    for block in blocks:
        spool.append(block)
    return spool.array()


def blocks(values: Any, rows: int = 0) -> Iterator[Any]:
    """Slices an array, by default into a few MiB. There is at least one block, so that an empty one keeps its shape."""
    rows = rows or max(1, BLOCK_BYTES // max(1, math.prod(values.shape[1:]) * values.dtype.itemsize))
    return (values[start : start + rows] for start in range(0, max(1, len(values)), rows))


def byte_blocks(stream: IO[bytes]) -> Iterator[Array]:
    """Reads a stream to its end, in at least one block."""
    yield np.zeros(0, np.uint8)
    yield from (np.frombuffer(block, np.uint8) for block in iter(partial(stream.read, BLOCK_BYTES), b""))


def viewed(data: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    """Views a file's bytes as an array in C order and this machine's byte order. Only a large one stays mapped."""
    if len(data) != (size := math.prod(shape) * np.dtype(dtype).itemsize):
        raise EOFError(f"it has {len(data):,} bytes of values, expected {size:,} for {shape}")
    values, native = np.frombuffer(data.data, dtype), np.dtype(dtype).newbyteorder("=")
    if size <= IN_MEMORY_BYTES:
        return values.astype(native, copy=isinstance(data, np.memmap)).reshape(shape)
    return (values if values.dtype == native else collect(b.astype(native) for b in blocks(values))).reshape(shape)
