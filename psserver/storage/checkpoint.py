"""The bytes of a checkpoint. docs/guarantees.md gives the format. Nothing in it is code."""

import itertools
import json
import math
import struct
from dataclasses import dataclass, field
from typing import BinaryIO, cast

import numpy as np
import xxhash

import idl
from idl.plain import from_plain
from psserver.errors import InputError, PSError
from psserver.storage.schema import Header
from psserver.tensors import spill
from psserver.tensors.buffers import bytes_of
from psserver.tensors.layout import Array, Layout, check_array_type

FORMAT = 3  # format 2 has no attachments, and format 1 no velocity or script's call either

_MAGIC = b"PSCHKPT\n"
_PREFIX = struct.Struct("<8sIQ")  # magic, format, length of the JSON header
_DIGEST_BYTES = 16
_STRIDE = 1 << 24


class Damaged(PSError):
    """These bytes are not a whole checkpoint."""


@dataclass
class Checkpoint:
    state: Header
    arrays: list[Array]  # the weights, and then the velocity and the slots
    attachments: dict[str, Array] = field(default_factory=dict)  # bytes, which follow them in the file
    logged_steps: int = 0  # by which the log has brought it forward since it was read

    @property
    def layout(self) -> Layout:
        return Layout.of(from_plain(idl.Tensor, tensor) for tensor in self.state["layout"])

    @property
    def weights(self) -> list[Array]:
        return self.arrays[: len(self.state["layout"])]

    @property
    def step(self) -> int:
        return self.state["coordinator"]["step"]

    @property
    def samples_applied(self) -> int:
        saved = self.state["coordinator"]
        return saved["cursor"] - sum(stop - start for start, stop in saved["unapplied"])

    def overflowed(self) -> str | None:
        """Names a tensor that holds NaN or Inf, if there is one."""
        for tensor, array in zip(self.layout, self.weights, strict=True):
            if array.dtype.kind == "f" and array.size and not np.isfinite([array.min(), array.max()]).all():
                return tensor.name
        return None


def write(checkpoint: Checkpoint, file: BinaryIO) -> None:
    arrays = [*checkpoint.arrays, *checkpoint.attachments.values()]
    types = [{"dtype": array.dtype.name, "shape": array.shape} for array in arrays]
    header = json.dumps({"state": checkpoint.state, "arrays": types, "attachments": [*checkpoint.attachments]}).encode()
    digest = xxhash.xxh3_128()
    prefix = np.frombuffer(_PREFIX.pack(_MAGIC, FORMAT, len(header)) + header, np.uint8)
    for block in itertools.chain(*map(spill.blocks, (prefix, *arrays))):
        digest.update(block)
        file.write(block)
    file.write(digest.digest())


def read(file: BinaryIO) -> Checkpoint:
    size = file.seek(0, 2) - _DIGEST_BYTES
    if size < _PREFIX.size:
        raise Damaged("it is cut short")
    # The checksum comes first, so that a damaged format number is not mistaken for a newer format.
    _verify(file, size)
    file.seek(0)
    magic, version, header_bytes = _PREFIX.unpack(file.read(_PREFIX.size))
    if magic != _MAGIC or header_bytes > size:
        raise Damaged("it is not a checkpoint")
    if not 1 <= version <= FORMAT:
        raise InputError(f"it has format {version}, and this psserver reads up to format {FORMAT}; upgrade psserver")
    try:
        header = json.loads(file.read(header_bytes))
        types = [(tuple(entry["shape"]), entry["dtype"]) for entry in header["arrays"]]
        for shape, dtype in types:
            check_array_type("an array", shape, dtype)
        if sum(math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in types) != size - file.tell():
            raise Damaged("its arrays do not fill it")
        arrays, names = [_read_array(file, *entry) for entry in types], header.get("attachments", ())
        count = len(arrays) - len(names)
        return Checkpoint(
            cast(Header, dict(header["state"])), arrays[:count], dict(zip(names, arrays[count:], strict=True))
        )
    except (InputError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise Damaged(f"its header is wrong ({type(error).__name__})") from None


def _verify(file: BinaryIO, size: int) -> None:
    file.seek(0)
    digest = xxhash.xxh3_128()
    for start in range(0, size, _STRIDE):
        digest.update(file.read(min(_STRIDE, size - start)))
    if file.read() != digest.digest():
        raise Damaged("its checksum does not match")


def _read_array(file: BinaryIO, shape: tuple[int, ...], dtype: str) -> Array:
    array = np.empty(shape, dtype)
    data = bytes_of(array)
    for start in range(0, len(data), _STRIDE):
        data[start : start + _STRIDE] = file.read(min(_STRIDE, len(data) - start))
    return array
