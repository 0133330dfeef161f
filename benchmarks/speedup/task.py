"""What every contender trains: a 2 MB BatchNorm model on Fashion-MNIST, with steps padded as if a GPU were busy."""

import dataclasses
import functools
import gzip
import json
import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import FASHION
from psserver.tensors.layout import Array

BATCH, SAMPLES = 64, 60_000
STEPS_PER_EPOCH = math.ceil(SAMPLES / BATCH)
RECORDS = Path("build/speedup")
_VARIABLE = "SPEEDUP_TASK"


@dataclass(frozen=True)
class Task:
    model: str  # mlp or cnn
    optimizer: str  # adam, or sgd with momentum 0.9
    rate: float = 0.0
    epochs: float = 3
    seed: int = 0
    step_seconds: float = 0.0

    @property
    def steps(self) -> int:
        return round(self.epochs * STEPS_PER_EPOCH)

    @property
    def name(self) -> str:
        return "-".join(f"{value:g}" if isinstance(value, float) else str(value) for value in vars(self).values())

    def but(self, **changes: Any) -> "Task":
        return dataclasses.replace(self, **changes)

    def as_environment(self) -> dict[str, str]:
        return {_VARIABLE: json.dumps(vars(self))}

    @classmethod
    def from_environment(cls) -> "Task":
        return cls(**json.loads(os.environ[_VARIABLE]))


@functools.cache
def data(part: str) -> tuple[Array, Array]:
    """`train` or `t10k`."""
    x, y = (
        gzip.decompress(Path(FASHION, f"{part}-{kind}-ubyte.gz").read_bytes())
        for kind in ("images-idx3", "labels-idx1")
    )
    return np.frombuffer(x, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(y, np.uint8, offset=8)


def scores(probabilities: Callable[[Array], Array]) -> dict[str, float]:
    """The loss on the training set and the accuracy on the test set, in inference mode."""

    def on(part: str) -> tuple[Array, Array]:
        x, y = data(part)
        return np.concatenate([probabilities(np.float32(block)) for block in np.split(x, len(x) // 1000)]), y

    (train, labels), (test, answers) = on("train"), on("t10k")
    loss = -np.log(np.clip(train[np.arange(len(labels)), labels], 1e-7, 1)).mean()
    return {"loss": float(loss), "accuracy": float(np.mean(test.argmax(axis=1) == answers))}


def recorded(name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Each run is kept as a file, so that an interrupted benchmark goes on where it was."""
    if not (path := RECORDS / f"{name}.json").exists():
        record = measure()
        RECORDS.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record))
        print(name, {key: round(v, 4) for key, v in record.items() if isinstance(v, float)}, flush=True)
    return dict(json.loads(path.read_text()))
