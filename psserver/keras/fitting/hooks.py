"""Runs callbacks' batch hooks for every batch of the cluster, in order, so that those that count them count right.

A callback that holds trainable weights in a set, as pruning does, must act on every copy's steps. The chief finds
such callbacks, and each copy then repeats their batch hooks.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
from keras.src.utils.python_utils import pythonify_logs

from psserver.keras import variables
from psserver.keras.fitting import graph
from psserver.tensors import buffers

_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


def is_users(callback: Any) -> bool:
    return not type(callback).__module__.startswith("keras.") or isinstance(callback, keras.callbacks.LambdaCallback)


def has_batch_hook(callback: Any) -> bool:
    return has_own(callback, _HOOKS)


def has_own(callback: Any, names: Sequence[str]) -> bool:
    """Says whether the user's own code runs in one of these hooks."""
    hooks = (getattr(callback, name) for name in names)
    return any(not (getattr(hook, "__module__", None) or "").startswith("keras.") for hook in hooks)


class BatchHooks:
    def __init__(self, model: Any, keyed: Mapping[graph.Key, Any], callbacks: Any | None, batches: int | None) -> None:
        """`callbacks` is the chief's `CallbackList`. Without one, it runs only those that are `repeated`."""
        self._model, self._keys, self._list = model, {id(each): str(key) for key, each in keyed.items()}, callbacks
        self._keyed, self._batches, self._group = keyed, batches, model.steps_per_execution
        self.has_users = callbacks is not None and any(map(has_batch_hook, callbacks.callbacks))
        self._reads_logs = self.has_users or any(
            isinstance(each, keras.callbacks.ModelCheckpoint) and each.save_freq != "epoch"
            for each in (callbacks.callbacks if callbacks is not None else ())
        )
        self.repeated: set[str] = set()
        self._wrote: set[tuple[int, str]] = set()  # the hooks that changed trainable weights when they last ran
        self.done = 0  # batches of this epoch whose hooks have run
        self._is_begun = self._is_shared = False

    @property
    def need_logs(self) -> bool:
        """Whether a hook may fail without them."""
        return self._reads_logs or bool(self.repeated)

    def begin_epoch(self) -> None:
        self.done, self._is_begun = 0, False

    def before(self, position: int, logs: Callable[[], Any], *, shared: bool) -> bool:
        """Catches up with the batches that other copies have, and begins this one unless one of those was the last."""
        self._is_shared = shared
        while self.done < position:
            self._begin(is_own=False)
            self._end(logs(), is_own=False)
            if self._model.stop_training:
                return False
        self._begin(is_own=True)
        return True

    def after(self, logs: Any) -> None:
        """Ends this copy's batch. The epoch's last waits for the merged model."""
        if not (self._is_shared and self._list is not None and self.done + 1 == self._batches):
            self._end(logs, is_own=True)

    def finish(self, batches: int, logs: Any, *, shared: bool) -> None:
        """Runs the epoch's remaining hooks, on the merged model."""
        self._is_shared, has_ended = shared, self.done >= batches or self._model.stop_training
        while self.done < batches and (self._is_begun or not self._model.stop_training):
            self._begin(is_own=self.done + 1 == batches)
            self._end(logs, is_own=self.done + 1 == batches, is_last=self.done + 1 == batches)
        for key in sorted(self.repeated) if has_ended and shared else ():
            self._keyed[key].on_train_batch_end(max(0, self.done - 1), pythonify_logs(logs))

    def _begin(self, *, is_own: bool) -> None:
        if not self._is_begun and not self.done % self._group:
            self._run("on_train_batch_begin", self.done, None, is_own=is_own)
        self._is_begun = True

    def _end(self, logs: Any, *, is_own: bool, is_last: bool = False) -> None:
        position, self.done, self._is_begun = self.done, self.done + 1, False
        if is_last or self.done == self._batches or not self.done % self._group:
            self._run("on_train_batch_end", position - position % self._group + self._group - 1, logs, is_own=is_own)

    def _run(self, name: str, batch: int, logs: Any, *, is_own: bool) -> None:
        if self._list is not None and not (self.has_users and self._is_shared):
            getattr(self._list, name)(batch, logs)
            return
        chosen = (
            [each for key, each in self._keyed.items() if key in self.repeated]
            if self._list is None
            else self._list.callbacks
        )
        logs = pythonify_logs(logs) if chosen else None
        for callback in chosen:
            with self._guarded(callback, name, is_own=is_own) if has_batch_hook(callback) else contextlib.nullcontext():
                getattr(callback, name)(batch, logs)

    @contextlib.contextmanager
    def _guarded(self, callback: Any, name: str, *, is_own: bool) -> Iterator[None]:
        """Notes whether a hook changes trainable weights.

        One that does so at every batch may act only on this copy's own, or a decay would be too strong.
        """
        weights, hook, written = self._trainable(), (id(callback), name), []
        is_muted = not is_own and hook in self._wrote
        # Not every write goes through Keras, so the values are compared too, once an epoch.
        before = (
            _digests(weights)
            if self.done <= self._group and self._keys.get(id(callback)) not in self.repeated
            else None
        )

        def assign(weight: Any, value: Any) -> None:
            written.append(weight)
            if not is_muted:
                type(weight)._direct_assign(weight, value)

        for weight in weights:
            vars(weight)["_direct_assign"] = assign.__get__(weight)
        try:
            yield
        finally:
            for weight in weights:
                vars(weight).pop("_direct_assign", None)
        (self._wrote.add if written else self._wrote.discard)(hook)
        if (written or (before is not None and before != _digests(weights))) and id(callback) in self._keys:
            self.repeated.add(self._keys[id(callback)])

    def _trainable(self) -> Sequence[Any]:
        if self.done <= self._group or not hasattr(self, "_weights"):
            self._weights = list(self._model.trainable_weights)  # which walks the layers
        return self._weights


def _digests(weights: Sequence[Any]) -> list[str]:
    return [buffers.digest(variables.view(weight)) for weight in weights]
