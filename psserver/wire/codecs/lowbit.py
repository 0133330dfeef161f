"""Four and two bits a value. These carry changes, never weights: what `LowBit` leaves out must go with the next."""

import math
from typing import NamedTuple

import numpy as np

from psserver.errors import PSError
from psserver.tensors.layout import Array
from psserver.wire.codecs.planes import SectionReader, SectionWriter

RUN = 128  # values that share a scale

_RUNS_AT_A_TIME = 512  # so that temporaries stay in the cache
SMALLEST_SCALE, LARGEST_SCALE = 1e-30, 1e17  # the square of every level fits a float32


class Quantised(NamedTuple):
    """One tensor's section, checked but still small."""

    scales: Array
    codes: Array  # a row of bytes for each run
    levels: Array  # the values that each of the 256 bytes stands for
    square: float | None = None  # the sum of the values' squares before they were rounded at random

    def add_to(self, out: Array, weight: float = 1.0) -> tuple[float, float]:
        """Adds the values, times `weight`, to `out`. Returns their sum of squares, and the rounding's part of it."""
        square, run = 0.0, self.codes.shape[1] * self.levels.shape[1]
        for first in range(0, len(self.scales), _RUNS_AT_A_TIME):
            rows = slice(first, first + _RUNS_AT_A_TIME)
            runs = self.levels.take(self.codes[rows], axis=0).reshape(-1, run)
            runs *= self.scales[rows, None] * np.float32(weight)
            block = out[first * run : first * run + runs.size]
            block += (added := runs.reshape(-1)[: len(block)])
            square += float(np.vdot(added, added))
        return square, 0.0 if self.square is None else max(-square, square - self.square * weight**2)


class LowBit:
    """Evenly spaced levels on both sides of zero. Reading *adds* the values to `out`."""

    def __init__(self, bits: int, spacing: float) -> None:
        """`spacing` is in units of a run's root mean square."""
        self._bits, self._spacing, self._middle = bits, spacing, 2 ** (bits - 1)
        self._levels = levels(bits, self._middle - 0.5)

    @np.errstate(over="ignore", under="ignore")
    def write(self, values: Array, out: SectionWriter, base: Array | None = None) -> None:
        """With a `base`, it writes the difference from that."""
        halves = np.empty(math.ceil(len(values) / RUN), np.uint16)
        codes = np.empty((len(halves), RUN * self._bits // 8), np.uint8)
        for first in range(0, len(halves), _RUNS_AT_A_TIME):
            rows = slice(first, first + _RUNS_AT_A_TIME)
            block = values[first * RUN : rows.stop * RUN]
            runs, squares = runs_of(block if base is None else block - base[first * RUN : rows.stop * RUN])
            halves[rows] = np.minimum(np.sqrt(squares) * self._spacing, LARGEST_SCALE).view(np.uint32) >> 16
            steps = runs * (1 / np.maximum(scales_of(halves[rows]), SMALLEST_SCALE))[:, None]
            steps += self._middle
            codes[rows] = packed(steps.clip(0, 2 * self._middle - 1, out=steps).astype(np.uint8), self._bits)
        out.plain(halves)
        out.plain(codes)

    def parse(self, section: SectionReader, size: int) -> Quantised:
        scales = checked(scales_of(section.plain(math.ceil(size / RUN), "u2")))
        codes = section.plain(len(scales) * RUN * self._bits // 8, "u1")
        return Quantised(scales, codes.reshape(len(scales), -1), self._levels)

    def read(self, section: SectionReader, out: Array) -> None:
        self.parse(section, len(out)).add_to(out)


def levels(bits: int, zero: float) -> Array:
    """Lists the values that each of the 256 bytes stands for. `zero` is the code of 0."""
    return np.asarray((np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1) - zero, np.float32)


def runs_of(block: Array) -> tuple[Array, Array]:
    """Cuts values into runs, of which the last is padded. Returns each one's mean square too."""
    padding = -len(block) % RUN
    runs = (np.concatenate([block, np.zeros(padding, np.float32)]) if padding else block).reshape(-1, RUN)
    squares = np.einsum("ij,ij->i", runs, runs)
    squares[-1] *= RUN / (RUN - padding)
    return runs, squares / RUN


def packed(codes: Array, bits: int) -> Array:
    """Joins neighbouring codes in the low byte of each result, the first in its lowest bits."""
    if bits == 4:
        pairs = codes.view(np.uint16)
        return pairs | pairs >> 4
    return codes if bits == 8 else codes.view(np.uint32) * np.uint32(0x01041040) >> 24


def checked(scales: Array) -> Array:
    if not (np.abs(scales) <= LARGEST_SCALE).all():
        raise PSError(f"it has a scale that is NaN or over {LARGEST_SCALE:g}")
    return scales


def scales_of(halves: Array) -> Array:
    return (halves.astype(np.uint32) << 16).view(np.float32)


# The spacings are close to those that leave the least error in normally distributed values.
INT4, INT2 = LowBit(4, 0.37), LowBit(2, 1.0)
