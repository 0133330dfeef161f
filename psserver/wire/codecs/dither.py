"""Stochastic rounding (QSGD; Alistarh and others, 2017): a value goes up or down so that it is right on average.

Its sender owes nothing afterwards, so a crash takes nothing with it. A value of 0 stays 0.
"""

import functools
import math

import numpy as np

import idl
from psserver.tensors.layout import Array
from psserver.wire.codecs import lowbit
from psserver.wire.codecs.lowbit import RUN, Quantised
from psserver.wire.codecs.planes import SectionReader, SectionWriter

_BLOCK = 1 << 15  # values worked on at a time, so that temporaries stay in the cache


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
    def write(self, values: Array, out: SectionWriter, spacing: float, random: np.random.Generator) -> None:
        """The levels are at least `spacing` times a run's root mean square apart. The fewer in use, the fewer bits."""
        halves = np.empty(math.ceil(len(values) / RUN), np.uint16)
        codes = np.empty((len(halves), RUN * self._bits // 8), np.uint8)
        for start in range(0, len(values), _BLOCK):
            runs, squares = lowbit.runs_of(values[start : start + _BLOCK])
            rows = slice(start // RUN, (start + _BLOCK) // RUN)
            # The bits of magnitudes order as the magnitudes do, and integers reduce faster.
            largest = np.abs(runs).view(np.int32).max(axis=1).view(np.float32)
            wanted = np.maximum(largest / (self._middle - 1), np.fmin(np.sqrt(squares) * spacing, largest))
            halves[rows] = wanted.clip(lowbit.SMALLEST_SCALE, lowbit.LARGEST_SCALE / 2).view(np.uint32) + 0xFFFF >> 16
            steps = runs * (1 / lowbit.scales_of(halves[rows]))[:, None]
            steps += _offsets(self._middle)[random.integers(_BLOCK) :][: steps.size].reshape(steps.shape)
            codes[rows] = lowbit.packed(steps.clip(0, 2 * self._middle - 1, out=steps).astype(np.uint8), self._bits)
        out.compressed(halves)
        out.compressed(codes)

    def parse(self, section: SectionReader, size: int) -> Quantised:
        scales = lowbit.checked(lowbit.scales_of(section.compressed(2 * math.ceil(size / RUN)).view(np.uint16)))
        codes = section.compressed(len(scales) * RUN * self._bits // 8)
        return Quantised(scales, codes.reshape(len(scales), -1), self._levels)

    def read(self, section: SectionReader, out: Array) -> None:
        self.parse(section, len(out)).add_to(out)


DITHERED: dict[int, Dithered] = {idl.Codec.INT8: Dithered(8), idl.Codec.INT4: Dithered(4)}
