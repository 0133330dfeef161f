"""Reads CIFAR-10's batches, in their python and binary forms. No class that a pickle names is ever imported."""

import pickle
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from psserver.data.files import File, reading
from psserver.data.formats import idx
from psserver.data.samples import Samples
from psserver.errors import InputError
from psserver.tensors.layout import Array

CLASSES = np.array(["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"])
_PIXELS = 3 * 32 * 32
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


def recognises(file: File, head: bytes) -> bool:
    if _PICKLE.match(head):
        return b"label_names" not in head and b"num_cases_per_batch" not in head  # batches.meta has no samples
    named = "_batch" in file.name or (file.name.endswith(".bin") and not idx.recognises(file, head))
    # A label of 9 is a tab, with which text may begin too.
    return named and len(head) > _PIXELS and (head[0] < 9 or (head[0] == 9 and not head.isascii()))


class _Recorded:
    """Stands in for a NumPy array or dtype, and keeps what it would have been made from."""

    def __init__(self, *arguments: Any) -> None:
        self.made_from = arguments

    def __setstate__(self, state: Any) -> None:
        self.made_from += tuple(state)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype"):
            return _Recorded
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _from_pickle(file: File) -> tuple[Array, Array]:
    # A damaged pickle can raise almost anything.
    with file.open() as stream, reading(f"{file} as a CIFAR-10 batch", Exception):
        batch = _Unpickler(stream, encoding="bytes").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        if not batch.keys() >= {"data", "labels"}:
            raise ValueError("it needs both 'data' and 'labels'")
        parts, labels = batch["data"].made_from, np.array(batch["labels"], np.int64).reshape(-1)
        pixels = max((part for part in parts if isinstance(part, bytes | bytearray)), key=len)
        order: Any = "F" if any(part is True or part == "F" for part in parts) else "C"
        return np.frombuffer(pixels, np.uint8).reshape(len(labels), _PIXELS, order=order), labels


def _batch(file: File) -> Samples:
    if _PICKLE.match(file.read(2)):
        pixels, labels = _from_pickle(file)
    elif len(data := file.whole()) % (1 + _PIXELS):
        raise InputError(f"{file} has {len(data):,} bytes, expected CIFAR-10 records of {1 + _PIXELS:,} each")
    else:
        pixels, labels = data.reshape(-1, 1 + _PIXELS)[:, 1:], data[:: 1 + _PIXELS]
    if len(wrong := np.flatnonzero((labels < 0) | (labels >= len(CLASSES)))):
        raise InputError(f"{file} record {wrong[0]}: the label is {labels[wrong[0]]}, expected 0 to 9")
    return Samples(np.ascontiguousarray(pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), CLASSES[labels])


def read(files: Sequence[File], schema: object) -> Samples:
    return Samples.joined((file, _batch(file)) for file in files)


def inputs(file: File, schema: object) -> Any:
    return _batch(file).x
