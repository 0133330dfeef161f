"""`python -m benchmarks.speedup [rounds|peers|plot]`. Needs root. Delete build/speedup to measure anew."""

import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from benchmarks.speedup import alone, cluster, ddp, plot
from benchmarks.speedup.cluster import Machines
from benchmarks.speedup.task import Task

STEP_SECONDS = 0.05
FOUR = Machines((1, 1, 1, 1), 100)
CASES = {
    "four equal": (FOUR, {}),
    "speeds 1, 1/2, 1/4, 1/4": (Machines((1, 2, 4, 4), 100), {"epochs": 2}),
    "speeds 1, 1/10, 1/10, 1/30": (Machines((1, 10, 10, 30), 100), {"epochs": 2}),
    "four equal, 20 Mbit/s": (Machines((1, 1, 1, 1), 20), {}),
    "four equal, SGD": (FOUR, {"optimizer": "sgd"}),
    # Two cores cannot play eight at full speed, so the step and the link are both half as fast.
    "eight equal": (Machines((1,) * 8, 50), {"step_seconds": 2 * STEP_SECONDS}),
}

Run = dict[str, Any]


def task_of(model: str, optimizer: str = "adam", **changes: Any) -> Task:
    return alone.tuned(model, optimizer).but(step_seconds=STEP_SECONDS).but(**changes)


def report(name: str, baseline: Task, runs: Sequence[Run]) -> None:
    speedups, gaps = [], []
    for run in runs:
        seconds, accuracy = alone.equivalent(baseline, run["loss"])
        speedups.append(seconds / run["seconds"])
        gaps.append(100 * (run["accuracy"] - accuracy))
    each = ", ".join(f"{speedup:.2f}" for speedup in speedups)
    print(
        f"{baseline.model}, {name}: speed-up {statistics.median(speedups):.2f} ({each}), "
        f"test accuracy {statistics.median(gaps):+.2f} points from one machine's at that loss",
        flush=True,
    )


def rounds(model: str) -> None:
    for name, (machines, changes) in CASES.items():
        task = task_of(model, **changes)
        report(name, task, [cluster.rounds(task.but(seed=seed), machines) for seed in alone.SEEDS])


def _tuned(task: Task, train: Callable[[Task], Run], first: float) -> list[Run]:
    rate = alone.best_rate(lambda rate: train(task.but(rate=rate))["loss"], first)
    return [train(task.but(rate=rate, seed=seed)) | {"rate": rate} for seed in alone.SEEDS]


def peers(model: str) -> dict[str, list[Run]]:
    task = task_of(model)
    runs = {
        "psserver, rounds": [cluster.rounds(task.but(seed=seed), FOUR) | {"rate": task.rate} for seed in alone.SEEDS]
    }
    runs["psserver, step by step"] = _tuned(task, partial(cluster.step_by_step, machines=FOUR), 2 * task.rate)
    for name, hook in (("PyTorch DDP with PowerSGD", "powersgd"), ("PyTorch DDP", "plain")):
        # Its result does not depend on timing, so one run on the links gives the time of all.
        quick = partial(ddp.train, machines=FOUR._replace(megabits=None), hook=hook)
        untimed = _tuned(task.but(step_seconds=0.0), quick, 2 * task.rate)
        timed = ddp.train(task.but(rate=untimed[0]["rate"]), FOUR, hook)
        runs[name] = [run | {"seconds": timed["seconds"], "curve": timed["curve"]} for run in untimed]
    for name, each in runs.items():
        report(f"{name}, learning rate {each[0]['rate']:g}", task, each)
    return runs


def main(parts: Sequence[str]) -> None:
    models = ("cnn", "mlp")
    for model in models * ("rounds" in parts):
        rounds(model)
    if {"peers", "plot"} & set(parts):
        runs = {task_of(model): peers(model) for model in models}
        if "plot" in parts:
            plot.draw(runs, "docs/speedup.png")


if __name__ == "__main__":
    main(sys.argv[1:] or ("rounds", "peers", "plot"))
