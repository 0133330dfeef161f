"""Short stand-ins for arrays, by which copies and launches compare their data. `signature.py` reads them."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from psserver.tensors import buffers
from psserver.tensors.layout import Array

Sketch = list[Any] | None  # a digest; for floats also the shape, the norm and some random projections

_PROJECTIONS = 3
_BLOCK_VALUES, _WIDTH = 1 << 22, 4093  # a prime, so that columns do not line up with it


@functools.lru_cache(2)
def _normals(rows: int) -> Array:
    return np.random.RandomState(0).standard_normal((rows, _PROJECTIONS))


def _directions(start: int, stop: int) -> Array:
    """Gives rows of one fixed stream of random numbers. Drawing them anew would cost more than a batch's sketch."""
    return _normals(1 << max(stop, _WIDTH * 2).bit_length())[start:stop]


def _of_blocks(blocks: Iterable[Array]) -> Sketch:
    """Digests the values exactly, and projects the floats, which two processors may round differently."""
    digest, square, projections, shape = xxhash.xxh3_64(), 0.0, np.zeros(_PROJECTIONS), list[int]()
    drawn, is_float = _WIDTH, False
    for block in blocks:
        shape = [shape[0] + len(block), *shape[1:]] if shape else list(block.shape)
        values, is_float = block.ravel(), block.dtype.kind == "f"
        if values.dtype.kind in "OUS":
            digest.update(repr(values.tolist()).encode())
            continue
        digest.update(buffers.bytes_of(values if values.itemsize < 4 or is_float else values.astype(np.int64)))
        if is_float:
            padded = np.zeros(math.ceil(len(values) / _WIDTH) * _WIDTH)
            np.copyto(padded[: len(values)], values, where=np.isfinite(values))
            rows = padded.reshape(-1, _WIDTH) @ _directions(0, _WIDTH)
            square += float(padded @ padded)
            projections += (rows * _directions(drawn, drawn + len(rows))).sum(0)
            drawn += len(rows)
    digest.update(repr(shape).encode())
    return [digest.hexdigest(), *([shape, math.sqrt(square), *projections.tolist()] if is_float else ())]


def _as_array(part: Any) -> Array:
    if hasattr(part, "flat_values"):  # ragged
        return _as_array(part.flat_values)
    if hasattr(part, "dense_shape") or hasattr(part, "tocsr"):  # sparse
        return _as_array(part.values if hasattr(part, "dense_shape") else part.tocsr().data)
    if hasattr(part, "detach"):
        part = part.detach().cpu()
        part = part.to_dense() if part.is_sparse else part
        part = part.float() if part.is_floating_point() else part
    array = np.atleast_1d(np.asarray(part))
    return array.astype(np.float32) if array.dtype.kind == "V" else array  # bfloat16


def leaves(nested: Any) -> list[Any]:
    """Lists the parts of a batch, in an order that is the same in every copy."""
    if isinstance(nested, Mapping):
        nested = [nested[key] for key in sorted(nested, key=str)]
    if isinstance(nested, list | tuple) and not (nested and all(isinstance(part, int | float) for part in nested)):
        return [leaf for part in nested for leaf in leaves(part)]
    return [] if nested is None else [nested]


def of_columns(columns: Any, samples: int | None = None) -> list[Sketch]:
    """Sketches whole arrays, or anything that slices like one."""

    def blocks(column: Any) -> Iterator[Array]:
        step = max(1, _BLOCK_VALUES // max(1, _as_array(column[0:1]).size))
        length = len(column) if samples is None else samples
        for start in range(0, length, step):
            yield _as_array(column[start : min(length, start + step)])

    return [_of_blocks(blocks(column)) for column in leaves(columns)]


def of_batches(batches: Iterable[Any]) -> list[Sketch]:
    parts = (
        part for part in leaves(list(batches)) if hasattr(part, "shape") or isinstance(part, int | float | list | tuple)
    )
    return [_of_blocks([_as_array(part)]) for part in parts]


def repeatable(first: list[Sketch], second: list[Sketch]) -> list[Sketch]:
    """Keeps the parts that two draws under one seed agree on. The others hold randomness that no seed reaches."""
    return [a if a == b else None for a, b in zip(first, second, strict=True)] if len(first) == len(second) else []
