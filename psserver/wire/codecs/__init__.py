"""The compressed forms of one flat tensor. docs/protocol.md gives their bytes.

The lossy ones take finite float32 values only.
"""

import math
from typing import Protocol

import numpy as np

import idl
from psserver.errors import PSError
from psserver.tensors.layout import Array
from psserver.wire.codecs import lowbit
from psserver.wire.codecs.planes import SectionReader, SectionWriter

_BLOCK = 1 << 15  # values worked on at a time, so that temporaries stay in the cache


class Codec(Protocol):
    def write(self, values: Array, out: SectionWriter) -> None: ...

    def read(self, section: SectionReader, out: Array) -> None: ...


class Lossless:
    """Only a float32's top byte, its sign and exponent, is worth compressing."""

    def write(self, values: Array, out: SectionWriter) -> None:
        if values.dtype != np.float32:
            out.compressed(values)
            return
        bits = values.view(np.uint32)
        third, top = np.empty((2, len(bits)), np.uint8)
        for start in range(0, len(bits), _BLOCK):
            block = slice(start, start + _BLOCK)
            third[block] = bits[block] >> 16
            top[block] = bits[block] >> 24
        out.plain(bits.astype(np.uint16))
        out.plain(third)
        out.compressed(top)

    def read(self, section: SectionReader, out: Array) -> None:
        if out.dtype != np.float32:
            out.view(np.uint8)[:] = section.compressed(out.nbytes)
            return
        count = len(out)
        low, third, top = section.plain(count, "u2"), section.plain(count, "u1"), section.compressed(count)
        for start in range(0, count, _BLOCK):
            block = slice(start, start + _BLOCK)
            bits = out.view(np.uint32)[block]
            bits[:] = top[block]
            bits <<= 8
            bits |= third[block]
            bits <<= 16
            bits |= low[block]


_LARGEST_BF16 = np.uint32(0x7F7F0000).view(np.float32)


def _to_bf16(values: Array) -> Array:
    """Rounds to the nearest, ties to even, and never up to Inf."""
    bits = np.clip(values, -_LARGEST_BF16, _LARGEST_BF16).view(np.uint32)
    bits += ((bits >> 16) & 1) + 0x7FFF
    bits >>= 16
    halves: Array = bits.astype(np.uint16)
    return halves


class BFloat16:
    def write(self, values: Array, out: SectionWriter) -> None:
        halves = np.empty(len(values), np.uint16)
        for start in range(0, len(values), _BLOCK):
            halves[start : start + _BLOCK] = _to_bf16(values[start : start + _BLOCK])
        out.plain(halves)

    def read(self, section: SectionReader, out: Array) -> None:
        bits = out.view(np.uint32)
        bits[:] = section.plain(len(out), "u2")
        bits <<= 16


class Int8:
    """Each run of 256 values shares a scale, so an outlier coarsens only its neighbours."""

    RUN = 256

    def write(self, values: Array, out: SectionWriter) -> None:
        scales = np.empty(math.ceil(len(values) / self.RUN), np.float32)
        levels = np.empty((len(scales), self.RUN), np.int8)
        for start in range(0, len(values), _BLOCK):
            block = values[start : start + _BLOCK]
            runs = (np.pad(block, (0, -len(block) % self.RUN)) if len(block) % self.RUN else block).reshape(
                -1, self.RUN
            )
            rows = slice(start // self.RUN, (start + _BLOCK) // self.RUN)
            # The bits of magnitudes order as the magnitudes do, and integers reduce faster.
            largest = np.abs(runs).view(np.int32).max(axis=1).view(np.float32)
            scales[rows] = np.clip(largest, 127 * np.finfo(np.float32).tiny, _LARGEST_BF16) / 127
            levels[rows] = np.rint(runs * (1 / scales[rows, None]))
        out.plain(scales)
        out.compressed(levels.reshape(-1)[: len(values)])

    def read(self, section: SectionReader, out: Array) -> None:
        scales = section.plain(math.ceil(len(out) / self.RUN), "f4")
        out[:] = section.compressed(len(out)).view(np.int8)
        whole = len(out) // self.RUN
        with np.errstate(all="ignore"):  # a peer's scales may be anything; the result is checked
            out[: whole * self.RUN].reshape(whole, self.RUN)[:] *= scales[:whole, None]
            out[whole * self.RUN :] *= scales[-1]

    def parse(self, section: SectionReader, size: int) -> lowbit.Quantised:
        scales = lowbit.checked(section.plain(math.ceil(size / self.RUN), "f4"))
        codes = section.compressed(size)
        codes = (np.pad(codes, (0, -size % self.RUN)) if size % self.RUN else codes).reshape(-1, self.RUN)
        return lowbit.Quantised(scales, codes, np.arange(256).astype(np.int8).astype(np.float32)[:, None])


class TopK:
    """The values of largest magnitude, as bfloat16. Reading *adds* them to `out`."""

    SHARE = 0.015
    AT_LEAST = 256  # so biases and small layers travel whole

    def __init__(self, steps: int = 1) -> None:
        self._steps = steps

    def write(self, values: Array, out: SectionWriter) -> None:
        where = _largest(values, self._steps * max(self.AT_LEAST, math.ceil(self.SHARE * len(values))))
        gaps = np.diff(where, prepend=-1) - 1
        halves = _to_bf16(values[where])
        out.number(len(where))
        out.compressed(gaps.astype(np.uint8))
        out.compressed((gaps >> 8).astype(np.uint8))
        out.compressed((gaps >> 16).astype(np.uint32))
        out.plain(halves.astype(np.uint8))
        out.compressed((halves >> 8).astype(np.uint8))

    def read(self, section: SectionReader, out: Array) -> None:
        where, values = self.entries(section, len(out))
        with np.errstate(all="ignore"):
            out[where] += values

    @staticmethod
    def entries(section: SectionReader, size: int) -> tuple[Array, Array]:
        count = section.number()
        if count > size:
            raise PSError(f"it has {count:,} values for a tensor of {size:,}")
        gaps = section.compressed(count).astype(np.int64)
        gaps |= section.compressed(count).astype(np.int64) << 8
        gaps |= section.compressed(4 * count).view(np.uint32).astype(np.int64) << 16
        if gaps.sum(dtype=np.float64) + count > size:
            raise PSError(f"it points past the tensor's {size:,} values")
        bits = section.plain(count, "u1").astype(np.uint32) << 16
        bits |= section.compressed(count).astype(np.uint32) << 24
        return np.cumsum(gaps + 1) - 1, bits.view(np.float32)


def _largest(values: Array, count: int) -> Array:
    """Sorted positions of the `count` largest magnitudes, leaving out zeros."""
    # A sample gives a threshold that a little over `count` values pass; only those are ranked.
    stride = 61
    sample = np.abs(values[::stride])
    rank = len(sample) - 1 - (count * 5 // 4 // stride + 16)
    threshold = np.partition(sample, rank)[rank] if rank > 0 else 0
    where = np.flatnonzero((values > threshold) | (values < -threshold))
    if len(where) < count and threshold:
        where = np.flatnonzero(values)
    if len(where) > count:
        where = np.sort(where[np.argpartition(np.abs(values[where]), -count)[-count:]])
    return where


LOW_BIT = {idl.Codec.INT4: lowbit.INT4, idl.Codec.INT2: lowbit.INT2}
CODECS: dict[int, Codec] = {
    idl.Codec.LOSSLESS: Lossless(),
    idl.Codec.BF16: BFloat16(),
    idl.Codec.INT8: Int8(),
    idl.Codec.TOPK: TopK(),
    **LOW_BIT,
}
QUANTISED: dict[int, Int8 | lowbit.LowBit] = {idl.Codec.INT8: Int8(), **LOW_BIT}  # these can stay small until added
ADDITIVE = (idl.Codec.TOPK, *LOW_BIT)  # these carry a change, which reading adds
LOSSY = (idl.Codec.BF16, idl.Codec.INT8, *ADDITIVE)
BY_NAME = {name.lower(): code for code, name in idl.Codec._VALUES_TO_NAMES.items()}
