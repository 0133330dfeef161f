"""Tensors to and from JSON."""

import array
import base64
import codecs
import contextlib
import functools
import operator
from typing import Any

import jiter
import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.tensors.layout import Array

_RAGGED = "its rows differ in length"


def parse(body: bytes) -> dict[str, Any]:
    if 4 * len(body) > limits.HTTP_VALUES:  # no byte counts for more
        _check_size(body)
    try:
        document = jiter.from_json(body.removeprefix(codecs.BOM_UTF8), cache_mode="keys")
    except ValueError as error:
        raise InputError(f"the body is not JSON: {str(error)[:200]}") from None
    if not isinstance(document, dict):
        raise InputError("the body must be a JSON object")
    return document


def _check_size(body: bytes) -> None:
    """Bounds the memory that parsing will take, in units of one number's 50 bytes.

    Each value but the outermost follows a comma or an opening bracket.
    """
    count = body.count(b",") + body.count(b'"') // 2 + 2 * body.count(b"[") + 4 * body.count(b"{")
    if count > (limit := max(limits.HTTP_VALUES, len(body) // limits.HTTP_BYTES_A_VALUE)):
        raise InputError(
            f"the body has {count:,} values, with a string or a list as two and an object as four, "
            f"and for its size the limit is {limit:,}; send fewer samples, or binary tensors",
            idl.ErrorCode.LIMIT,
        )


def check_inputs(count: int) -> None:
    """Refuses too many names, as each one's array takes the memory of a dozen values."""
    if count > limits.TENSORS:
        message = f"the body names {count:,} inputs, and the limit is {limits.TENSORS:,}; send each row as a list"
        raise InputError(message, idl.ErrorCode.LIMIT)


def is_bytes(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == {"b64"}


def _leaf(value: Any) -> Any:
    if is_bytes(value):
        return base64.b64decode(value["b64"], validate=True)
    if isinstance(value, dict | list):
        raise ValueError("an object stands where a value should" if isinstance(value, dict) else _RAGGED)
    return value


def _flattened(value: Any) -> tuple[list[Any], list[int]]:
    """Finds the elements and the shape of nested lists, in a fraction of the time and memory that NumPy takes."""
    level, shape = [value], []
    while level and isinstance(level[0], list):
        try:
            (size,) = set(map(list.__len__, level))
        except (TypeError, ValueError):
            raise ValueError(_RAGGED) from None
        level = level[0] if len(level) == 1 else functools.reduce(operator.iconcat, level, [])
        shape.append(size)
    return level, shape


def _vector(elements: list[Any]) -> Array:
    try:
        numbers = np.frombuffer(array.array("d", elements))
    except TypeError:
        return np.fromiter(map(_leaf, elements), object, len(elements))
    is_long = np.vdot(numbers, numbers) >= 2.0**106 and np.abs(numbers).max() <= 1 << 63  # float64 may round integers
    return exact if is_long and (exact := np.array(elements)).dtype != object else numbers


def to_array(name: str, value: Any) -> Array:
    """Makes an array of numbers, or else of objects: text, bytes, and None for a missing cell."""
    try:
        elements, shape = _flattened(value)
        return _vector(elements).reshape(shape)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"the input {name!r} is no tensor: {str(error)[:200]}") from None


def repeated(name: str, value: Any, count: int) -> Array:
    """Makes a batch in which each of `count` samples has the same value."""
    one = to_array(name, [value])
    texts = sum(len(each) for each in one.flat if isinstance(each, str | bytes)) if one.dtype == object else 0
    if (size := count * (one.nbytes + texts)) > limits.PREDICT_BYTES:
        message = f"{name!r} for all {count:,} examples has {size:,} bytes, and the limit is {limits.PREDICT_BYTES:,}"
        raise InputError(f"{message}; send fewer", idl.ErrorCode.LIMIT)
    return one.repeat(count, axis=0)


def to_json(values: Array, *, is_binary: bool = False) -> Any:
    """Makes nested lists. Strings are text if they can be, and are not said to be binary."""

    def leaf(value: bytes) -> Any:
        with contextlib.suppress(UnicodeDecodeError):
            if not is_binary:
                return value.decode()
        return {"b64": base64.b64encode(value).decode()}

    return (np.asarray(np.frompyfunc(leaf, 1, 1)(values), object) if values.dtype == object else values).tolist()
