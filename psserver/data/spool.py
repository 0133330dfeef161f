"""Collects rows into one array, which moves to a temporary file and is memory-mapped once it is large."""

import io
import math
import os
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from psserver.errors import InputError, first_line
from psserver.limits import MIB
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array

IN_MEMORY_BYTES = 64 * MIB
BLOCK_BYTES = 4 * MIB


class Spool:
    def __init__(self) -> None:
        self._blocks: list[Array] = []
        self._file: IO[bytes] | None = None
        self._like: Array | None = None
        self._held = self.rows = 0

    def append(self, block: Array) -> None:
        """Every block has the dtype and row shape of the first."""
        if self._like is None:
            self._like = np.empty((0, *block.shape[1:]), block.dtype)
        self._blocks.append(block)
        self.rows += len(block)
        self._held += block.nbytes
        if self._held > (IN_MEMORY_BYTES if self._file is None else BLOCK_BYTES):
            self._spill()

    def _spill(self) -> None:
        try:
            # It has no name, so it is gone when the process is, however that ends.
            self._file = self._file or tempfile.TemporaryFile(prefix="psserver-")  # noqa: SIM115
            for block in self._blocks:
                self._file.write(bytes_of(block))
            self._file.flush()
        except OSError as error:
            folder = tempfile.gettempdir()
            raise InputError(f"cannot keep the data in {folder}: {first_line(error)}; set TMPDIR") from None
        self._blocks, self._held = [], 0

    def array(self) -> Array:
        assert self._like is not None
        if self._file is None:
            return self._blocks[0] if len(self._blocks) == 1 else np.concatenate(self._blocks)
        self._spill()
        with self._file:
            return np.asarray(np.memmap(self._file, self._like.dtype, "r+", shape=(self.rows, *self._like.shape[1:])))


def collect(blocks: Iterable[Array]) -> Array:
    spool = Spool()
    for block in blocks:
        spool.append(block)
    return spool.array()


def block_rows(shape: tuple[int, ...], dtype: Any) -> int:
    return max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * np.dtype(dtype).itemsize))


def blocks(values: Any, rows: int) -> Iterator[Any]:
    """At least one, so that an empty array keeps its shape."""
    return (values[start : start + rows] for start in range(0, max(1, len(values)), rows))


def is_plain_file(stream: IO[bytes]) -> bool:
    """Whether it can be mapped where it lies."""
    return isinstance(getattr(stream, "raw", None), io.FileIO)


def read(stream: IO[bytes], shape: tuple[int, ...], dtype: Any) -> Array:
    """An array from its bytes in C order, in this machine's byte order. EOFError gives the bytes that there were."""
    kind, spool, got = np.dtype(dtype), Spool(), 0
    row_bytes = math.prod(shape[1:]) * kind.itemsize
    if (size := shape[0] * row_bytes) > IN_MEMORY_BYTES and kind.isnative and is_plain_file(stream):
        start = stream.tell()
        if os.fstat(stream.fileno()).st_size >= start + size:
            mapped = np.asarray(np.memmap(stream, kind, "r", start, shape))
            stream.seek(start + size)
            return mapped
    for rows in blocks(range(shape[0]), block_rows(shape, kind)):
        data = b"".join(stream.read(len(part)) for part in blocks(range(len(rows) * row_bytes), BLOCK_BYTES))
        got += len(data)
        if len(data) < len(rows) * row_bytes:
            raise EOFError(f"it has {got:,} bytes of values, expected {shape[0] * row_bytes:,} for {shape}")
        spool.append(
            np.frombuffer(data, kind).reshape(len(rows), *shape[1:]).astype(kind.newbyteorder("="), copy=False)
        )
    return spool.array()
