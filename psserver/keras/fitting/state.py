"""What a copy needs to go on where the chief was: the history, the callbacks' counters, and the random states."""

import json
import random
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import keras
import numpy as np

# Their attributes describe an open file or a bar, not the training.
_STATELESS = (keras.callbacks.CSVLogger, keras.callbacks.ProgbarLogger, keras.callbacks.TensorBoard)


class State(NamedTuple):
    epochs: list[int]
    history: dict[str, list[Any]]
    callbacks: dict[str, dict[str, Any]]
    learning_rates: list[float]
    steps: int  # of all copies, in this call
    generators: list[Any] | None  # Python's and NumPy's, at the call's end

    def encode(self) -> bytes:
        return json.dumps(self._asdict(), default=lambda value: keras.ops.convert_to_numpy(value).tolist()).encode()

    @classmethod
    def decode(cls, data: bytes | memoryview) -> Self:
        return cls(**json.loads(bytes(data)))

    def restore(self, history: Any, callbacks: Sequence[Any]) -> None:
        history.epoch, history.history = self.epochs, self.history
        for key, callback in _keyed(callbacks).items():
            vars(callback).update(self.callbacks.get(key, {}))
        if self.generators is not None:  # so that what the script draws next is the same in every copy
            (version, words, gauss), numpy = self.generators
            random.setstate((version, tuple(words), gauss))
            np.random.set_state(tuple(numpy))


def counters(callbacks: Sequence[Any]) -> dict[str, dict[str, Any]]:
    return {
        key: {name: value for name, value in vars(callback).items() if _is_counter(name, value)}
        for key, callback in _keyed(callbacks).items()
    }


def generators() -> list[Any]:
    return [random.getstate(), np.random.get_state()]


def _keyed(callbacks: Sequence[Any]) -> dict[str, Any]:
    """By class, so that a script may give the chief some callbacks of its own."""
    keyed: dict[str, Any] = {}
    for callback in callbacks:
        if not isinstance(callback, (*_STATELESS, keras.callbacks.History)):
            name = type(callback).__name__
            keyed[f"{name} {sum(key.startswith(f'{name} ') for key in keyed)}"] = callback
    return keyed


def _is_counter(name: str, value: Any) -> bool:
    if name.startswith("_") or name == "min_delta":  # Keras gives that its sign at the first epoch of each process
        return False
    parts = value if isinstance(value, list) else [value]
    return all(isinstance(part, int | float | np.number | np.bool_) for part in parts)
