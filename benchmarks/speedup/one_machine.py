"""The default `psctl run` against plain `model.fit`, each with the whole machine and no sleeping.

`time`: how long each takes to the same loss. `accuracy FOLDER`: a user's BatchNorm model, at equal samples.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.harness import FASHION, command
from benchmarks.speedup.alone import SEEDS
from benchmarks.speedup.task import BATCH
from psserver.config.job import Job
from psserver.config.models import traits
from psserver.data import load
from psserver.keras.served import ServedModel

_EPOCHS, _LENGTHS = 3, (2, 3, 4)
_BATCH_NORM = f"{Path(__file__).parents[2]}/examples/models.py:batch_norm"


def _psctl(job: Job) -> tuple[dict[str, Any], Any]:
    with tempfile.TemporaryDirectory() as out:
        flags = ("--model", job.model, "--data", job.data, "--epochs", job.epochs, "--seed", job.seed, "--out", out)
        subprocess.run(command("psctl", "run", *flags), check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(out, "summary.json").read_text()), keras.saving.load_model(Path(out, "model.keras"))


def _fit(job: Job) -> tuple[float, ServedModel]:
    """The seconds from the first step on, and the model. A built-in one gets the schedule that it has in a job."""
    model, marks = ServedModel.of(job, data := load.for_job(job)), []
    if rate := traits(job.model).tuned_learning_rate:
        steps = job.epochs * math.ceil(len(data.train) / BATCH)
        schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - steps // 20, 0.0, "cosine", rate, steps // 20)
        model.keras.compile(keras.optimizers.Adam(schedule), model.keras.loss, metrics=["accuracy"])
    first = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: marks or marks.append(time.monotonic()))
    train = data.train[:]
    model.keras.fit(train.x, model.targets(train.y), BATCH, job.epochs, verbose=0, callbacks=[first])
    return time.monotonic() - marks[0], model


def time_to_loss(name: str) -> None:
    train = load.for_job(Job(data=FASHION)).train

    def loss(network: Any) -> float:
        return float(network.evaluate(train.x, train.y, 1000, verbose=0)[0])

    fits = [_fit(Job(name, FASHION, epochs=epochs)) for epochs in _LENGTHS[::-1]]
    losses, logs = [loss(model.keras) for _, model in fits], np.log([seconds for seconds, _ in fits])
    runs = [_psctl(Job(name, FASHION, epochs=_EPOCHS, seed=seed)) for seed in SEEDS]
    # A loss above that of fit's shortest job gives no figure.
    equivalents = np.exp(np.interp([loss(network) for _, network in runs], losses, logs, right=np.nan))
    ratios = [run["train_seconds"] for run, _ in runs] / equivalents
    print(f"{name}: {np.median(ratios):.2f} times fit's time to the same loss ({np.round(ratios, 2)})", flush=True)


def accuracy(data: str) -> None:
    jobs = [Job(_BATCH_NORM, data, epochs=10, seed=seed) for seed in SEEDS]
    ours, plain = (
        [_psctl(job)[0]["test_accuracy"] for job in jobs],
        [_fit(j)[1].evaluate()["test_accuracy"] for j in jobs],
    )
    print(f"median accuracy: two workers {statistics.median(ours):.4f} {np.round(ours, 4)}, ", end="")
    print(f"fit {statistics.median(plain):.4f} {np.round(plain, 4)}")


if __name__ == "__main__":
    if sys.argv[1] == "accuracy":
        accuracy(sys.argv[2])
    else:
        for model_name in sys.argv[2:] or ("cnn", "mlp"):
            time_to_loss(model_name)
