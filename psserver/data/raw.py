"""Turns what a caller gives for inference into the model's inputs: raw pictures and rows are prepared as in training.

Text and bytes are arrays of objects. No op runs here, so any thread may call it.
"""

import base64
import functools
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from psserver import limits
from psserver.config.input_schema import InputSchema, fits
from psserver.data import labels, pictures
from psserver.data.files import File
from psserver.errors import InputError
from psserver.tensors.layout import Array

TEXT = "string"

_FLOAT32_SQUARED = float(np.finfo(np.float32).max) ** 2


class Spec(NamedTuple):
    """One of a model's inputs or outputs."""

    name: str
    shape: tuple[int | None, ...] | None  # of one sample; None where any will do
    dtype: str


def is_cheap(given: Mapping[str, Array], schema: InputSchema | None) -> bool:
    """Whether there is nothing to decode, parse or resize."""
    return all(
        v.dtype != object and v.nbytes < limits.MIB and (schema is None or fits(v.shape[1:], schema.shape))
        for v in given.values()
    )


def prepared(given: Mapping[str, Array], specs: Sequence[Spec], schema: InputSchema | None) -> list[Array]:
    if len(specs) == 1 and schema is not None and specs[0].dtype != TEXT:
        given = {specs[0].name: _as_in_training(given, schema)}
    elif len(specs) == len(given) == 1:  # its name does not matter
        given = {specs[0].name: next(iter(given.values()))}
    if given.keys() != {spec.name for spec in specs}:
        raise InputError(
            f"the model's inputs are {', '.join(s.name for s in specs)}, not {', '.join(given)[:200] or 'none'}"
        )
    return [_conformed(given[spec.name], spec) for spec in specs]


def _as_in_training(given: Mapping[str, Array], schema: InputSchema) -> Array:
    if not given:
        raise InputError("there is no input")
    name, values = next(iter(given.items()))
    is_table = bool(schema.features or schema.columns)
    is_column = labels.plain(name).lower() in schema.columns and values.size == len(np.atleast_1d(values))
    if is_table and (len(given) > 1 or is_column):
        if not schema.columns:
            raise InputError("the training table had no header, so give each row as a list")
        named = {labels.plain(name).lower(): np.atleast_1d(values) for name, values in given.items()}
        if len(set(map(len, named.values()))) > 1:
            raise InputError("the columns have different numbers of values")
        header = tuple(schema.columns[column.position] for column in schema.table_columns)
        return _features([_column(named, name) for name in header], header, schema)
    if len(given) > 1:
        raise InputError(f"the model has one input, not {', '.join(given)[:200]}")
    if is_table and values.size and _is_raw_row(values, schema):
        return _features(np.atleast_2d(values).T, (), schema)
    if values.dtype == object and len(schema.shape) > 1:
        _check_count(values.size, schema)
        return np.stack([_decoded(picture, schema) for picture in values.reshape(-1)])
    is_ready = values.ndim < 2 or fits(values.shape[1:], schema.shape) or fits(values.shape, schema.shape)
    return _resized(values, schema) if schema.pixel_bits and not is_ready else values


def _check_count(count: int, schema: InputSchema | None = None) -> None:
    most = min(limits.PREDICT_ROWS, limits.PREDICT_BYTES // (4 * max(1, math.prod(schema.shape if schema else ()))))
    if not 0 < count <= most:
        raise InputError(f"the input has {count:,} samples, expected 1 to {most:,}")


def _is_raw_row(values: Array, schema: InputSchema) -> bool:
    """Numbers of the model's own width are its features, unless training moved long ones and these are not moved."""
    if values.dtype == object or values.ndim not in (1, 2):
        return values.ndim in (1, 2)
    if values.shape[-1] != schema.shape[0]:
        return values.shape[-1] in (schema.table_width, schema.table_width - 1, len(schema.table_columns))
    if len(schema.table_columns) == schema.shape[0] and np.isnan(values).any():  # gaps, which features never have
        return True
    if len(schema.features) != schema.shape[0]:
        return False
    first = np.atleast_2d(values)[0]
    return any(abs(first[at] - c.offset) < abs(first[at]) for at, c in enumerate(schema.features) if c.offset)


def _column(named: Mapping[str, Array], name: str) -> Array:
    """Finds a column by its name, which may be that of an element of lists, as `vector[0]` is in a Parquet file."""
    stem, *places = [name] if name in named else re.split(r"\[(\d+)](?=(?:\[\d+])*$)", name)
    try:
        return functools.reduce(lambda v, at: v[:, int(at)], places[::2], named[stem]).reshape(len(named[stem]))
    except (LookupError, ValueError):
        raise InputError(f"a row has no {name!r}, which the training data has; give null for a missing value") from None


def _features(columns: Sequence[Array] | Array, header: tuple[str, ...], schema: InputSchema) -> Array:
    from psserver.data.tables import reading

    _check_count(len(columns[0]), schema)
    return reading.of_columns(columns, header, schema)


def _decoded(picture: object, schema: InputSchema) -> Array:
    try:
        content = base64.b64decode(picture, validate=True) if isinstance(picture, str) else picture
    except ValueError:
        content = None
    if not isinstance(content, bytes):
        raise InputError("a picture is its file's bytes, in base64 where they must be text, or an array of pixels")
    return pictures.pixels(File(Path("the input"), (), memoryview(content)), schema)


def _resized(values: Array, schema: InputSchema) -> Array:
    is_one = values.ndim == 2 or (values.ndim == 3 and values.shape[-1] in (1, 3, 4))
    batch, top = values[None] if is_one else values, (1 << schema.pixel_bits) - 1
    batch = batch[..., 0] if batch.shape[3:] == (1,) else batch
    is_picture = batch.ndim == 3 or (batch.shape[3:] in ((3,), (4,)) and schema.pixel_bits == 8)
    if not (is_picture and batch.size and 0 <= batch.min() <= batch.max() <= top):
        raise InputError(
            f"the input has shape {values.shape}, expected pictures such as {schema.shape}, from 0 to {top}"
        )
    _check_count(len(batch), schema)
    return np.stack(
        [pictures.conformed(Image.fromarray(each), schema) for each in batch.astype(f"uint{schema.pixel_bits}")]
    )


def _conformed(values: Array, spec: Spec) -> Array:
    if spec.shape is not None:
        values = _shaped(values, spec.shape)
    _check_count(len(values) if values.ndim else 0)
    if (values.dtype == object) != (spec.dtype == TEXT) or not values.size:
        raise InputError(f"the input {spec.name!r} must hold {'text' if spec.dtype == TEXT else 'numbers'}")
    if spec.dtype == TEXT:
        if not all(isinstance(each, str | bytes) for each in values.flat):
            raise InputError(f"the input {spec.name!r} must hold only text")
        encoded = [v.encode(errors="replace") if isinstance(v, str) else v for v in values.flat]
        return np.array(encoded, object).reshape(values.shape)
    squares = np.vdot(values, values) if values.dtype.kind == "f" else math.inf
    if spec.dtype == "float32" and float(squares) < _FLOAT32_SQUARED:
        return values.astype(np.float32, copy=False)
    if values.dtype == spec.dtype:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(spec.dtype)
    if (changed := np.isfinite(cast) != np.isfinite(values) if cast.dtype.kind == "f" else cast != values).any():
        worst = values.flat[np.argmax(changed)]
        raise InputError(f"the input holds {worst:.6g}, which does not fit the model's {spec.dtype}")
    return cast


def _shaped(values: Array, shape: tuple[int | None, ...]) -> Array:
    """Shapes values as a batch. A single sample may come without that axis."""
    if values.shape[1:] == shape and values.ndim:
        return values
    for batch in (values, values[None])[not values.ndim :]:
        if None not in shape and fits(batch.shape[1:], fixed := tuple(size or 0 for size in shape)):
            return batch.reshape(len(batch), *fixed)
        if batch.ndim == len(shape) + 1 and all(
            size in (None, own) for size, own in zip(shape, batch.shape[1:], strict=True)
        ):
            return batch
    raise InputError(f"the input has shape {values.shape}, expected samples of shape {shape}")
