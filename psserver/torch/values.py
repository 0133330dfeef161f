"""PyTorch's tensors as JSON, and the part of an object's state that another copy can take over."""

import contextlib
import numbers
from collections import deque
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from psserver.client import values

_MOST_ITEMS = 100_000  # of a container that is a loop's state, and not its data


class Encoder(values.Encoder):
    def _object(self, value: Any) -> dict[str, Any]:
        if not isinstance(value, torch.Tensor):
            return super()._object(value)
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        kind = {"torch": str(value.dtype).removeprefix("torch."), "size": list(value.shape)}
        return self._array(data, "tensor") | kind | {"is_placed": value.device.type != "cpu"}


class Decoder(values.Decoder):
    device: Any = "cpu"  # for the tensors that the sender had on its accelerator

    def _object(self, tag: str, value: dict[str, Any]) -> Any:
        tensor = torch.empty(value["size"], dtype=getattr(torch, value["torch"]))
        tensor.reshape(-1).view(torch.uint8).copy_(torch.from_numpy(self._array(value)))
        return tensor.to(self.device) if value["is_placed"] else tensor


def is_number(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return not value.ndim
    return isinstance(value, numbers.Real | np.number) and not isinstance(value, bool)


def is_plain(value: object, depth: int = 0) -> bool:
    """Says whether a value is a number or a text, or a container of such. A batch is none."""
    if value is None or isinstance(value, bool | str | PurePath | np.bool_) or is_number(value):
        return True
    if not isinstance(value, list | tuple | dict | set | deque) or len(value) > _MOST_ITEMS or depth > 8:
        return False
    return all(is_plain(item, depth + 1) for item in (value.items() if isinstance(value, dict) else value))


def sendable(state: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the entries that hold code or objects, such as a scheduler's functions. Every copy has those."""
    kept = {}
    for name, value in state.items():
        with contextlib.suppress(values.Unsendable):
            kept[name] = Decoder().decode(Encoder().encode(value))
    return kept


def attributes_of(owner: Any) -> dict[str, Any]:
    """Lists an object's plain attributes, less a module's mode and its private ones, which are its library's."""
    is_module = isinstance(owner, torch.nn.Module)
    own = {k: v for k, v in vars(owner).items() if not (is_module and (k == "training" or k.startswith("_")))}
    return {name: value for name, value in own.items() if is_plain(value)}


def put_attributes(owner: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        if not refill(vars(owner).get(name), value):
            vars(owner)[name] = value


def refill(old: Any, new: Any) -> bool:
    """Gives a container new content, if it is one, since other names may refer to it."""
    if isinstance(old, dict | set) and isinstance(new, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, list | deque) and isinstance(new, list | deque):
        old.clear()
        old.extend(new)
    else:
        return False
    return True
