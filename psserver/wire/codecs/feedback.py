"""Error feedback, step by step: what a lossy upload leaves out is added to the next one.

Invariant: accepted uploads, as decoded, plus the residual equal the values given for them.
"""

from collections.abc import Mapping

import numpy as np

import idl
from psserver.tensors.layout import Array, Layout, check_values
from psserver.wire import blobs
from psserver.wire.codecs import LOSSY, TopK
from psserver.wire.codecs.planes import SectionReader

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


def _subtract(owed: Array, sent: blobs.Encoded) -> None:
    if sent.section.codec == idl.Codec.TOPK:
        where, values = TopK.entries(SectionReader(sent.joined()), len(owed))
        owed[where] -= values
    else:
        decoded = np.zeros_like(owed)
        blobs.read_into(decoded, sent.section, sent.joined())
        owed -= decoded
