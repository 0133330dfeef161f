"""Two workers behind one 100 Mbit/s link (network namespaces and `tc`; needs root), on Fashion-MNIST."""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import harness
from psserver import Client, PredictClient
from psserver.config.job import Job
from psserver.data import load

BASELINE = ("--codec", "raw", "--blocking", "--prefetch", "off")
_SCORED = 2000  # test images behind each point of a curve


def watch(address: str, data: str, seconds: float, every: float) -> None:
    """Runs beside the ps, so that its calls stay off the link. Prints (seconds, samples, accuracy) as JSON."""
    test, points = load.for_job(Job(data=data, seed=0)).test, []
    with Client(address, timeout=300) as client, PredictClient(address) as predictor:
        while client.get_global_status().updates_applied < 4:  # both workers are under way
            time.sleep(0.01)
        began, first = time.monotonic(), client.get_global_status().samples_applied
        for due in np.arange(0, seconds + every / 2, every):
            time.sleep(max(0, began + due - time.monotonic()))
            at, samples = time.monotonic() - began, client.get_global_status().samples_applied - first
            accuracy = None
            if every < seconds:
                accuracy = np.mean(predictor.predict(test.x[:_SCORED]).outputs.argmax(axis=1) == test.y[:_SCORED])
            points.append((at, samples, accuracy))
    print(json.dumps(points))


def observe(data: str, flags: tuple[object, ...], seconds: float, every: float) -> list[list[float]]:
    with harness.link(100) as placement, harness.running_job(["--data", data, *flags], 2, placement):
        program = f"from benchmarks.slow_link import watch; watch{placement.address, data, seconds, every}"
        output = subprocess.check_output([*placement.ps, sys.executable, "-c", program])
    points: list[list[float]] = json.loads(output)
    return points


def rates(data: str) -> None:
    with contextlib.ExitStack() as stack:
        jobs = [
            stack.enter_context(
                harness.contender(["--data", data, "--codec", "topk"], 2, stack.enter_context(harness.link(speed)))
            )
            for speed in (None, 100)
        ]
        free, shaped = harness.rates_in_turns(jobs)
    # One of its steps is longer than a turn, and the link alone sets its pace.
    at, samples, _ = observe(data, ("--epochs", 20, *BASELINE), 20, 20)[-1]
    print(f"topk: {free:,.0f} samples/s unshaped, {shaped:,.0f} at 100 Mbit/s: {shaped / free:.0%}")
    print(f"{' '.join(BASELINE)}: {samples / at:,.0f} samples/s there; topk is {shaped * at / samples:.0f} times that")


def curves(data: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for codec in ("raw", "lossless", "bf16", "int8", "topk"):
        # A constant rate: under the default warm-up, the slow codecs would never reach theirs.
        flags = ("--epochs", 20, "--codec", codec, "--learning-rate", 0.001)
        at, samples, accuracy = zip(*observe(data, flags, 40, 4), strict=True)
        axes.plot(at, accuracy, marker=".", label=f"{codec} ({samples[-1] / at[-1]:,.0f} samples/s)")
        print(
            f"  {codec}: {samples[-1] / at[-1]:,.0f} samples/s, accuracy {accuracy[-1]:.3f} at {at[-1]:.0f} s",
            flush=True,
        )
    axes.set(xlabel="seconds of training", ylabel=f"accuracy on {_SCORED:,} test images", ylim=(0, 1))
    axes.set_title("Fashion-MNIST, two workers behind one 100 Mbit/s link")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(Path(__file__).parents[1] / "docs" / "slow-link.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["rates", "curves"])
    parser.add_argument("--data", default=harness.FASHION)
    args = parser.parse_args()
    {"rates": rates, "curves": curves}[args.measure](args.data)


if __name__ == "__main__":
    main()
