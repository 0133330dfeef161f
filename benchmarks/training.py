"""Whole jobs with the built-in CNN on Fashion-MNIST. Each measure runs its own baseline."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from benchmarks import harness
from psserver.launch.local import free_address

Summary = dict[str, Any]
SEEDS = (0, 1, 2)


def job(data: str, workers: int, *flags: object, placement: harness.Placement | None = None) -> Summary:
    s = harness.train(["--data", data, *flags], workers, placement)
    print(
        f"  {workers} worker(s) {' '.join(map(str, flags))}: accuracy {s['test_accuracy']:.4f}, "
        f"{s['samples_applied']:,} samples at {s['samples_per_second']:,.0f}/s, {_traffic(s) / 1e6:,.0f} MB, "
        f"staleness {s['mean_staleness']:.1f}, push hits {s['prefetch_hit_rate']:.0%}",
        flush=True,
    )
    return s


def fit(data: str, *flags: object, prefix: Sequence[str] = ()) -> Summary:
    command = [*prefix, sys.executable, "-m", "benchmarks.fit", "--data", data, *map(str, flags)]
    environment = os.environ | (harness.ONE_THREAD if prefix else {})
    s: Summary = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout)
    print(
        f"  model.fit {' '.join(map(str, flags))}: {s['test_accuracy']:.4f}, {s['samples_per_second']:,.0f}/s",
        flush=True,
    )
    return s


def _traffic(summary: Summary) -> int:
    return int(summary["bytes_up"] + summary["bytes_down"])


def _accuracy(runs: list[Summary]) -> float:
    return statistics.mean(float(run["test_accuracy"]) for run in runs)


def traffic(data: str) -> None:
    raw, topk = ([job(data, 2, "--epochs", 3, "--codec", c, "--seed", s) for s in SEEDS] for c in ("raw", "topk"))
    print(f"topk sends {sum(map(_traffic, raw)) / sum(map(_traffic, topk)):.0f} times fewer bytes than raw")
    print(f"mean accuracy: raw {_accuracy(raw):.4f}, topk {_accuracy(topk):.4f}")


def pinned(data: str) -> None:
    first, second = (("taskset", "-c", str(core)) for core in sorted(os.sched_getaffinity(0))[:2])
    ratios = []
    for _ in range(3):
        reference = fit(data, "--epochs", 1, prefix=first)
        ours = job(
            data, 1, "--epochs", 1, "--codec", "raw", placement=harness.Placement(str(free_address()), second, first)
        )
        ratios.append(ours["samples_per_second"] / reference["samples_per_second"])
    print(f"one worker runs at {statistics.median(ratios):.0%} of model.fit's rate (median of three pairs)")


def four_workers(data: str) -> None:
    ours = [job(data, 4, "--epochs", 3, "--seed", seed) for seed in SEEDS]
    plain, cosine = ([fit(data, "--seed", seed, *flags) for seed in SEEDS] for flags in ((), ("--cosine",)))
    print(f"mean accuracy: 4 workers {_accuracy(ours):.4f}, model.fit {_accuracy(plain):.4f}, ", end="")
    print(f"model.fit with our schedule {_accuracy(cosine):.4f}")


def long_topk(data: str) -> None:
    job(data, 2, "--epochs", 12, "--codec", "topk")


def local_steps(data: str) -> None:
    for steps in (1, 4, 16):
        job(data, 2, "--epochs", 3, "--local-steps", steps)


def main() -> None:
    measures = {f.__name__.replace("_", "-"): f for f in (traffic, pinned, four_workers, long_topk, local_steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", default=harness.FASHION)
    args = parser.parse_args()
    measures[args.measure](args.data)


if __name__ == "__main__":
    main()
