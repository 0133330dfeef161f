"""Time and peak memory to load each kind of file, at one size and at ten times that. Each load is a new process."""

import multiprocessing
import statistics
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from psserver.config.job import Job
from psserver.data import load
from psserver.limits import MIB
from tests.files import write_idx

SAMPLES = {"csv": 4_000, "libsvm": 20_000, "images": 2_000, "idx": 60_000, "npz": 60_000}


def write(kind: str, count: int, folder: Path) -> None:
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (count, 28, 28), np.uint8), np.arange(count) % 10
    if kind == "csv":
        np.savetxt(folder / "train.csv", np.column_stack([y, x.reshape(count, -1)]), "%d", ",")
    elif kind == "libsvm":
        rows = (" ".join(f"{20_000 * i + value + 1}:1" for i, value in enumerate(row)) for row in x[:, 0].tolist())
        (folder / "train").write_text("".join(f"{label} {row}\n" for label, row in zip(y, rows, strict=True)))
    elif kind == "images":
        for index, (pixels, label) in enumerate(zip(x, y, strict=True)):
            (folder / str(label)).mkdir(exist_ok=True)
            Image.fromarray(pixels).save(folder / str(label) / f"{index}.png")
    elif kind == "idx":
        write_idx(folder / "train-images", x)
        write_idx(folder / "train-labels", y)
    else:
        np.savez(folder / "train.npz", x=x, y=y)


def measure(folder: str) -> tuple[float, float]:
    """Seconds, and MiB that the system could not take back: pages of a mapped file do not count."""
    import sklearn.datasets  # noqa: F401 (its import is no part of loading)

    def own() -> int:
        memory = psutil.Process().memory_info()
        return int(memory.rss - memory.shared)

    readings, done = [own()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            readings.append(own())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    assert load.for_job(Job(data=folder, seed=0)).signature
    done.set()
    return time.perf_counter() - began, (max(readings) - readings[0]) / MIB


def main() -> None:
    context = multiprocessing.get_context("spawn")
    for kind, count in SAMPLES.items():
        with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
            write(kind, count, Path(small))
            write(kind, 10 * count, Path(large))
            with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
                runs = list(pool.map(measure, [small, large] * 5))
        (t1, m1), (t10, m10) = (map(statistics.median, zip(*runs[first::2], strict=True)) for first in (0, 1))
        print(f"{kind:7}{count:7,} samples: {t1:.2f} s to {t10:.2f} s, {t10 / t1:.1f}x; ", end="")
        print(f"{m1:.0f} MiB to {m10:.0f} MiB, {m10 / m1:.1f}x", flush=True)


if __name__ == "__main__":
    main()
