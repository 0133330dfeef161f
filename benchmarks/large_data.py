"""`table`: a CSV file of 1 GB against pyarrow's own time. `pictures`: a job on 20,000 JPEGs of 224 by 224."""

import io
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.csv
from PIL import Image

from benchmarks.harness import IMPORTABLE, await_line, command, started
from benchmarks.memory import peak_bytes
from psserver import Client
from psserver.config.addresses import free_address
from psserver.config.job import Job
from psserver.data import load

_PICTURES = 20_000


def _seconds(how: str, path: str) -> float:
    began = time.perf_counter()
    pyarrow.csv.read_csv(path) if how == "pyarrow" else load.for_job(Job("mlp", path))
    return time.perf_counter() - began


def table() -> None:
    rows = np.random.default_rng(0).normal(size=(10_000, 20))
    block = "".join(f"{i % 2},{','.join(f'{v:.4f}' for v in row)},{'AB'[i % 3 > 0]}\n" for i, row in enumerate(rows))
    with tempfile.NamedTemporaryFile("w", suffix=".csv") as file:
        file.write(",".join(["label", *(f"c{n}" for n in range(21))]) + "\n")
        file.writelines([block] * (10**9 // len(block)))
        file.flush()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            times = list(pool.map(_seconds, ["pyarrow", "ours"] * 3, [file.name] * 6))
    theirs, ours = statistics.median(times[::2]), statistics.median(times[1::2])
    print(f"1 GB: {ours:.1f} s, {ours / theirs:.2f} times pyarrow's {theirs:.1f} s", flush=True)


def model(_: Any, classes: int) -> Any:
    import keras

    layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(8, 7, 4), keras.layers.GlobalAveragePooling2D()]
    made = keras.Sequential([keras.Input((224, 224, 3)), *layers, keras.layers.Dense(classes, "softmax")])
    made.compile("adam", "sparse_categorical_crossentropy")
    return made


def _job(folder: Path, count: int) -> tuple[float, list[int]]:
    """The seconds to its first merge, and the peak memory of the ps and the worker after an epoch."""
    noise = np.random.default_rng(0).integers(0, 256, (28, 28, 3), np.uint8)
    Image.fromarray(noise).resize((224, 224)).save(picture := io.BytesIO(), "JPEG")
    for index in range(count):
        (folder / "data" / str(index % 10)).mkdir(exist_ok=True, parents=True)
        (folder / "data" / str(index % 10) / f"{index}.jpg").write_bytes(picture.getvalue())
    common, began = ("--cluster-spec", address := str(free_address()), "--model", f"{__file__}:model"), time.monotonic()
    job = "--data", folder / "data", "--epochs", _PICTURES // count + 1, "--out", folder / "out"
    with (
        started(command("ps-daemon", *common, *job), stdout=subprocess.PIPE, env=os.environ | IMPORTABLE) as ps,
        started(command("worker-daemon", *common), env=os.environ | IMPORTABLE) as worker,
    ):
        reached = []
        await_line(ps, "listening on")
        with Client(address) as client:
            for goal in (1, count * 4 // 5):
                while client.get_global_status().samples_applied < goal:
                    time.sleep(0.1)
                reached.append(time.monotonic() - began)
        return reached[0], [peak_bytes(each.pid) for each in (ps, worker)]


def pictures() -> None:
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        (_, base), (first, peaks) = _job(Path(small), 400), _job(Path(large), _PICTURES)
    more = " and ".join(f"{(peak - own) >> 20:,}" for peak, own in zip(peaks, base, strict=True))
    print(f"first merge after {first:.0f} s; the ps and the worker have {more} MiB more than with 400 pictures")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("table", "pictures"):
        {"table": table, "pictures": pictures}[part]()
