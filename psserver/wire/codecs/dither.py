"""Stochastic rounding (QSGD; Alistarh and others, 2017): a value goes up or down so that it is right on average.

Its error follows no pattern of the values, so it neither delays a step nor overshoots it. A value of 0 stays 0.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

import idl
from psserver.errors import PSError
from psserver.tensors.layout import Array
from psserver.wire.codecs import lowbit
from psserver.wire.codecs.lowbit import RUN, Quantised
from psserver.wire.codecs.planes import SectionReader, SectionWriter

_BLOCK = 1 << 15  # values worked on at a time, so that temporaries stay in the cache
_FEW_VALUES = 1024
VERY_FEW_ROWS = 1 / 8
_INT2_SPACING = 1.05


class Rounding(NamedTuple):
    codec: int  # for the size of a code before zstd
    spacing: float  # the least, in units of a run's root mean square; the fewer levels in use, the fewer bits
    random: np.random.Generator

    @classmethod
    def of(cls, codec: int, values: Array, marks: Array | None, random: np.random.Generator) -> "Rounding":
        """Aims at as many bits a value as the codec names, or at 8 for a small tensor or very few rows."""
        is_small = values.size <= _FEW_VALUES or (marks is not None and marks.mean() <= VERY_FEW_ROWS)
        if codec == idl.Codec.INT8 or is_small:
            return cls(idl.Codec.INT8, 0.0, random)
        return cls(idl.Codec.INT4, _INT2_SPACING * (codec == idl.Codec.INT2), random)


@functools.cache
def _offsets(lowest: int) -> Array:
    """Spreads offsets evenly over one step, in any window of a block's length. Drawing them anew costs far more."""
    evenly = np.linspace(lowest, lowest + 1, 2 * _BLOCK + 1, dtype=np.float32)[1::2]
    return np.tile(np.random.default_rng(0).permutation(evenly), 2)


class Dithered:
    """Evenly spaced levels that take in 0 and each run's largest value. Reading *adds* the values to `out`."""

    def __init__(self, bits: int) -> None:
        self._bits, self._middle = bits, 2 ** (bits - 1)
        self._levels = lowbit.levels(bits, self._middle)

    @np.errstate(all="ignore")
    def write(self, values: Array, out: SectionWriter, rounding: Rounding, base: Array | None = None) -> None:
        """With a `base`, it writes the difference from that."""
        halves = np.empty(math.ceil(len(values) / RUN), np.uint16)
        codes = np.empty((len(halves), RUN * self._bits // 8), np.uint8)
        square = 0.0
        for start in range(0, len(values), _BLOCK):
            block = slice(start, start + _BLOCK)
            runs, squares = lowbit.runs_of(values[block] if base is None else values[block] - base[block])
            square += float(np.vdot(runs, runs))
            rows = slice(start // RUN, (start + _BLOCK) // RUN)
            # The bits of magnitudes order as the magnitudes do, and integers reduce faster.
            largest = np.abs(runs).view(np.int32).max(axis=1).view(np.float32)
            wanted = np.maximum(largest / (self._middle - 1), np.fmin(np.sqrt(squares) * rounding.spacing, largest))
            halves[rows] = wanted.clip(lowbit.SMALLEST_SCALE, lowbit.LARGEST_SCALE / 2).view(np.uint32) + 0xFFFF >> 16
            steps = runs * (1 / lowbit.scales_of(halves[rows]))[:, None]
            steps += _offsets(self._middle)[rounding.random.integers(_BLOCK) :][: steps.size].reshape(steps.shape)
            codes[rows] = lowbit.packed(steps.clip(0, 2 * self._middle - 1, out=steps).astype(np.uint8), self._bits)
        out.plain(np.array([square]))
        out.compressed(halves)
        out.compressed(codes)

    def parse(self, section: SectionReader, size: int) -> Quantised:
        if not (square := float(section.plain(1, "f8")[0])) >= 0:
            raise PSError(f"its sum of squares is {square}")
        scales = lowbit.checked(lowbit.scales_of(section.compressed(2 * math.ceil(size / RUN)).view(np.uint16)))
        codes = section.compressed(len(scales) * RUN * self._bits // 8)
        return Quantised(scales, codes.reshape(len(scales), -1), self._levels, square)

    def read(self, section: SectionReader, out: Array) -> None:
        self.parse(section, len(out)).add_to(out)


DITHERED: dict[int, Dithered] = {idl.Codec.INT8: Dithered(8), idl.Codec.INT4: Dithered(4)}
