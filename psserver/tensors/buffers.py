"""Reuses large buffers, since faulting in fresh pages costs as much as filling them.

A buffer returns here when the last array or memoryview of it dies, so nobody frees one and
no reader can see it change. Any thread may allocate: single deque operations are atomic.
"""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import xxhash

from psserver.limits import MIB
from psserver.tensors.layout import Array, Tensor

_SMALLEST, _LARGEST = MIB // 8, 512 * MIB
_ALIGNMENT = 64  # TensorFlow copies an array that is aligned to less

_free: deque[memoryview] = deque(maxlen=6)


def allocate(size: int) -> Array:
    """`size` uninitialised bytes."""
    if not _SMALLEST <= size <= _LARGEST:
        return np.empty(size, np.uint8)
    # Compressed blobs all differ in size; rounding up lets them share buffers.
    grain = 1 << (size.bit_length() - 5)
    storage = _take(-(-size // grain) * grain)
    # NumPy views keep this array alive, because what lies under it is not an array.
    array = np.frombuffer(storage, np.uint8, size)
    weakref.finalize(array, _free.append, storage).atexit = False
    return array


def allocate_tensors(tensors: Sequence[Tensor]) -> list[Array]:
    """Uninitialised and aligned, in one buffer."""
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    space, starts = allocate(sum(sizes)), itertools.accumulate(sizes, initial=0)
    return [space[at : at + t.nbytes].view(t.dtype).reshape(t.shape) for t, at in zip(tensors, starts, strict=False)]


def drop_unused() -> None:
    _free.clear()


def _take(capacity: int) -> memoryview:
    others: list[memoryview] = []
    with contextlib.suppress(IndexError):
        while len(storage := _free.pop()) != capacity:
            others.append(storage)
        _free.extendleft(others)
        return storage
    _free.extendleft([each for each in others if len(each) > capacity])  # smaller ones would only add to the peak
    others.clear()
    fresh = np.empty(capacity + _ALIGNMENT, np.uint8)
    start = -fresh.ctypes.data % _ALIGNMENT
    return fresh[start : start + capacity].data


def digest(array: Array) -> str:
    return xxhash.xxh3_64_hexdigest(bytes_of(array))


def bytes_of(array: Array) -> memoryview:
    """An array's values in C order, without a copy if they already lie that way."""
    return array.ravel().view(np.uint8).data
