"""The Python objects that a model, its data and its callbacks can reach, each by a path that every copy can follow.

It goes through attributes, containers, closures and the globals that the user's own functions name.
"""

import argparse
import dis
import functools
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import keras
import numpy as np

from psserver.client import randomness
from psserver.config.usercode import is_own_file
from psserver.keras.variables import is_foreign

Key = str | int
Path = tuple[Key, ...]

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic, PurePath)
CONTAINERS = (list, tuple, set, frozenset, deque, dict)

_DEEPEST, _MOST_NODES, _SAMPLED = 40, 100_000, 32
_OPAQUE = {"psserver", "tensorflow", "jax", "jaxlib", "numpy", "pandas", "scipy", "matplotlib", "h5py", "PIL", "tqdm"}
PLAIN_OBJECTS = (types.SimpleNamespace, argparse.Namespace)
# Of a library's private attributes, these lead to the user's objects or hold the user's settings.
_PRIVATE = {
    *("_layers", "_metrics", "_trainable", "_trainable_variables", "_non_trainable_variables", "_learning_rate"),
    *("_compile_config", "_fn_kwargs", "_input_dataset", "_datasets", "_data_inputs"),
    *("_dataset_to_concatenate", "_map_func", "_predicate", "_func", "_generator"),
}
# These change as Keras runs the model, and are each process's own.
_BOOKKEEPING = {
    *("history", "stop_evaluating", "stop_predicting", "test_function", "predict_function", "built", "compiled"),
    *("training", "input_spec", "torch_params", "params", "ddp_model"),
}


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or (
        type(value).__module__.partition(".")[0] in ("tensorflow", "torch", "jax", "jaxlib")
        and hasattr(value, "__array__")
        and not is_foreign(value)
    )


def is_variable(value: object) -> bool:
    return isinstance(value, keras.Variable) or is_foreign(value)


def is_data(value: object, depth: int = 0) -> bool:
    """Says whether a value is a number, a text, an array, or a container that starts with only such."""
    if isinstance(value, SCALARS) or is_tensor(value):
        return True
    if not isinstance(value, CONTAINERS) or depth > _DEEPEST:
        return False
    items = value.values() if isinstance(value, dict) else value
    return all(is_data(item, depth + 1) for item, _ in zip(items, range(_SAMPLED), strict=False))


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[frozenset[str], tuple[str, ...]]:
    """Gives all names that some code uses, and those of them that are globals."""
    names = set(code.co_names)
    used = [each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "STORE_GLOBAL")]
    for inner in (constant for constant in code.co_consts if isinstance(constant, types.CodeType)):
        names |= names_in(inner)[0]
        used += names_in(inner)[1]
    return frozenset(names), tuple(dict.fromkeys(used))


def own_names(kind: Any) -> frozenset[str] | None:
    """Gives the names that the user's own methods of a class use. None for a class of a library."""
    return _own_names(kind)


@functools.lru_cache(maxsize=4096)
def _own_names(kind: type) -> frozenset[str] | None:
    own = [base for base in kind.__mro__ if _is_own_class(base)]
    functions = (function for base in own for member in vars(base).values() for function in _functions_in(member))
    return frozenset().union(*(names_in(function.__code__)[0] for function in functions)) if own else None


def _functions_in(member: object) -> list[types.FunctionType]:
    parts = (member, *(getattr(member, name, None) for name in ("fget", "fset", "__func__", "python_function")))
    return [part for part in parts if isinstance(part, types.FunctionType)]


def _is_own_class(kind: type) -> bool:
    return kind.__module__ == "__main__" or is_own_file(getattr(sys.modules.get(kind.__module__), "__file__", None))


def _globals(code: types.CodeType, scope: dict[str, Any]) -> dict[Key, Any]:
    names = names_in(code)[1] if is_own_file(code.co_filename) else ()
    return {f"global {name}": scope[name] for name in names if name in scope}


def members(owner: Any) -> Mapping[Key, Any]:
    """Lists what an object holds. `put` changes one of them."""
    if isinstance(owner, dict):
        return {key: value for key, value in owner.items() if isinstance(key, Key)}
    if isinstance(owner, list | tuple | deque):
        return dict(enumerate(owner))
    if is_variable(owner):
        return {"trainable": owner.trainable} if isinstance(owner, keras.Variable) else {}
    if isinstance(owner, types.FunctionType):
        cells = zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)
        held: dict[Key, Any] = {f"cell {name}": cell.cell_contents for name, cell in cells if cell != types.CellType()}
        return held | _globals(owner.__code__, owner.__globals__) | {"__defaults__": owner.__defaults__}
    if isinstance(owner, types.GeneratorType):  # its own numbers move as it is read
        frame = owner.gi_frame
        local = (
            {} if frame is None else {f"local {k}": v for k, v in frame.f_locals.items() if not isinstance(v, SCALARS)}
        )
        return {} if frame is None else _globals(owner.gi_code, frame.f_globals) | local
    if isinstance(owner, types.MethodType | functools.partial | property | staticmethod | classmethod):
        names = ("__self__", "__func__", "func", "args", "keywords", "fget")
        return {name: getattr(owner, name) for name in names if hasattr(owner, name)}
    if isinstance(owner, type | types.ModuleType):
        is_own = _is_own_class(owner) if isinstance(owner, type) else is_own_file(vars(owner).get("__file__"))
        hooks = ("__call__", "__getitem__", "__iter__", "__next__", "__len__")
        held = (
            {k: v for k, v in vars(owner).items() if k in hooks or not k.startswith(("__", "_abc_"))} if is_own else {}
        )
        return held | ({"__bases__": owner.__bases__} if is_own and isinstance(owner, type) else {})
    return _attributes(owner)


def _attributes(owner: Any) -> Mapping[Key, Any]:
    kind = type(owner)
    if not hasattr(owner, "__dict__") or randomness.is_generator(owner):
        return {}
    if (names := own_names(kind)) is None:
        if hasattr(kind, "python_function"):
            return {"python_function": owner.python_function}
        package = kind.__module__.partition(".")[0]
        is_open = isinstance(owner, PLAIN_OBJECTS) or kind.__module__.startswith("tensorflow.python.data.ops")
        if not is_open and (package in _OPAQUE or package in sys.stdlib_module_names):
            return {}
    skipped = (
        _BOOKKEEPING
        if isinstance(owner, keras.Layer) or "_buffers" in vars(owner)
        else ("params",) * isinstance(owner, keras.callbacks.Callback)
    )
    wanted = _PRIVATE if names is None else _PRIVATE | names
    is_callback = isinstance(owner, keras.callbacks.Callback)
    held: dict[Key, Any] = {
        name: value
        for name, value in (*vars(owner).items(), *_in_torch_module(owner))
        if name not in skipped and name != "_model" and (is_callback or name in wanted or not name.startswith("_"))
    }
    return held if names is None else held | {"__class__": kind}


def _in_torch_module(owner: Any) -> list[tuple[str, Any]]:
    """Lists the attributes that PyTorch keeps apart from the others."""
    kept = ("_modules", "_parameters") if "_buffers" in vars(owner) else ()
    return [item for name in kept for item in vars(owner)[name].items()]


def put(owner: Any, key: Key, value: Any) -> None:
    if isinstance(owner, dict | list | deque):
        owner[key] = value  # type: ignore[index]
        return
    kind, _, name = str(key).partition(" ")
    if kind == "cell" and name:
        owner.__closure__[owner.__code__.co_freevars.index(name)].cell_contents = value
    elif kind == "global" and name:
        (owner.gi_frame.f_globals if hasattr(owner, "gi_frame") else owner.__globals__)[name] = value
    elif key == "_learning_rate":  # whose setter stops tracking the variable that a schedule replaces
        owner.learning_rate = value
    elif not (kind == "local" and name):
        setattr(owner, str(key), value)


def resolve(roots: Mapping[Key, Any], path: Path) -> Any:
    return functools.reduce(lambda owner, key: members(owner)[key], path[1:], roots[path[0]])


def walk(roots: Mapping[Key, Any], seen: set[int] | None = None) -> Iterator[tuple[Path, Any]]:
    """Gives each object that is no data once, by a shortest path from the first root that reaches it."""
    seen = set() if seen is None else seen
    for name, root in roots.items():
        waiting: deque[tuple[Path, Any]] = deque([((name,), root)])
        while waiting and len(seen) < _MOST_NODES:
            path, owner = waiting.popleft()
            if id(owner) not in seen and len(path) <= _DEEPEST and not is_data(owner):
                seen.add(id(owner))
                yield path, owner
                waiting.extend(
                    ((*path, key), value) for key, value in members(owner).items() if key != "train_function"
                )


def describe(path: Path) -> str:
    """Writes a path much as the user would."""
    words = [str(key).rpartition(" ")[2].lstrip("_") for key in path[1:] if key not in ("__class__", "__func__")]
    return ".".join([str(path[0]).partition(" ")[0], *words])
