"""Whole jobs, with the built-in CNN on Fashion-MNIST unless they say otherwise. Each measure runs its own baseline."""

import argparse
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import harness
from psserver.config.addresses import free_address

Summary = dict[str, Any]
SEEDS = (0, 1, 2)


def job(data: str, workers: int, *flags: object, model: str = "cnn") -> Summary:
    s = harness.train(["--model", model, "--data", data, *flags], workers)
    print(
        f"  {workers} worker(s) {' '.join(map(str, flags))}: accuracy {s['test_accuracy']:.4f}, "
        f"{s['samples_applied']:,} samples at {s['samples_per_second']:,.0f}/s, {_traffic(s) / 1e6:,.0f} MB, "
        f"staleness {s['mean_staleness']:.1f}, push hits {s['prefetch_hit_rate']:.0%}",
        flush=True,
    )
    return s


def _fit_command(data: str, *flags: object) -> list[str]:
    return [sys.executable, "-m", "benchmarks.fit", "--data", data, *map(str, flags)]


def fit(data: str, *flags: object) -> Summary:
    accuracy = float(subprocess.check_output(_fit_command(data, *flags)))
    print(f"  model.fit {' '.join(map(str, flags))}: accuracy {accuracy:.4f}", flush=True)
    return {"test_accuracy": accuracy}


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
    placement = harness.Placement(str(free_address()), second, first)
    command = [*first, *_fit_command(data, "--epochs", 1000, "--count")]
    with (
        harness.started(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | harness.ONE_THREAD
        ) as plain,
        harness.contender(["--data", data, "--codec", "raw"], 1, placement) as job,
    ):
        ours, reference = harness.rates_in_turns([job, ([plain], harness.under_way(plain))])
    print(f"one worker {ours:,.0f} samples/s, model.fit {reference:,.0f}: {ours / reference:.0%}")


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


def against_fit(data: str, model: str, epochs: int) -> None:
    flags = ("--epochs", epochs, "--seed")
    ours = [job(data, 2, *flags, seed, model=model) for seed in SEEDS]
    plain = [fit(data, "--model", model, *flags, seed) for seed in SEEDS]
    print(f"mean accuracy: 2 workers {_accuracy(ours):.4f}, model.fit {_accuracy(plain):.4f}")


def cnn(data: str) -> None:
    against_fit(data, "cnn", 10)


def batch_norm(data: str) -> None:
    against_fit(data, f"{Path(__file__).parents[1]}/examples/models.py:batch_norm", 2)


def main() -> None:
    measures = {
        f.__name__.replace("_", "-"): f
        for f in (traffic, pinned, four_workers, long_topk, local_steps, cnn, batch_norm)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--data", default=harness.FASHION)
    args = parser.parse_args()
    measures[args.measure](args.data)


if __name__ == "__main__":
    main()
