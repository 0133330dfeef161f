"""The baseline: plain `model.fit` at its best learning rate, for several lengths of job, each under its own cosine."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.speedup.task import BATCH, STEPS_PER_EPOCH, Task, data, recorded

SEEDS = (0, 1, 2)
_LENGTHS = (0.25, 0.5, 1, 2, 3, 4)  # epochs
_FIRST_RATES = {"adam": 0.001, "sgd": 0.025}


def fit(task: Task) -> dict[str, Any]:
    """The final scores, the time of a step, and the mean loss of every ten steps."""

    def measure() -> dict[str, Any]:
        import keras

        from benchmarks.speedup import models

        keras.utils.set_random_seed(task.seed)
        model, (x, y), marks = models.of(task), data("train"), []

        def note(_: int, logs: dict[str, float]) -> None:
            marks.append((time.perf_counter(), logs["loss"]))
            if len(marks) % 10 == 0:
                model.reset_metrics()
            model.stop_training = len(marks) >= task.steps

        callback = keras.callbacks.LambdaCallback(on_train_batch_end=note)
        model.fit(np.float32(x), y, BATCH, int(np.ceil(task.epochs)), verbose=0, callbacks=[callback])
        times, losses = np.array(marks).T
        return models.scores_of(model) | {"step": float(np.median(np.diff(times))), "losses": list(losses[9::10])}

    return recorded(f"alone-{task.name}", measure)


def best_rate(loss: Callable[[float], float], first: float) -> float:
    """One that beats both its half and its double."""
    rate = first
    while (better := min((rate, rate / 2, rate * 2), key=loss)) != rate:
        rate = better
    return rate


@functools.cache
def tuned(model: str, optimizer: str) -> Task:
    task = Task(model, optimizer)
    return task.but(rate=best_rate(lambda rate: fit(task.but(rate=rate))["loss"], _FIRST_RATES[optimizer]))


def step_seconds(task: Task) -> float:
    """Of a padded step under `fit`. The longer runs are not padded, since padding changes no result."""
    return float(fit(task.but(epochs=0.1, seed=0))["step"])


def equivalent(task: Task, loss: float) -> tuple[float, float]:
    """The seconds that `fit` needs to end at this loss, and its test accuracy then. `task` is the tuned one."""
    runs = [[fit(task.but(epochs=epochs, seed=seed, step_seconds=0.0)) for seed in SEEDS] for epochs in _LENGTHS]
    losses, accuracies = (
        [statistics.median(run[key] for run in each) for each in runs][::-1] for key in ("loss", "accuracy")
    )
    epochs = np.exp(np.interp(loss, losses, np.log(_LENGTHS[::-1]), right=np.nan))
    return float(epochs * STEPS_PER_EPOCH * step_seconds(task)), float(np.interp(loss, losses, accuracies))
