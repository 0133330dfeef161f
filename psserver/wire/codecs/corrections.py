"""What turns float32 values into others near them, exactly: the differences of their bits, in four byte planes."""

import numpy as np

from psserver.tensors.layout import Array
from psserver.wire.codecs.planes import SectionReader, SectionWriter

_BLOCK = 1 << 18  # values


def write(exact: Array, near: Array, out: SectionWriter) -> None:
    for start in range(0, len(exact), _BLOCK):
        steps = exact[start : start + _BLOCK].view(np.int32) - near[start : start + _BLOCK].view(np.int32)
        folded = (steps << 1) ^ (steps >> 31)  # so that a small negative one has high bytes of zero too
        for plane in folded.view(np.uint8).reshape(-1, 4).T:
            out.compressed(np.ascontiguousarray(plane))


def read(section: SectionReader, near: Array) -> None:
    for start in range(0, len(near), _BLOCK):
        bits = near[start : start + _BLOCK].view(np.uint32)
        folded = np.stack([section.compressed(len(bits)) for _ in range(4)], axis=1).view(np.uint32).reshape(-1)
        bits += (folded >> 1) ^ -(folded & 1)
