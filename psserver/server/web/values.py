"""Tensors to and from JSON."""

import array
import base64
import binascii
import codecs
import contextlib
import functools
import operator
from typing import Any

import jiter
import numpy as np

from psserver.errors import InputError
from psserver.tensors.layout import Array


def parse(body: bytes) -> dict[str, Any]:
    try:
        document = jiter.from_json(body.removeprefix(codecs.BOM_UTF8), cache_mode="keys")
    except ValueError as error:
        raise InputError(f"the body is not JSON: {str(error)[:200]}") from None
    if not isinstance(document, dict):
        raise InputError("the body must be a JSON object")
    return document


def is_bytes(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _leaves(value: Any) -> Any:
    if is_bytes(value):
        return base64.b64decode(value["b64"], validate=True)
    if isinstance(value, dict):
        raise ValueError("an object stands where a value should")
    return list(map(_leaves, value)) if isinstance(value, list) else value


def _plain_numbers(value: Any) -> Array:
    """Several times as fast as NumPy on a picture's many short lists. Raises for anything but finite, exact numbers."""
    level, shape = [value], []
    while isinstance(level[0], list):
        (size,) = set(map(list.__len__, level))
        level = level[0] if len(level) == 1 else functools.reduce(operator.iconcat, level, [])
        shape.append(size)
    numbers = np.frombuffer(array.array("d", level))
    if not np.vdot(numbers, numbers) < 2.0**106:
        raise ValueError
    return numbers.reshape(shape)


def to_array(name: str, value: Any) -> Array:
    """Numbers, or else objects: text, bytes, and None for a missing cell."""
    with contextlib.suppress(TypeError, ValueError, IndexError, OverflowError):
        return _plain_numbers(value)
    try:
        values = np.array(_leaves(value), object)
        if all(isinstance(each, int | float) for each in values.flat):
            return np.array(value) if values.size and np.abs(values).max() < 1 << 63 else values.astype(np.float64)
        if any(isinstance(each, list) for each in values.flat):
            raise ValueError("its rows differ in length")
    except (ValueError, TypeError, OverflowError, RecursionError, RuntimeError, binascii.Error) as error:
        raise InputError(f"the input {name!r} is no tensor: {str(error)[:200]}") from None
    return values


def to_json(values: Array) -> Any:
    def leaf(value: bytes) -> Any:
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"b64": base64.b64encode(value).decode()}

    return np.frompyfunc(leaf, 1, 1)(values).tolist() if values.dtype == object else values.tolist()
