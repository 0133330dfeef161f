"""Error feedback: what a lossy upload leaves out is added to the next one.

Invariant: accepted uploads, as decoded, plus the residual equal the values given for them.
"""

from collections.abc import Mapping, Set

import numpy as np

import idl
from psserver.tensors.layout import Array, Layout, check_values
from psserver.wire import blobs
from psserver.wire.codecs import LOSSY, LOW_BIT, TopK
from psserver.wire.codecs.planes import SectionReader

_FEWEST_ROWS, _SAMPLED_ROWS = 1024, 64
_NEGLIGIBLE = 1e-3  # of the mean square of the rows that have moved more than the average
_FEW, _VERY_FEW = 1 / 2, 1 / 8  # of the rows

Residuals = dict[tuple[int, int], Array]  # by kind of upload and position


class UploadEncoder:
    def __init__(self, codec: int) -> None:
        self._codec = codec
        self.residuals: Residuals = {}

    def encode(self, layout: Layout, arrays: Mapping[int, Array], kind: int) -> tuple[list[blobs.Encoded], Residuals]:
        """Encodes an upload. Returns the sections, and the residuals to `commit` if the ps accepts them."""
        exact = kind == idl.Kind.PARAMETERS and self._codec in LOSSY
        encoded, residuals = [], {}
        for position, values in arrays.items():
            codec = blobs.codec_for(layout[position], idl.Codec.LOSSLESS if exact else self._codec)
            if codec not in LOSSY:
                encoded.append(blobs.encode(position, values, codec))
                continue
            # Rounding could hide a NaN from the ps and leave it in the residual.
            check_values(layout[position], values, kind)
            owed = values.ravel() + self.residuals.get((kind, position), np.float32(0))
            encoded.append(blobs.encode(position, owed, codec))
            _subtract(owed, encoded[-1])
            residuals[kind, position] = owed
        return encoded, residuals

    def commit(self, residuals: Residuals) -> None:
        self.residuals.update(residuals)


def encode_in_place(
    layout: Layout, arrays: Mapping[int, Array], codec: int, *, is_last: bool = False, pruned: Set[int] = frozenset()
) -> list[blobs.Encoded]:
    """Encodes a round's delta, whose sender keeps the residual. The arrays become what the ps will decode."""
    encoded = []
    for position, values in arrays.items():
        own = blobs.codec_for(layout[position], codec)
        marks = _touched_rows(values, exactly=is_last or own not in LOSSY) if layout[position].tolerates_loss else None
        if marks is not None and own in LOW_BIT and np.mean(marks) <= _VERY_FEW:
            own = idl.Codec.INT8  # once; with fewer bits, what is left of a row would travel for ten more rounds
        encoded.append(item := blobs.encode_moved(position, values, own, marks, is_pruned=position in pruned))
        if own in LOSSY:
            values.fill(0)
            blobs.read_into(values, item.section, item.joined())
    return encoded


def _touched_rows(delta: Array, *, exactly: bool) -> Array | None:
    """Marks the rows that have moved, if they are few, as those of an embedding are."""
    if delta.ndim != 2 or len(delta) < _FEWEST_ROWS:
        return None
    sample = delta[np.random.default_rng(0).integers(len(delta), size=_SAMPLED_ROWS)]
    has_idle_rows = np.count_nonzero(sample.any(1)) <= len(sample) * 0.9
    if exactly and not has_idle_rows:
        return None
    if exactly:
        marks = np.asarray(delta.any(1))
    else:  # what a codec has left of a row's earlier change dwindles but never ends, so in time no row is idle
        squares = np.einsum("ij,ij->i", delta, delta)
        larger = squares[squares >= min(squares.mean(), squares.max())]
        marks = squares > _NEGLIGIBLE * larger.mean()
    return marks if np.mean(marks) <= (_FEW if has_idle_rows else _VERY_FEW) else None


def _subtract(owed: Array, sent: blobs.Encoded) -> None:
    if sent.section.codec == idl.Codec.TOPK:
        where, values = TopK.entries(SectionReader(sent.joined()), len(owed))
        owed[where] -= values
    else:
        decoded = np.zeros_like(owed)
        blobs.read_into(decoded, sent.section, sent.joined())
        owed -= decoded
