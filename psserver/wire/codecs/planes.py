"""What the compressed codecs share: zstd on one plane of bytes, and a checksum around a section."""

import struct
import threading

import numpy as np
import xxhash
import zstandard

from psserver.errors import PSError
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array

_U64 = struct.Struct("<Q")

# Planes have skewed bytes but no repeats. Barely looking for matches is five times faster, and smaller.
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, search_log=1)


class _Contexts(threading.local):
    """A context shared by two threads corrupts data silently."""

    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


class SectionWriter:
    def __init__(self) -> None:
        self._chunks: list[memoryview] = []

    def number(self, value: int) -> None:
        self._chunks.append(memoryview(_U64.pack(value)))

    def plain(self, values: Array) -> None:
        self._chunks.append(bytes_of(values))

    def compressed(self, values: Array) -> None:
        frame = _contexts.compressor.compress(bytes_of(values))
        self.number(len(frame))
        self._chunks.append(memoryview(frame))

    def seal(self) -> list[memoryview]:
        checksum = xxhash.xxh3_64()
        for chunk in self._chunks:
            checksum.update(chunk)
        self.number(checksum.intdigest())
        if sum(map(len, self._chunks)) < 1 << 16:
            return [memoryview(b"".join(self._chunks))]
        return self._chunks


class SectionReader:
    """Every size comes from the layout or is checked against it before memory is spent."""

    def __init__(self, section: Array) -> None:
        self._rest = section[: -_U64.size]
        if section[-_U64.size :].tobytes() != _U64.pack(xxhash.xxh3_64_intdigest(self._rest.data)):
            raise PSError("its checksum does not match")

    def number(self) -> int:
        return int(self.plain(1, "<u8")[0])

    def plain(self, count: int, dtype: str) -> Array:
        size = count * np.dtype(dtype).itemsize
        if size > len(self._rest):
            raise PSError("it is cut short")
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.view(dtype)

    def compressed(self, size: int) -> Array:
        frame = self.plain(self.number(), "u1").data
        try:
            # zstandard ignores max_output_size when the frame declares a size.
            declared = zstandard.frame_content_size(frame)
            if declared != size:
                raise PSError(f"it would decompress to {declared:,} bytes, expected {size:,}")
            plane = _contexts.decompressor.decompress(frame, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise PSError(f"zstd says: {error}") from None
        return np.frombuffer(plane, np.uint8)

    def finish(self) -> None:
        if len(self._rest):
            raise PSError(f"it has {len(self._rest):,} stray bytes")
