"""The tensors of a PyTorch model as the arrays of a layout. Only the thread that trains calls it."""

import json
import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

import idl
from psserver import limits
from psserver.errors import InputError
from psserver.tensors import spill
from psserver.tensors.layout import DTYPES, Array, Layout, Tensor

_STATISTICS = ("running_mean", "running_var")
_COMPILED = "_orig_mod."


class Place(NamedTuple):
    """Where a tensor is found. A module may replace a buffer at each step."""

    name: str
    owner: Any
    key: str

    @property
    def tensor(self) -> Any:
        return self.owner[self.key] if isinstance(self.owner, dict) else getattr(self.owner, self.key)

    @property
    def is_statistic(self) -> bool:
        return isinstance(self.owner, _NormBase) and self.key in _STATISTICS


def _places(model: Any, parameters: Sequence[Any]) -> list[Place]:
    """Lists what `state_dict` has, each storage once, and then the parameters that only an optimizer has."""
    found = []
    for prefix, module in model.named_modules():
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(module, "_fsdp_wrapped_module"):
            raise InputError(f"the model is a {type(module).__name__}; pass it unwrapped, with a worker for each GPU")
        kept = (key for key in module._buffers if key not in module._non_persistent_buffers_set)
        found += [Place(f"{prefix}.{key}".lstrip("."), module, key) for key in (*module._parameters, *kept)]
    found += [Place(f"parameter {number}", {"": each}, "") for number, each in enumerate(parameters)]
    places: dict[object, Place] = {}
    for place in (place for place in found if place.tensor is not None):
        tensor = place.tensor
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(f"{place.name} has no values yet; run one batch through the model before join")
        if type(tensor.data) is not torch.Tensor or tensor.layout != torch.strided or _dtype(tensor) not in DTYPES:
            kind = f"{type(tensor.data).__name__} of {tensor.dtype}, {tensor.layout}"
            raise InputError(f"{place.name} is a {kind}; rounds carry dense tensors of real numbers")
        storage = tensor.device, tensor.data_ptr() or id(tensor), tensor.shape, tensor.stride()
        places.setdefault(storage, place._replace(name=place.name.replace(_COMPILED, "")))
    return list(places.values())


def _dtype(tensor: Any) -> str:
    """Names the dtype in which the ps holds a tensor. A merge in 16 bits would lose its small changes."""
    name = str(tensor.dtype).removeprefix("torch.")
    return "float32" if tensor.is_floating_point() and name != "float64" else name


class Tensors:
    """Those that train on an accelerator cross together, through pinned memory, at most once between two steps."""

    def __init__(self, model: Any, optimizers: Sequence[Any]) -> None:
        self.model, self._optimizers = model, optimizers
        self.places = _places(model, self._parameters())
        if not self.places:
            raise InputError("the model has no parameters")
        self.shapes = [tuple(place.tensor.shape) for place in self.places]
        self._host: dict[int, Any] = {}  # for each tensor that trains, and that NumPy cannot view
        self._is_staged = False
        self._verified: dict[int, tuple[Array, Any]] = {}  # a frozen tensor's value, and its checksum then

    def _parameters(self) -> list[Any]:
        return [each for optimizer in self._optimizers for group in optimizer.param_groups for each in group["params"]]

    @property
    def device(self) -> Any:
        return self.places[0].tensor.device

    def layout(self) -> Layout:
        """Describes the tensors as they are now. One trains if an optimizer has it and it wants a gradient."""
        trained = {each.data_ptr() for each in self._parameters() if each.requires_grad and each.numel()}
        if len(now := _places(self.model, self._parameters())) != len(self.places) or any(
            new.tensor is not old.tensor for new, old in zip(now, self.places, strict=True)
        ):
            raise InputError("the loop has given the model other tensors; end job.epochs, and call join again")
        tensors = []
        for position, place in enumerate(self.places):
            role, blend = idl.Role.TRAINABLE if place.tensor.data_ptr() in trained else idl.Role.FROZEN, 1.0
            if place.is_statistic and place.owner.momentum != 0:
                role, blend = idl.Role.AVERAGED, place.owner.momentum or 0.1
            name = f"{position}:{place.name}"[: limits.NAME_CHARACTERS]
            tensors.append(Tensor(name, self.shapes[position], _dtype(place.tensor), role, blend))
        return Layout(tensors)

    def follow(self, layout: Layout) -> None:
        """Freezes and thaws what the chief has, and makes room on the host."""
        known = {id(each) for each in self._parameters()}
        for place, tensor in zip(self.places, layout, strict=True):
            if id(place.tensor) in known:
                place.tensor.requires_grad_(tensor.role == idl.Role.TRAINABLE and place.tensor.is_floating_point())
            elif tensor.role == idl.Role.TRAINABLE and tensor.nbytes and self.layout().difference(layout):
                raise InputError(f"the chief's optimizer has {place.name}, and this one's has not; add it before join")
        self._host, self._is_staged = {}, False
        for position in layout.trainable:
            if not _is_viewable(own := self.places[position].tensor):
                dtype = getattr(torch, layout[position].dtype)
                self._host[position] = torch.empty(own.shape, dtype=dtype, pin_memory=own.is_cuda)

    def touch(self) -> None:
        """Hears that the tensors may have changed."""
        self._is_staged = False

    def _tensor(self, position: int) -> Any:
        tensor = self.places[position].tensor
        if tuple(tensor.shape) != self.shapes[position]:
            raise InputError(f"{self.places[position].name} has changed its shape, which rounds cannot carry")
        return tensor.data

    def view(self, position: int) -> Array:
        """Gives a tensor's value, which may share its memory until the next step."""
        if position in self._host:
            if not self._is_staged:
                for each, host in self._host.items():
                    host.copy_(self._tensor(each), non_blocking=host.is_pinned())
                self._synchronize()
                self._is_staged = True
            return np.asarray(self._host[position].numpy())
        tensor = self._tensor(position)
        values = np.asarray(tensor.to("cpu", getattr(torch, _dtype(tensor))).numpy())
        if not self.places[position].tensor.requires_grad and values.dtype.kind == "f" and np.isinf(values).any():
            return values.clip(np.finfo(values.dtype).min, np.finfo(values.dtype).max)  # as in a mask; no ps takes Inf
        return values

    def _synchronize(self) -> None:
        for device in {self.places[position].tensor.device for position in self._host}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)

    def holds(self, position: int, array: Array) -> bool:
        """Says whether a tensor has this value, as nearly as its dtype allows."""
        tensor = self._tensor(position)
        # A frozen parameter is summed where it lies, which spares a large base the way to the host.
        is_base = isinstance(self.places[position].tensor, torch.nn.Parameter) and position not in self._host
        checksum = fingerprint(tensor) if is_base and not _is_viewable(tensor) else None
        if checksum is not None and position in self._verified:
            known, then = self._verified[position]
            if known is array and then == checksum:
                return True
        values = self.view(position)
        is_same = np.array_equal(values, array) or (
            tensor.dtype in (torch.bfloat16, torch.float16)
            and np.array_equal(values, torch.tensor(array).to(tensor.dtype).float().numpy())
        )
        if is_same and checksum is not None:
            self._verified[position] = array, checksum
        return is_same

    def read(self) -> list[Array]:
        return [np.asarray(self.view(position), order="C") for position in range(len(self.places))]

    def write(self, arrays: Mapping[int, Array]) -> None:
        for position, array in arrays.items():
            if _is_viewable(tensor := self._tensor(position)):
                tensor.numpy()[...] = array
            else:
                tensor.copy_(torch.tensor(array))
        self._is_staged &= not arrays.keys() & self._host.keys()

    def add(self, changes: Mapping[int, Array]) -> None:
        for position, change in changes.items():
            tensor = self._tensor(position)
            if (host := self._host.get(position)) is None:
                tensor.numpy()[...] += change
            else:
                host.numpy()[...] = change
                # Sixteen bits are rounded once, after the sum.
                tensor.copy_(tensor + host.to(tensor.device, non_blocking=host.is_pinned()))
        self._synchronize()
        self.touch()

    def saved(self) -> tuple[Array, list[range]]:
        """Makes a safetensors file of the `state_dict`, with a tied tensor under each of its names.

        Returns its bytes, and where the tensors lie in them.
        """
        import safetensors.torch

        state = {k: v for k, v in self.model.state_dict().items() if isinstance(v, torch.Tensor)}
        uses = Counter(each.untyped_storage().data_ptr() for each in state.values())
        own = {
            name.replace(_COMPILED, ""): each.to("cpu", copy=uses[each.untyped_storage().data_ptr()] > 1).contiguous()
            for name, each in state.items()
        }
        with tempfile.TemporaryDirectory(prefix="psserver-") as folder:
            safetensors.torch.save_file(own, path := Path(folder, "model"), {"format": "pt"})
            with path.open("r+b") as file:
                data = spill.mapped(file)
        first = 8 + int.from_bytes(data[:8], "little")  # after the header's length, and the header
        ends = (each["data_offsets"] for each in json.loads(bytes(data[8:first])).values() if "data_offsets" in each)
        return data, [range(first + start, first + stop) for start, stop in ends]


def _is_viewable(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu" and str(tensor.dtype) == f"torch.{_dtype(tensor)}")


def tensors_beside(module: Any, model: Any) -> dict[str, Any]:
    """Lists those of a module's tensors that the model does not have."""
    known = {id(each) for each in model.state_dict(keep_vars=True).values()}
    state = module.state_dict(keep_vars=True).items()
    return {name: each.detach() for name, each in state if isinstance(each, torch.Tensor) and id(each) not in known}


def fingerprint(tensor: Any) -> int:
    """Sums a tensor's bits, on its own device."""
    kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return int(tensor.detach().view(kind).sum())
