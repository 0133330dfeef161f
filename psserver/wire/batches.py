"""The inputs and outputs of inference on the wire."""

import math
from collections import deque

import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.tensors import buffers
from psserver.tensors.layout import Array, check_array_type
from psserver.wire import pieces


def pack(array: Array, *, reply: bool) -> tuple[idl.Batch, deque[idl.Piece]]:
    """The batch, and its other pieces: those to fetch after a reply, or to stage before a call."""
    if array.dtype == np.float16:
        array = array.astype(np.float32)
    _check(list(array.shape), array.dtype.name)
    others = pieces.split([buffers.bytes_of(array)])
    piece = others.popleft() if reply else others.pop()
    return idl.Batch(shape=list(array.shape), dtype=array.dtype.name, piece=piece), others


def unpack(batch: idl.Batch, data: Array) -> Array:
    if (size := _check(batch.shape, batch.dtype)) != len(data):
        raise InputError(f"the batch has {len(data):,} bytes, expected {size:,} for its shape and dtype")
    return data.view(batch.dtype).reshape(batch.shape)


def _check(shape: list[int], dtype: str) -> int:
    check_array_type("the batch", shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size > limits.PREDICT_BYTES:
        raise InputError(
            f"the batch has {size:,} bytes, and the limit is {limits.PREDICT_BYTES:,}; split it", idl.ErrorCode.LIMIT
        )
    return size
