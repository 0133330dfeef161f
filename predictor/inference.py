"""Answers a group of requests with one pass of the model, from one whole version of the weights.

One thread at a time: loading weights into a model is not atomic.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

BATCH_ROWS = 256


class Model(Protocol):
    def load(self, arrays: Sequence[Array]) -> None: ...

    def infer(self, inputs: Array) -> Array: ...


class Inference:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._loaded: object = None

    def load(self, version: object, weights: Sequence[Array]) -> None:
        if version != self._loaded:
            self._loaded = None
            self._model.load(weights)
            self._loaded = version

    def answer(self, requests: Sequence[Array]) -> list[Array]:
        rows = requests[0] if len(requests) == 1 else np.concatenate(requests)
        batches = (rows[start : start + BATCH_ROWS] for start in range(0, len(rows), BATCH_ROWS))
        outputs = np.concatenate([self._model.infer(batch) for batch in batches])
        return np.split(outputs, np.cumsum([len(request) for request in requests])[:-1])
