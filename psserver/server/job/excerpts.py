"""Finds the bytes that a copy has named in place of sending them, and puts a file together with those. Off the hub."""

from collections.abc import Sequence

import numpy as np

import idl
from psserver.errors import InputError
from psserver.tensors import buffers, spill
from psserver.tensors.layout import Array


def find(excerpts: Sequence[idl.Excerpt], weights: Sequence[Array], slots: Array | None) -> list[Array | None]:
    """Gives each one's bytes, or None if the ps lacks them. For zeros, they are empty."""
    sizes = {each.size for each in excerpts if each.slots_start is None}
    tensors = {(array.nbytes, buffers.digest(array)): array for array in weights if array.nbytes in sizes}

    def bytes_of(excerpt: idl.Excerpt) -> Array | None:
        if excerpt.digest is None:
            return np.zeros(0, np.uint8)
        if (start := excerpt.slots_start) is None:
            return tensors.get((excerpt.size, excerpt.digest))
        part = None if slots is None else slots[start : start + excerpt.size]
        return part if part is not None and (len(part), spill.digest(part)) == (excerpt.size, excerpt.digest) else None

    return list(map(bytes_of, excerpts))


def joined(rest: Array, excerpts: Sequence[idl.Excerpt], found: Sequence[Array]) -> list[tuple[int, Array]]:
    """Lists a file's stretches with their starts. `rest` is the file without its excerpts. Gaps are zeros."""
    stretches, end = [], 0
    for excerpt, array in zip(excerpts, found, strict=True):
        if not 0 <= (before := excerpt.start - end) <= len(rest) or excerpt.size < 0:
            raise InputError(f"the excerpt at byte {excerpt.start:,} is out of order, or beyond the file")
        stretches += [(end, rest[:before]), (excerpt.start, array)]
        rest, end = rest[before:], excerpt.start + excerpt.size
    return [*stretches, (end, rest)]
