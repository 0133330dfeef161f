"""Time to the same loss, against one machine under `model.fit`. Needs root. Delete build/speedup to measure anew."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks.speedup import alone, cluster, ddp, plot
from benchmarks.speedup.cluster import Machines
from benchmarks.speedup.task import Task

_STEP_SECONDS = 0.05

Run = dict[str, Any]


class Case(NamedTuple):
    slowdowns: tuple[int, ...] = (1, 1, 1, 1)
    megabits: int = 100
    optimizer: str = "adam"
    epochs: int = 3
    scale: int = 1

    def of(self, model: str, scale: int) -> tuple[Task, Machines]:
        """With steps `scale` times as long and links as much slower, which spares the processor."""
        scale *= self.scale
        task = alone.tuned(model, self.optimizer).but(step_seconds=scale * _STEP_SECONDS, epochs=self.epochs)
        return task, Machines(self.slowdowns, self.megabits // scale)


CASES = {
    "equal": Case(),
    "mixed": Case((1, 2, 4, 4), epochs=2),
    "very-mixed": Case((1, 10, 10, 30), epochs=2),
    "slow-link": Case(megabits=20),
    "sgd": Case(optimizer="sgd"),
    "eight": Case((1,) * 8, scale=2),
}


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


def _rounds(task: Task, machines: Machines, seeds: Sequence[int]) -> list[Run]:
    return [cluster.rounds(task.but(seed=seed), machines) | {"rate": task.rate} for seed in seeds]


def _loop(task: Task, machines: Machines, seeds: Sequence[int]) -> list[Run]:
    return [ddp.rounds(task.but(seed=seed), machines) | {"rate": task.rate} for seed in seeds]


def _tuned(task: Task, train: Callable[[Task], Run], seeds: Sequence[int]) -> list[Run]:
    rate = alone.best_rate(lambda rate: train(task.but(rate=rate))["loss"], 2 * task.rate)
    return [train(task.but(rate=rate, seed=seed)) | {"rate": rate} for seed in seeds]


def peers(task: Task, machines: Machines, seeds: Sequence[int], *, with_keras: bool) -> dict[str, list[Run]]:
    runs = {"psserver, a PyTorch loop": _loop(task, machines, seeds)}
    if with_keras:
        runs["psserver, rounds"] = _rounds(task, machines, seeds)
        runs["psserver, step by step"] = _tuned(task, partial(cluster.step_by_step, machines=machines), seeds)
    hooks = {"PyTorch DDP with PowerSGD": "powersgd", "Accelerate's LocalSGD": "localsgd", "PyTorch DDP": "plain"}
    for name, hook in hooks.items():
        # Its result does not depend on timing, so one run on the links gives the time of all.
        quick = partial(ddp.train, machines=machines._replace(megabits=None), hook=hook)
        untimed = _tuned(task.but(step_seconds=0.0), quick, seeds)
        timed = ddp.train(task.but(rate=untimed[0]["rate"]), machines, hook)
        runs[name] = [run | {"seconds": timed["seconds"], "curve": timed["curve"]} for run in untimed]
    for name, each in runs.items():
        report(f"{name}, learning rate {each[0]['rate']:g}", task, each)
    return runs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, "peers"], default=[*CASES, "peers"])
    parser.add_argument("--models", nargs="+", choices=["cnn", "mlp"], default=["cnn", "mlp"])
    parser.add_argument("--seeds", nargs="+", type=int, default=alone.SEEDS)
    parser.add_argument("--scale", type=int, choices=[1, 2], default=1, help="2 if a step takes over 10 ms of CPU")
    parser.add_argument("--pytorch", action="store_true", help="train PyTorch loops alone, and no Keras model")
    parser.add_argument("--plot", metavar="PNG", help="of the peers")
    args = parser.parse_args()
    for name in args.cases:
        settings = [CASES.get(name, Case()).of(model, args.scale) for model in args.models]
        if name != "peers":
            for task, machines in settings:
                report(name, task, (_loop if args.pytorch else _rounds)(task, machines, args.seeds))
            continue
        runs = {task: peers(task, machines, args.seeds, with_keras=not args.pytorch) for task, machines in settings}
        if args.plot:
            plot.draw(runs, settings[0][1], args.plot)


if __name__ == "__main__":
    main()
