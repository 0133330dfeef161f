"""Answers a group of requests with one pass of the model, from one whole version of the weights.

One thread at a time: loading weights into a model is not atomic.
"""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Named = dict[str, Array]

BATCH_ROWS = 256


class Model(Protocol):
    def load(self, arrays: Sequence[Array]) -> None: ...

    def predict(self, inputs: Sequence[Array]) -> Named: ...


class Inference:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.loaded: object = None

    def load(self, version: object, weights: Sequence[Array]) -> None:
        if version != self.loaded:
            self.loaded = None
            self._model.load(weights)
            self.loaded = version

    def answer(self, requests: Sequence[Sequence[Array]]) -> list[Named]:
        """Each request has an array for each of the model's inputs."""
        inputs = requests[0] if len(requests) == 1 else [np.concatenate(each) for each in zip(*requests, strict=True)]
        starts = range(0, rows := len(inputs[0]), BATCH_ROWS)
        parts = [self._model.predict([each[start : start + BATCH_ROWS] for each in inputs]) for start in starts]
        outputs = parts[0] if len(parts) == 1 else {name: np.concatenate([p[name] for p in parts]) for name in parts[0]}
        for name in (name for name, values in outputs.items() if values.shape[:1] != (rows,)):
            raise ValueError(f"its output {name!r} has no row for each sample")
        ends = list(itertools.accumulate((len(request[0]) for request in requests), initial=0))
        return [{name: values[a:b] for name, values in outputs.items()} for a, b in itertools.pairwise(ends)]
