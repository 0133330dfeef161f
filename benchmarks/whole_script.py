"""What a Keras script costs outside its steps: `whole_script [arrays pipeline loader frozen rows calls memory]`.

The first three need root. As `whole_script.py script NAME`, this is the script itself.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.harness import IMPORTABLE, ONE_THREAD, command
from benchmarks.memory import peak_bytes
from benchmarks.speedup import cluster
from benchmarks.speedup.task import BATCH, Task, data

_STEP_SECONDS, _STEPS, _EPOCHS = 0.05, 200, 12
_READ_SECONDS = 0.6 * _STEP_SECONDS  # for a batch
_THREADS = {"TF_NUM_INTEROP_THREADS": "4"}  # a sleep holds one


def _slowly(batch: Any) -> Any:
    time.sleep(_READ_SECONDS)
    return batch


def _throughput(kind: str, epochs: int) -> dict[str, float]:
    """A validation step takes a third of a training step. The clock starts as the first step ends."""
    import keras
    import tensorflow as tf

    from benchmarks.speedup import models
    from psserver.keras import fit

    x, y = (each[: _STEPS * BATCH * 6 // 5] for each in data("train"))
    x, rows = np.float32(x), _STEPS * BATCH
    given: list[Any] = [x[:rows], y[:rows], BATCH]
    if kind == "pipeline":
        batches = tf.data.Dataset.from_tensor_slices((x[:rows], y[:rows])).shuffle(rows).batch(BATCH)
        given = [
            batches.map(lambda x, y: (tf.ensure_shape(tf.numpy_function(_slowly, [x], x.dtype), x.shape), y)).prefetch(
                2
            )
        ]
    if kind == "loader":
        from torch.utils.data import DataLoader, default_collate

        pairs = list(zip(x[:rows], y[:rows], strict=True))
        given = [DataLoader(pairs, BATCH, True, num_workers=1, collate_fn=lambda own: _slowly(default_collate(own)))]
    model, ends = models.of(Task("mlp", "adam", 0.001, epochs, 0, _STEP_SECONDS)), []
    clock = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: ends.append(time.monotonic()))
    held_out = {"validation_data": (x[rows:], y[rows:]), "validation_batch_size": BATCH}
    fit(model, *given, epochs=epochs, callbacks=[clock], verbose=0, **held_out)
    if not ends:  # it is not the chief
        return {}
    now = time.monotonic()
    return {"seconds": now - models.step_ends[0], "epoch": float(np.median(np.diff(ends))), "end": now - ends[-1]}


def _sparse(kind: str, epochs: int) -> dict[str, float]:
    """Of 40 MB of weights, 1% train."""
    import keras

    from psserver.keras import fit

    keras.utils.set_random_seed(0)
    x, y = np.random.randint(1600, size=(6400, 4)) * 100, np.random.rand(6400, 1)
    table = keras.layers.Embedding(160_000, 64, trainable=kind == "rows")
    head = [keras.layers.Dense(400)] * (kind == "frozen")
    model = keras.Sequential([keras.Input((4,)), table, keras.layers.Flatten(), *head, keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    fit(model, x, y, 32, epochs, 0)
    return {"bytes": 4 * model.count_params()}


def _calls() -> dict[str, float]:
    import keras

    from psserver.keras import fit

    model, times = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(1)]), []
    model.compile("adam", "mse")
    for _ in range(30):
        began = time.monotonic()
        fit(model, np.ones((104, 4)), np.ones(104), 8, verbose=0)
        times.append(time.monotonic() - began)
    return {"seconds": statistics.median(times[5:])}


def _memory(width: int) -> dict[str, float]:
    import keras

    from psserver.keras import fit

    model = keras.Sequential(
        [keras.Input((64,)), *(keras.layers.Dense(width) for _ in range(7)), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(1e-5), "mse")
    fit(model, np.random.rand(320, 64), np.ones(320), 8, 2, 0)
    return {"bytes": 4 * model.count_params(), "peak": peak_bytes(os.getpid())}


def _run(workers: int, *arguments: object) -> dict[str, Any]:
    """Runs the script under `psctl run`, or with no workers under plain Python."""
    launcher = command("psctl", "run", f"--workers={workers}", "--out=job") if workers else [sys.executable, "-P"]
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "env": os.environ | ONE_THREAD | _THREADS | IMPORTABLE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.DEVNULL,
        }
        top, ps_peak = psutil.Popen([*launcher, __file__, "script", *map(str, arguments)], cwd=folder, **options), 0
        while top.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, StopIteration):
                ps_peak = peak_bytes(next(p.pid for p in top.children() if "psserver.server.command" in p.cmdline()))
            time.sleep(0.25)
        summary = json.loads(Path(folder, "job/summary.json").read_text()) if workers else {}
        return dict(json.loads(top.stdout.read().splitlines()[-1])) | {"summary": summary, "ps": ps_peak}


def measure(name: str) -> str:
    if name in ("arrays", "pipeline", "loader"):
        epoch = _run(0, name, 4)["epoch"]  # the median of three, as one may meet a stall
        run = cluster.script(__file__, ["script", name, _EPOCHS], cluster.Machines((1,) * 4, 100), **_THREADS)
        times = f"an epoch {run['epoch']:.2f} s against {epoch:.2f}, the call's end {run['end']:.2f} s"
        return f"{_EPOCHS * epoch / run['seconds']:.2f} times one machine's samples a second ({times})"
    if name in ("frozen", "rows"):
        short, long = (_run(2, name, epochs) for epochs in (2, 6))
        sent = [run["summary"]["bytes_up"] + run["summary"]["bytes_down"] for run in (short, long)]
        return f"{(sent[1] - sent[0]) / 4 / 2 / long['bytes']:.3f} model sizes an epoch for a copy, up and down"
    if name == "calls":
        plain, shared = (_run(workers, name)["seconds"] for workers in (0, 2))
        return f"{shared / plain:.1f} times model.fit's {1e3 * plain:.0f} ms"
    # The peaks of TensorFlow's allocator differ by a model size from run to run.
    plain, shared = ([_run(workers, name, 2048) for _ in range(3)] for workers in (0, 2))
    size, tiny = plain[0]["bytes"], _run(2, name, 8)["ps"]
    alone = statistics.median(run["peak"] for run in plain)
    ps, chief = (statistics.median(run[key] for run in shared) for key in ("ps", "peak"))
    ps, chief = (ps - tiny) / size, (chief - alone) / size
    return f"in model sizes, the ps {ps:.1f} above one with a tiny model, and the chief {chief:.1f} above model.fit"


if __name__ == "__main__":
    if sys.argv[1:2] == ["script"]:
        name, *numbers = sys.argv[2:]
        run = {"calls": _calls, "memory": _memory}.get(name)
        kind = _sparse if name in ("frozen", "rows") else _throughput
        print(json.dumps(run(*map(int, numbers)) if run else kind(name, int(numbers[0]))))
    else:
        for name in sys.argv[1:] or ("arrays", "pipeline", "loader", "frozen", "rows", "calls", "memory"):
            print(f"{name}: {measure(name)}", flush=True)
