"""What the chief's callbacks have changed since a call of `fit` began, and how another copy makes the same changes.

Each entry holds a new value and not a difference, so a copy that joins late or starts again needs only the last list.
"""

import contextlib
import copy
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from inspect import isfunction
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import numpy as np

from psserver.client import randomness
from psserver.client.values import Unsendable
from psserver.errors import InputError
from psserver.keras.fitting import graph
from psserver.keras.fitting.graph import Path
from psserver.keras.fitting.values import Decoder, Encoder
from psserver.keras.fitting.watch import VALUE, Change, Watch, is_long_list
from psserver.limits import MIB
from psserver.tensors.layout import Array

# Their attributes describe an open file, a bar or the history, which has a place of its own.
_STATELESS = ("CSVLogger", "ProgbarLogger", "TensorBoard", "History", "OrbaxCheckpoint", "RemoteMonitor")
_TRAINING = ("model", "data")
_COPIED_VALUES = 1 << 13  # up to which the first value of an array or a list is kept
_COPIED_DATA_BYTES = 256 * MIB


class Entry(NamedTuple):
    serial: str
    value: Any  # encoded
    is_in_place: bool
    attachments: list[str]


def outdates_trace(path: Path) -> bool:
    return path[0] == "model" and path[-1] not in ("stop_training", VALUE)


def keyed(callbacks: Sequence[Any]) -> dict[graph.Key, Any]:
    """Names callbacks by their class, so that a script may give the chief some of its own."""
    named: dict[graph.Key, Any] = {}
    for callback in callbacks:
        if not isinstance(callback, tuple(getattr(keras.callbacks, name, ()) for name in _STATELESS)):
            name = type(callback).__name__
            named[f"{name} {sum(str(key).startswith(f'{name} ') for key in named)}"] = callback
    return named


class Changes:
    def __init__(self, model: Any, data: Sequence[Any], callbacks: Sequence[Any]) -> None:
        """`data` is `fit`'s x, y and sample_weight. A callback may write to an array of them."""
        parts = {f"part{place}": part for place, part in enumerate(keras.tree.flatten(list(data)))}
        self.roots = {"model": model, "data": SimpleNamespace(**parts), **keyed(callbacks)}
        self._objects = dict(graph.walk(self.roots))  # as the call began
        self._paths = {id(owner): path for path, owner in self._objects.items()}
        self.has_own_data, self._samples = False, self._lists_of_samples()
        self._entries: dict[Path, Entry] = {}
        self._attachments: dict[str, Array] = {}
        self._first = {
            (*path, key): (value, _copy(value) if key == VALUE or _is_small(value) else value)
            for path, owner in self._objects.items()
            if path[0] != "model" or not isinstance(owner, keras.Variable) or owner.name == "learning_rate"
            for key, value in {**graph.members(owner), **_own_value(owner)}.items()
        }

    def _lists_of_samples(self) -> dict[int, Any]:
        """Finds the data's long lists that no callback reaches, by id. Reading them would outlast a short epoch."""
        held = (value for _, owner in self.reached(["data"]) for value in graph.members(owner).values())
        lists = {id(value): value for value in held if is_long_list(value)}
        for _, owner in graph.walk({key: root for key, root in self.roots.items() if key != "data"}) if lists else ():
            for value in graph.members(owner).values():
                lists.pop(id(value), None)
        return lists

    def reached(self, roots: Collection[graph.Key] = _TRAINING) -> list[tuple[Path, Any]]:
        """Lists the objects that these roots reached as the call began."""
        return [(path, owner) for path, owner in self._objects.items() if path[0] in roots]

    def generators(self, root: graph.Key) -> dict[str, Any]:
        return {str(path): owner for path, owner in self.reached([root]) if randomness.is_generator(owner)}

    def watch(self, carried: Collection[int], *, quick: bool) -> Watch:
        """Begins to watch all that the model and the data reach."""
        has_callbacks = len(self.roots) > len(_TRAINING)
        reached = graph.walk({key: self.roots[key] for key in _TRAINING if has_callbacks}, set(self._samples))
        return Watch(reached, carried, self._samples, quick=quick)

    def watch_data(self) -> Watch:
        """Begins to watch all that the data reaches, which may be the model."""
        reached = graph.walk({"data": self.roots["data"]}, set(self._samples))
        return Watch(reached, (), self._samples, quick=len(self.roots) == len(_TRAINING))

    def watch_callbacks(self, carried: Collection[int]) -> Watch:
        """Begins to watch what only the callbacks reach."""
        reached = graph.walk(self.roots, set(self._samples)) if len(self.roots) > len(_TRAINING) else ()
        # A callback that the data refers to counts as its own, too.
        own = (node for node in reached if node[0][0] not in _TRAINING or isinstance(node[1], keras.callbacks.Callback))
        return Watch(own, carried, quick=False)

    def names_in_callbacks(self) -> set[graph.Key]:
        """Lists the members that the callbacks' own code could change."""
        functions = (owner for _, owner in self.reached(self.roots.keys() - set(_TRAINING)) if isfunction(owner))
        names = {name for each in functions for name in (*graph.names_in(each.__code__)[0], *each.__code__.co_freevars)}
        return {f"{kind}{name}" for name in names for kind in ("", "global ", "cell ")}

    # For the chief

    def record(self, changes: Iterable[Change], *, must_send: bool, attaches: bool = True) -> None:
        """Takes in what the callbacks have changed."""
        changes = list(changes)
        compiled = [change.path[:-1] for change in changes if change.path[-1] == "_compile_config"]
        for path, value, is_in_place, is_new in sorted(changes, key=lambda each: each.path[-1] != "_compile_config"):
            if path[-1] == "best_weights" or (path[:-1] in compiled and path[-1] == "optimizer"):
                continue  # the ps keeps the one, and compiling makes the other
            encoder = Encoder(self._paths, attaches=attaches)
            try:
                if self.has_own_data and path[0] == "data" and not isinstance(value, graph.SCALARS):
                    raise Unsendable("a part of this copy's own data")
                encoded = encoder.whole(_to_send(path, value))
            except (Unsendable, RecursionError) as error:
                if must_send and self._is_needed(path, is_new=is_new):
                    raise InputError(
                        f"a callback has set {graph.describe(path)} to {error}, which cannot be sent to the other "
                        "copies; make that before fit, or keep what changes in a number, an array or a variable"
                    ) from None
                continue
            stale = [path, *([(*path[:-1], "optimizer")] if path[-1] == "_compile_config" else ())]
            is_in_place &= path not in self._entries or self._entries[path].is_in_place
            self._entries = {p: e for p, e in self._entries.items() if not any(p[: len(s)] == s for s in stale)}
            self._entries[path] = Entry(secrets.token_hex(4), encoded, is_in_place, list(encoder.attachments))
            self._attachments |= encoder.attachments

    def _is_needed(self, path: Path, *, is_new: bool) -> bool:
        """Says whether training may read this, and not only the callbacks."""
        owners = [graph.resolve(self.roots, path[:end]) for end in range(1, len(path))]
        if path[0] not in _TRAINING or any(isinstance(each, keras.callbacks.Callback) for each in owners):
            return False
        return not is_new or path[-1] in (graph.own_names(type(owners[-1])) or ())

    def forget(self, paths: Iterable[Path], keep: Collection[str] = ()) -> None:
        """Drops these paths' entries, but for those with the serials to `keep`."""
        for path in paths:
            if path in self._entries and self._entries[path].serial not in keep:
                del self._entries[path]

    def serials(self) -> set[str]:
        return {entry.serial for entry in self._entries.values()}

    def serials_of_model(self) -> set[str]:
        """Picks those of the changes that a score could depend on."""
        return {entry.serial for path, entry in self._entries.items() if path[0] == "model"}

    def entries(self) -> list[Any]:
        return [[path, *entry] for path, entry in self._entries.items()]

    def attachments(self) -> dict[str, Array]:
        """Gives those that the entries refer to."""
        self._attachments = {
            name: self._attachments[name] for each in self._entries.values() for name in each.attachments
        }
        return dict(self._attachments)

    # For every copy

    def apply(
        self, entries: list[Any], fetch: Callable[[str], Array | None], roots: Collection[graph.Key] | None = None
    ) -> bool:
        """Makes the changes that it has not made: to the model, the data, and the named callbacks or else all.

        Returns whether a trace of the step may be out of date.
        """

        def kept(name: str) -> Array | None:  # since this copy may become the chief
            if name not in self._attachments and (data := fetch(name)) is not None:
                self._attachments[name] = data
            return self._attachments.get(name)

        decoder, is_outdated = Decoder(self._objects, kept), False
        for path, entry in ((tuple(path), Entry(*rest)) for path, *rest in entries):
            is_wanted = roots is None or path[0] in (*_TRAINING, *roots)
            if is_wanted and (path not in self._entries or self._entries[path].serial != entry.serial):
                try:
                    owner = graph.resolve(self.roots, path[:-1])
                except KeyError:  # the chief has it alone, and so no step here reads it
                    continue
                _set(owner, path[-1], decoder.decode(entry.value), is_in_place=entry.is_in_place)
                self._entries[path] = entry
                is_outdated |= outdates_trace(path)
        self.attachments()  # which drops the others
        return is_outdated

    def go_back(self, entries: list[Any]) -> None:
        """Undoes the changes that are not among these, and has `apply` make all of these again."""
        for path in reversed(list(self._entries.keys() - {tuple(path) for path, *_ in entries})):
            if path in self._first and path[-1] != "_compile_config":
                self._restore(path)
        self._entries.clear()

    def _restore(self, path: Path) -> None:
        value, kept = self._first[path]
        with contextlib.suppress(KeyError):
            owner = graph.resolve(self.roots, path[:-1])
            if path[-1] != VALUE and graph.members(owner).get(path[-1]) is not value:
                graph.put(owner, path[-1], value)
            if kept is not value:
                _set(owner, path[-1], _copy(kept), is_in_place=True)

    def keep_data(self) -> Callable[[], None] | None:
        """Copies the data set's own state. What this returns puts that back; it is None if the state is too large."""
        own = [
            p
            for p, (value, _) in self._first.items()
            if p[0] == "data" and graph.is_data(value) and not any(str(key).startswith("global ") for key in p)
        ]
        if sum(getattr(self._first[path][0], "nbytes", 0) for path in own) > _COPIED_DATA_BYTES:
            return None
        self._first |= {path: (self._first[path][0], _copy(self._first[path][0])) for path in own}

        def restore() -> None:
            for path in own:
                self._restore(path)
            self.forget([path for path in self._entries if path[0] == "data"])

        return restore


def _own_value(owner: Any) -> dict[graph.Key, Any]:
    return {VALUE: owner} if graph.is_variable(owner) and np.prod(owner.shape) <= _COPIED_VALUES else {}


def _is_small(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.size <= _COPIED_VALUES)
    return isinstance(value, list | dict | set) and len(value) <= _COPIED_VALUES and graph.is_data(value)


def _copy(value: Any) -> Any:
    if graph.is_variable(value):
        return np.array(keras.ops.convert_to_numpy(value))
    if isinstance(value, np.ndarray):
        return value.copy() if value.flags.writeable else value
    for kind in (list, dict, set):
        if isinstance(value, kind):
            return kind(value)
    return copy.copy(value) if isinstance(value, graph.CONTAINERS) else value


def _to_send(path: Path, value: Any) -> Any:
    if path[-1] == VALUE:
        return _copy(value)
    if path[-1] == "train_function":
        if value is not None and not value.__module__.startswith("keras."):
            raise Unsendable("a function of its own")
        return None
    return value.config if path[-1] == "_compile_config" else value


def _set(owner: Any, key: graph.Key, value: Any, *, is_in_place: bool) -> None:
    if key == VALUE:
        owner.assign(value) if hasattr(owner, "assign") else owner.data.copy_(owner.new_tensor(value))
    elif key == "train_function":
        owner.make_train_function(force=True)
    elif key == "_compile_config":
        keras.Model.compile(owner, **value)
    elif not is_in_place or isinstance(old := graph.members(owner).get(key), tuple | frozenset | None):
        graph.put(owner, key, value)
    elif graph.is_tensor(old):
        old[...] = value
    elif isinstance(old, dict | set):
        old.clear()
        old.update(value)
    else:
        old.clear()
        old.extend(value)
