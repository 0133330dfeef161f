"""Eight clients with steps of 100 to 400 ms and 5% jitter against a real ps: `timed` against `eager`."""

import argparse
import bisect
import random
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks import harness
from psserver import Client, PredictClient

CLIENTS = 8
WEIGHTS = 813_258  # as in the built-in CNN


@dataclass
class Trace:
    needs: list[tuple[float, str]] = field(default_factory=list)
    uses: list[tuple[float, int]] = field(default_factory=list)  # when, and of which step
    applied: list[float] = field(default_factory=list)  # when each receipt came
    forecasts: list[tuple[float, float, str]] = field(default_factory=list)  # asked, answered, and who


def _work(address: str, prefetch: str, until: float, index: int) -> Trace:
    trace = Trace()
    name, period, jitter = f"client-{index}", 0.1 + 0.3 * index / (CLIENTS - 1), random.Random(index)
    gradient = {"w": np.ones(WEIGHTS, np.float32)}
    with Client(address, prefetch=prefetch, name=name) as client, PredictClient(address) as predictor:
        client.initialize(gradient)
        while time.monotonic() < until:
            trace.needs.append((time.monotonic(), name))
            step = client.download().version.step
            began = time.monotonic()
            trace.uses.append((began, step))
            time.sleep(0.005)  # so that the ps has heard of this step; the question is who comes after it
            asked, arrivals = time.monotonic(), predictor.forecast()
            if arrivals:
                trace.forecasts.append((asked, time.monotonic(), arrivals[0].worker))
            time.sleep(max(0, began + jitter.gauss(period, 0.05 * period) - time.monotonic()))
            client.non_blocking_upload(gradient).add_done_callback(lambda _: trace.applied.append(time.monotonic()))
    return trace


def measure(prefetch: str, seconds: float) -> float:
    with harness.plain_store() as (address, _), ProcessPoolExecutor(CLIENTS) as pool:
        traces = list(pool.map(partial(_work, address, prefetch, time.monotonic() + seconds), range(CLIENTS)))
        with Client(address) as client:
            status = client.get_global_status()
    trace = Trace(**{name: sorted(item for t in traces for item in getattr(t, name)) for name in vars(Trace())})
    needs, applied = trace.needs, trace.applied
    behind = statistics.mean(max(0, bisect.bisect(applied, at) - step) for at, step in trace.uses)
    judged = [forecast for forecast in trace.forecasts if forecast[1] < needs[-1][0]]
    asked, answered = (statistics.mean(needs[bisect.bisect(needs, (f[i],))][1] == f[2] for f in judged) for i in (0, 1))
    downloads = status.stopwatch["download"]["count"]
    print(
        f"{prefetch:6} {len(needs):,} steps: weights in time {status.prefetch_hit_rate:.1%}, "
        f"{downloads / len(needs):.2f} transfers a step, {behind:.2f} versions behind when used, "
        f"next worker named {asked:.1%} (next after the answer is read: {answered:.1%})",
        flush=True,
    )
    return behind


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    seconds = parser.parse_args().seconds
    timed, eager = (measure(prefetch, seconds) for prefetch in ("timed", "eager"))
    print(f"timed is {timed / eager:.2f} times as far behind as eager")


if __name__ == "__main__":
    main()
