"""The CPU time and memory that rounds cost with 25 million weights and four workers, on loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.harness import IMPORTABLE, ONE_THREAD, command, started
from benchmarks.memory import peak_bytes
from psserver import Client
from psserver.config.addresses import free_address

WORKERS, _WIDTH, _LAYERS, _ROUNDS = 4, 2048, 6, 4
_BYTES = 4 * _LAYERS * _WIDTH**2


def _model(kind: Any, width: int) -> Any:
    import keras

    hidden = [keras.layers.Dense(width, "relu") for _ in range(1 + _LAYERS)]
    first = [keras.Input((64,)), keras.layers.Rescaling(1 / 16)]
    model = (kind or keras.Sequential)([*first, *hidden, keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(1e-4), "sparse_categorical_crossentropy")
    return model


def large(*_: object) -> Any:
    return _model(None, _WIDTH)


def tiny(*_: object) -> Any:
    return _model(None, 8)


def idle(*_: object) -> Any:
    """Its step all but sleeps, so a worker's CPU time is nearly all the rounds'."""
    import keras
    import tensorflow as tf

    noise = tf.random.normal((_WIDTH, _WIDTH))

    class Idle(keras.Sequential):
        def train_step(self, _: Any) -> Any:
            for kernel in (each.value for each in self.trainable_weights if each.shape == noise.shape):
                kernel.assign_add(noise)  # weights that have not moved would cost next to nothing
            return {"loss": tf.numpy_function(lambda: time.sleep(0.25) or 1.0, [], tf.float64)}

    return _model(Idle, _WIDTH)


@contextlib.contextmanager
def _job(function: str, *flags: object) -> Iterator[tuple[Client, list[psutil.Process]]]:
    """The ps is the first process."""
    address = str(free_address())
    common = ("--cluster-spec", address, "--model", f"{__file__}:{function}")
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        commands = [command("ps-daemon", *common, "--workers", WORKERS, "--out", out, *flags)]
        commands += [command("worker-daemon", *common, "--connect-timeout", 300)] * WORKERS
        daemons = [stack.enter_context(started(each, env=os.environ | ONE_THREAD | IMPORTABLE)) for each in commands]
        with Client(address) as client:
            yield client, [psutil.Process(daemon.pid) for daemon in daemons]


def _await_round(client: Client, number: int) -> Any:
    while (status := client.get_global_status()).version.step < number:
        time.sleep(0.05)
    return status


def cpu() -> None:
    with _job("idle", "--epochs", 100, "--evaluate-every", 0) as (client, processes):
        first, before = _await_round(client, 3), [sum(each.cpu_times()[:2]) for each in processes]
        last = _await_round(client, 3 + _ROUNDS)
        ps, *workers = (sum(each.cpu_times()[:2]) - then for each, then in zip(processes, before, strict=True))
        deltas = last.updates_applied - first.updates_applied
        print(f"CPU for a round: a worker {sum(workers) / deltas:.2f} s, the ps {ps * WORKERS / deltas:.2f} s")
        print(f"  {(last.bytes_up - first.bytes_up) / deltas * 32 / _BYTES:.1f} bits a weight")
        stopwatch = max((worker["stopwatch"] for worker in last.workers), key=len)
        print(f"  a step stands still for {stopwatch['wait']['p50']:.2f} s, twice a round (median)", flush=True)


def memory() -> None:
    def peaks(function: str, epochs: int) -> list[int]:
        with _job(function, "--epochs", epochs, "--checkpoint-every", 10) as (client, processes):
            _await_round(client, 2 * _ROUNDS)
            return [peak_bytes(each.pid) for each in processes]

    (ps, *workers), (empty, *_) = peaks("large", 20), peaks("tiny", 1000)
    fit = int(subprocess.check_output([sys.executable, "-m", __spec__.name, "fit"], env=os.environ | ONE_THREAD))
    print(f"peak memory, in model sizes: the ps {(ps - empty) / _BYTES:.1f} above a ps with a tiny model, ", end="")
    print(f"which has {empty / _BYTES:.1f}; a worker {(max(workers) - fit) / _BYTES:.1f} above plain fit")


def fit() -> None:
    from sklearn.datasets import load_digits

    large().fit(*load_digits(return_X_y=True), 64, verbose=0)
    print(peak_bytes(os.getpid()))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("cpu", "memory"):
        {"cpu": cpu, "memory": memory, "fit": fit}[part]()
