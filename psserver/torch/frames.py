"""Reads and sets the variables of the user's function while it waits for the next batch or epoch."""

import contextlib
import copy
import ctypes
import dis
import functools
import inspect
import sys
from collections.abc import Collection, Iterable, Mapping
from types import FrameType
from typing import Any

import torch

from psserver.config.usercode import is_own_file
from psserver.torch import schedules
from psserver.torch.tensors import fingerprint, tensors_beside
from psserver.torch.values import attributes_of, is_plain, put_attributes, refill, sendable

_LEAVING = ("POP_TOP", "POP_ITER", "END_FOR")


def looping() -> FrameType:
    """Finds the frame whose `for` loop has asked, through whatever wraps our iterator."""
    frame = sys._getframe(1)
    while frame.f_back and (frame.f_code.co_flags & inspect.CO_GENERATOR or not is_own_file(frame.f_code.co_filename)):
        if not frame.f_code.co_flags & inspect.CO_GENERATOR and _instruction(frame) == "FOR_ITER":
            break
        frame = frame.f_back
    return frame


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def has_left_by_choice(frame: FrameType, head: int) -> bool:
    """Tells a `break` or a `return` from an exception. A generator is closed alike by both, but only those pop it.

    `head` is the loop's first instruction, at which a wrapper such as `islice` ends it.
    """
    return _instruction(frame) in _LEAVING or frame.f_lasti == head


def read(frame: FrameType, expression: Any, **more: Any) -> Any:
    return eval(expression, frame.f_globals, {**frame.f_locals, **more} if more else frame.f_locals)


def existing(frame: FrameType, expressions: Iterable[str]) -> dict[str, Any]:
    """Reads those of these expressions that have a value by now."""
    values = {}
    for text in sorted(expressions):
        with contextlib.suppress(NameError, AttributeError, LookupError):
            values[text] = read(frame, compiled(text))
    return values


@functools.lru_cache(maxsize=1024)
def compiled(expression: str) -> Any:
    return compile(expression, "<loop>", "eval")


def assign(frame: FrameType, target: str, value: Any) -> None:
    code = frame.f_code
    if not target.isidentifier():
        exec(f"{target} = __value", frame.f_globals, {**frame.f_locals, "__value": value})
    elif target in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        frame.f_locals[target] = value
        if sys.version_info < (3, 13):  # from which on that writes through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
    else:
        frame.f_globals[target] = value


def is_users(value: object) -> bool:
    """Says whether an object is of one of the user's own classes, and has attributes."""
    module = type(value).__module__
    is_own = module == "__main__" or is_own_file(getattr(sys.modules.get(module), "__file__", None))
    return is_own and hasattr(value, "__dict__")


def _mark(kind: str, kept: Any) -> str:
    return repr(list(map(fingerprint, kept.values())) if kind == "module" else kept)


class Variables:
    """What a loop over epochs keeps from one to the next, such as its best score, for a copy that starts again."""

    def __init__(self, frame: FrameType, named: Collection[str], model: Any) -> None:
        """`named` are the variables that the loop's text has. Other functions may change a global number too."""
        self._frame, self._named, self._model = frame, named, model
        self._first = {name: _mark(*kept) for name, kept in self._all().items() if kept[0] not in ("weights", "model")}

    def _values(self) -> dict[str, Any]:
        scope = {**self._frame.f_globals, **self._frame.f_locals}
        return {k: v for k, v in scope.items() if k in self._named or (type(v) in (int, float, bool) and k[0] != "_")}

    def _all(self) -> dict[str, tuple[str, Any]]:
        return {name: kept for name, value in self._values().items() if (kept := self._kept(value)) is not None}

    def _is_weights(self, value: object) -> bool:
        return isinstance(value, dict) and bool(value) and value.keys() <= self._model.state_dict().keys()

    def _kept(self, value: Any) -> tuple[str, Any] | None:
        if is_plain(value):
            return "value", value
        if self._is_weights(value):
            return "weights", dict(value)
        if isinstance(value, torch.nn.Module):
            if not (own := tensors_beside(value, self._model)):
                return None
            is_copy = type(value) is type(self._model) and value.state_dict().keys() == self._model.state_dict().keys()
            return ("model", dict(value.state_dict())) if is_copy else ("module", own)
        if isinstance(value, torch.optim.lr_scheduler.LRScheduler):
            return "scheduler", schedules.state_of(value)
        if isinstance(value, torch.amp.GradScaler):
            return "state", sendable(value.state_dict())
        if isinstance(value, torch.utils.data.DataLoader):
            value = value.dataset
        if not is_users(value):
            return None
        weights = {name: dict(each) for name, each in vars(value).items() if self._is_weights(each)}
        own = attributes_of(value)
        if isinstance(value, torch.utils.data.Dataset):  # whose lists are data
            own = {name: each for name, each in own.items() if isinstance(each, int | float)}
        return "attributes", own | weights

    def holders(self) -> dict[str, Any]:
        return {k: v for k, v in self._values().items() if not (isinstance(v, torch.nn.Module) or self._is_weights(v))}

    def state(self) -> dict[str, Any]:
        """Gives those that have changed since the loop began."""
        return {
            name: kept
            for name, kept in self._all().items()
            if name not in self._first or _mark(*kept) != self._first[name]
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        values = self._values()
        for name, (kind, kept) in state.items():
            old = values.get(name)
            if kind == "model":
                own = old if isinstance(old, torch.nn.Module) and old is not self._model else copy.deepcopy(self._model)
                own.load_state_dict(kept)
                assign(self._frame, name, own)
            elif kind == "weights" or (kind == "value" and not refill(old, kept)):
                assign(self._frame, name, kept)
            elif old is None:  # the loop has yet to make it
                continue
            elif kind == "scheduler":
                schedules.restore(old, kept)
            elif kind == "module":
                old.load_state_dict(kept, strict=False)
            elif kind == "state":
                old.load_state_dict(kept)
            elif kind == "attributes":
                put_attributes(old.dataset if isinstance(old, torch.utils.data.DataLoader) else old, kept)
