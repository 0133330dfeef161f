"""Bytes that only pass through a process, such as an optimizer's slots. If they are many, they lie in a mapped file."""

import contextlib
import io
import mmap
import os
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import xxhash

from psserver.limits import PIECE_BYTES
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array


class Spill(io.RawIOBase):
    """A stream to write them to."""

    def __init__(self, most_held: int = PIECE_BYTES, *, may_hold_all: bool = True) -> None:
        """If the temporary folder has no room, it either `may_hold_all` in memory or raises OSError."""
        self._most_held, self._may_hold_all = most_held, may_hold_all
        self.held = bytearray()  # all of them, or none
        self._file: IO[bytes] | None = None
        self._size, self._has_room = 0, True

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        data = memoryview(data)
        if self._has_room and self._size + len(data) > self._most_held:
            self._has_room = self._append(data)
        else:
            self.held += data
        self._size += len(data)
        return len(data)

    def _append(self, data: memoryview) -> bool:
        try:
            # It has no name, so it is gone when the process is, however that ends.
            self._file = self._file or tempfile.TemporaryFile(prefix="psserver-")  # noqa: SIM115
            self._file.writelines((self.held, data))
            self._file.flush()
            self.held.clear()
        except OSError:
            if not self._may_hold_all:
                raise
            if self._file is not None and self._size and not self.held:
                self.held += mmap.mmap(self._file.fileno(), self._size, prot=mmap.PROT_READ)
            self.held += data
            self.close()
        return self._file is not None

    def close(self) -> None:
        if (file := self._file) is not None:
            self._file = None
            with contextlib.suppress(OSError):  # a full disk refuses what is left in its buffer
                file.close()

    def take(self) -> Array:
        """Ends it, and gives the bytes."""
        with contextlib.closing(self):
            return np.frombuffer(self.held, np.uint8) if self._file is None else mapped(self._file)


class Reader(io.RawIOBase):
    """Reads an array as a file, with no copy of the whole."""

    def __init__(self, data: Array) -> None:
        self._data, self._place = data, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._place = max(0, offset + (0, self._place, len(self._data))[whence])
        return self._place

    def readinto(self, target: Any) -> int:
        part = self._data[self._place : self._place + len(target)]
        target[: len(part)], self._place = part.data, self._place + len(part)
        return len(part)


def zip_member(archive: Array, entry: zipfile.ZipInfo) -> range:
    """Finds where a member that is stored uncompressed lies in an archive's bytes."""
    # Its header has 30 bytes, which end with the lengths of the two fields between it and the data.
    start = entry.header_offset + 30 + sum(struct.unpack_from("<26xHH", archive.data, entry.header_offset))
    return range(start, start + entry.file_size)


def mapped(file: IO[bytes]) -> Array:
    return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


def release(data: Any) -> None:
    """Gives back the memory that reading a mapped file has taken. Any other array or view is left as it is."""
    while isinstance(data, np.ndarray | memoryview):
        data = data.obj if isinstance(data, memoryview) else data.base
    if isinstance(data, mmap.mmap):
        data.madvise(mmap.MADV_DONTNEED)


def blocks(array: Array) -> Iterator[memoryview]:
    """Gives an array's bytes, so that a mapped one is never in memory as a whole."""
    data = bytes_of(array)
    for start in range(0, len(data), PIECE_BYTES):
        yield data[start : start + PIECE_BYTES]
        release(array)


def digest(array: Array) -> str:
    """Gives what `buffers.digest` does, block by block."""
    state = xxhash.xxh3_64()
    for block in blocks(array):
        state.update(block)
    return state.hexdigest()
