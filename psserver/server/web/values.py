"""Tensors to and from JSON."""

import base64
import binascii
import contextlib
import json
from typing import Any

import numpy as np

from psserver.errors import InputError
from psserver.tensors.layout import Array


def parse(body: bytes) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except (ValueError, RecursionError) as error:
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


def to_array(name: str, value: Any) -> Array:
    """Numbers, or else objects: text, bytes, and None for a missing cell."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    try:
        # NumPy would give each of many strings the room of the longest, so numbers are asked for by name.
        if isinstance(first, int | float):
            with contextlib.suppress(TypeError, ValueError):
                if np.abs(numbers := np.array(value, np.float64)).max() < 1 << 53:  # None has become NaN, and fails
                    return numbers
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
