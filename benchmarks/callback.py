"""Two copies of `model.fit` under the `ParameterServer` callback, each with five of Fashion-MNIST's classes.

It compares their accuracy with one machine's on all the data. As `callback.py SEED [ADDRESS COPY]`, this is one copy.
"""

import os
import statistics
import subprocess
import sys

from benchmarks.harness import IMPORTABLE, ONE_THREAD, plain_store, started
from benchmarks.speedup.task import BATCH, data


def train(seed: str, address: str | None = None, copy: str = "") -> None:
    import keras
    from keras import layers

    from psserver.keras import ParameterServer

    (x, y), (x_test, y_test) = data("train"), data("t10k")
    keras.utils.set_random_seed(int(seed))
    stack = [layers.Rescaling(1 / 255), layers.Flatten(), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
    (model := keras.Sequential([keras.Input((28, 28)), *stack])).compile("adam", "sparse_categorical_crossentropy")
    rows, callbacks = (y // 5 == int(copy), [ParameterServer(address, copies=2)]) if address else (y >= 0, [])
    model.fit(x[rows], y[rows], BATCH, 2, 0, callbacks)
    print((model.predict(x_test, 1000, 0).argmax(1) == y_test).mean())


def _accuracies(seed: int) -> tuple[float, float]:
    script = [sys.executable, "-P", __file__, str(seed)]
    environment = os.environ | ONE_THREAD | IMPORTABLE
    with plain_store() as (address, _), started([*script, address, "1"], env=environment):
        shared = float(subprocess.check_output([*script, address, "0"], env=environment))
    return shared, float(subprocess.check_output(script, env=environment))


if __name__ == "__main__":
    if sys.argv[1:]:
        train(*sys.argv[1:])
    else:
        shared, pooled = zip(*map(_accuracies, range(3)), strict=True)
        print(f"own classes {statistics.mean(shared):.4f} {shared}, pooled {statistics.mean(pooled):.4f} {pooled}")
