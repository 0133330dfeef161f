"""Encodes a round's delta. What the ps decodes is right on average, so the worker keeps nothing back."""

from collections.abc import Mapping

import numpy as np

from psserver.tensors.layout import Array, Layout
from psserver.wire import blobs
from psserver.wire.codecs import LOSSY, QUANTISED
from psserver.wire.codecs.dither import VERY_FEW_ROWS, Rounding

_FEWEST_ROWS, _SAMPLED_ROWS = 1024, 64
_NEGLIGIBLE = 1e-3  # of the mean square of the rows that have moved more than the average
_FEW_ROWS = 1 / 2


def encode(layout: Layout, arrays: Mapping[int, Array], codec: int, random: np.random.Generator) -> list[blobs.Encoded]:
    encoded = []
    for position, values in arrays.items():
        own, marks = blobs.codec_for(layout[position], codec), None
        if layout[position].tolerates_loss and (few := _moved_rows(values, random if own in LOSSY else None)):
            marks, values = few
        if own in QUANTISED:
            encoded.append(blobs.encode_dithered(position, values, Rounding.of(own, values, marks, random), marks))
        else:
            encoded.append(blobs.encode(position, values, own, marks=marks))
    return encoded


def _moved_rows(delta: Array, random: np.random.Generator | None) -> tuple[Array, Array] | None:
    """Marks the rows that have moved, if they are few, as those of an embedding are. Returns their values too.

    With `random`, a row that has barely moved, as under weight decay, is sent only by chance and as much enlarged.
    """
    if delta.ndim != 2 or len(delta) < _FEWEST_ROWS:
        return None
    sample = delta[np.random.default_rng(0).integers(len(delta), size=_SAMPLED_ROWS)]
    has_idle_rows = np.count_nonzero(sample.any(1)) <= len(sample) * 0.9
    if has_idle_rows and np.mean(marks := np.asarray(delta.any(1))) <= (_FEW_ROWS if random is None else VERY_FEW_ROWS):
        return marks, delta[marks]
    if random is None:
        return None
    with np.errstate(all="ignore"):
        squares = np.einsum("ij,ij->i", delta, delta)
        larger = squares[squares >= min(squares.mean(), squares.max())]
        chances = np.fmin(1, np.sqrt(squares / (_NEGLIGIBLE * larger.mean(dtype=float))))
    if not np.isfinite(squares.max()) or np.mean(chances) > (_FEW_ROWS if has_idle_rows else VERY_FEW_ROWS):
        return None
    marks = random.random(len(delta)) < chances
    return marks, delta[marks] / chances[marks, None].astype(np.float32)
