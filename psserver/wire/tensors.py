"""Named tensors as bytes, as Thrift's `infer` and the Open Inference Protocol both carry them.

Numbers are little-endian, in C order. Each element of a BYTES tensor follows its length, a u32.
"""

import math
import struct
from collections.abc import Mapping, Sequence

import numpy as np

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array

DTYPES = {
    "BOOL": "bool",
    **{f"{kind.upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BYTES": "object",
}
DATATYPES = {dtype: datatype for datatype, dtype in DTYPES.items()} | {"string": "BYTES"}

_LENGTH = struct.Struct("<I")


def check(name: object, shape: object, datatype: object) -> int:
    """The number of its elements."""
    if not isinstance(datatype, str) or datatype not in (*DTYPES, "BF16"):
        raise InputError(f"the input {name!r} has the datatype {datatype!r}, expected one of {', '.join(DTYPES)}")
    sound = isinstance(shape, list) and all(type(size) is int and 0 <= size < 1 << 31 for size in shape)
    if not isinstance(name, str) or not sound or not isinstance(shape, list) or len(shape) > limits.DIMENSIONS:
        raise InputError(f"the input {name!r} needs a name, and a shape of at most {limits.DIMENSIONS} sizes")
    if not 0 < math.prod(shape) <= limits.PREDICT_BYTES:
        raise InputError(f"the input {name!r} has shape {shape}, expected 1 to {limits.PREDICT_BYTES:,} values")
    return int(math.prod(shape))


def decode(name: str, shape: list[int], datatype: str, data: memoryview) -> Array:
    count = check(name, shape, datatype)
    if datatype == "BYTES":
        return _elements(name, count, data).reshape(shape)
    dtype = np.dtype(DTYPES.get(datatype, "uint16"))
    if len(data) != count * dtype.itemsize:
        raise InputError(
            f"the input {name!r} has {len(data):,} bytes, expected {count * dtype.itemsize:,} for its shape"
        )
    values = np.frombuffer(data, dtype).reshape(shape)
    return (values.astype(np.uint32) << 16).view(np.float32) if datatype == "BF16" else values


def _elements(name: str, count: int, data: memoryview) -> Array:
    elements, at = list[bytes](), 0
    while len(elements) < min(count, limits.PREDICT_TEXTS) and at + _LENGTH.size <= len(data):
        start = at + _LENGTH.size
        at = start + _LENGTH.unpack_from(data, at)[0]
        elements.append(bytes(data[start:at]))
    if len(elements) != count or at != len(data):
        raise InputError(
            f"the input {name!r} does not hold {count:,} strings, or they are over {limits.PREDICT_TEXTS:,}"
        )
    return np.array(elements, object)


def encode(values: Array) -> memoryview:
    if values.dtype != object:
        return bytes_of(values)
    elements = (each if isinstance(each, bytes) else str("" if each is None else each).encode() for each in values.flat)
    return memoryview(b"".join(_LENGTH.pack(len(each)) + each for each in elements))


def pack(named: Mapping[str, Array]) -> tuple[list[idl.Values], list[memoryview]]:
    chunks = list(map(encode, named.values()))
    described = [
        idl.Values(name=name, shape=list(values.shape), datatype=DATATYPES[values.dtype.name], size=len(chunk))
        for (name, values), chunk in zip(named.items(), chunks, strict=True)
    ]
    return described, chunks


def unpack(described: Sequence[idl.Values], data: Array) -> dict[str, Array]:
    if any(each.size < 0 for each in described) or sum(each.size for each in described) != len(data):
        raise InputError(f"the tensors' sizes do not add up to their {len(data):,} bytes")
    named, rest = {}, data.data
    for each in described:
        named[each.name], rest = decode(each.name, each.shape, each.datatype, rest[: each.size]), rest[each.size :]
    return named
