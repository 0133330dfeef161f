"""Python values as JSON, for another copy of the script. Nothing in it is code."""

import base64
import json
from collections import deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from psserver.tensors import buffers
from psserver.tensors.layout import Array

TAG = "$"
_INLINE_BYTES = 1 << 15  # more than this goes as an attachment
_PLAIN = {type(None), bool, int, float, str}
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset, "deque": deque}


class Unsendable(Exception):
    """No other copy could be given this value. Its text says what the value is."""


def _are_plain(items: list[Any]) -> bool:
    return set(map(type, items)) <= _PLAIN


class Encoder:
    """A subclass adds a framework's tensors and objects."""

    def __init__(self, *, attaches: bool = False, copies: bool = True) -> None:
        """Unless it `copies`, its attachments share the memory of the values."""
        self._attaches, self._copies = attaches, copies
        self.attachments: dict[str, Array] = {}

    def whole(self, value: Any) -> Any:
        """Encodes a value, as an attachment if its text is long."""
        encoded = self.encode(value)
        if self._attaches and isinstance(encoded, list | dict) and len(text := json.dumps(encoded)) > _INLINE_BYTES:
            return {TAG: "json", **self._bytes(np.frombuffer(text.encode(), np.uint8))}
        return encoded

    def _bytes(self, data: Array) -> dict[str, str]:
        if not self._attaches or data.nbytes <= _INLINE_BYTES:
            return {"base64": base64.b64encode(buffers.bytes_of(data)).decode()}
        self.attachments[name := buffers.digest(data)] = np.array(buffers.bytes_of(data), copy=self._copies)
        return {"attachment": name}

    def encode(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, np.generic | np.ndarray):
            return self._array(np.asarray(value), "scalar" if isinstance(value, np.generic) else "array")
        if isinstance(value, bytes):
            return {TAG: "bytes", **self._bytes(np.frombuffer(value, np.uint8))}
        if isinstance(value, PurePath):
            return {TAG: "path", "text": str(value)}
        if isinstance(value, dict):
            if all(type(key) is str for key in value) and TAG not in value:
                return {key: self.encode(item) for key, item in value.items()}
            return {TAG: "dict", "items": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        if isinstance(value, list):
            return list(value) if _are_plain(value) else list(map(self.encode, value))
        for name, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                return {TAG: name, "items": self.encode(list(value))}
        return self._object(value)

    def _array(self, array: Array, kind: str) -> dict[str, Any]:
        if array.dtype == object:
            return {TAG: "objects", "items": self.encode(array.tolist())}
        dtype = array.dtype.str if array.dtype.kind in "USM" else array.dtype.name
        return {TAG: kind, "dtype": dtype, "shape": array.shape, **self._bytes(array)}

    def _object(self, value: Any) -> dict[str, Any]:
        raise Unsendable(f"a new {type(value).__name__}")


class Decoder:
    def __init__(self, fetch: Callable[[str], Array | None] = lambda _: None) -> None:
        self._fetch = fetch

    def _bytes(self, value: dict[str, Any]) -> bytes | Array:
        if "base64" in value:
            return base64.b64decode(value["base64"])
        if (data := self._fetch(value["attachment"])) is None:
            raise LookupError("the ps no longer has a value that the chief sent")
        return data

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(value) if _are_plain(value) else list(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        if (tag := value.get(TAG)) is None:
            return {key: self.decode(item) for key, item in value.items()}
        if tag in ("scalar", "array"):
            return self._array(value)[()] if tag == "scalar" else self._array(value)
        if tag in (*_SEQUENCES, "dict"):
            return {**_SEQUENCES, "dict": dict}[tag](self.decode(value["items"]))
        readers: dict[str, Callable[[], Any]] = {
            "json": lambda: self.decode(json.loads(bytes(self._bytes(value)))),
            "bytes": lambda: bytes(self._bytes(value)),
            "path": lambda: Path(value["text"]),
            "objects": lambda: np.array(self.decode(value["items"]), object),
        }
        return readers[tag]() if tag in readers else self._object(tag, value)

    def _array(self, value: dict[str, Any]) -> Array:
        return np.frombuffer(self._bytes(value), value["dtype"]).reshape(value["shape"]).copy()

    def _object(self, tag: str, value: dict[str, Any]) -> Any:
        raise LookupError(f"the chief sent a value of another framework, tagged {tag!r}")
