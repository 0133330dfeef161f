"""What `--durable` costs. Give it a folder on a real disk as $TMPDIR. Any of `updates`, `restart` and `rounds`."""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

from benchmarks.harness import await_line, command, plain_store, started
from psserver import Client
from psserver.config.addresses import free_address

_CLIENTS, _SECONDS, _TURNS = 16, 5, 3


def _upload(address: str, begin: float) -> int:
    gradient, count = {"w": np.ones(100, "f4")}, 0
    with Client(address) as client:
        client.initialize(gradient)
        time.sleep(max(0, begin - time.time()))
        while time.time() < begin + _SECONDS:
            client.upload(gradient)
            count += 1
    return count


def updates() -> None:
    rates: dict[str, list[float]] = {"--no-durable": [], "--durable": []}
    with multiprocessing.Pool(_CLIENTS) as pool:
        for flag in [*rates] * _TURNS:
            with plain_store(flag) as (address, _):
                rates[flag].append(sum(pool.starmap(_upload, [(address, time.time() + 1)] * _CLIENTS, 1)) / _SECONDS)
    plain, durable = map(statistics.median, rates.values())
    print(f"{_CLIENTS} clients: {durable:,.0f} updates/s, {durable / plain:.0%} of {plain:,.0f}", flush=True)


def restart() -> None:
    """The ps is killed after each number of uploads, so at every length of the log."""
    address, gradient, times = str(free_address()), {"w": np.ones(100 << 18, "f4")}, []
    with tempfile.TemporaryDirectory() as out:
        arguments = command("ps-daemon", "--cluster-spec", address, "--model=none", "--durable", "--out", out)
        for uploads in range(1, 9):
            began = time.monotonic()
            with started(arguments, stdout=subprocess.PIPE) as ps:
                await_line(ps, "listening on")
                with Client(address) as client:
                    times.append(time.monotonic() - began)
                    client.initialize(gradient)
                    for _ in range(uploads):
                        client.upload(gradient)
    print(
        f"100 MiB of weights: serves again after {max(times[1:]):.2f} s at worst {np.round(times[1:], 2)}", flush=True
    )


def rounds() -> None:
    """The speed-up benchmark's four equal workers. Needs root."""
    from benchmarks.speedup import cluster
    from benchmarks.speedup.task import Task

    task, machines = Task("mlp", "adam", 0.001, step_seconds=0.05), cluster.Machines((1, 1, 1, 1), 100)
    plain, durable = (cluster.train(task, machines, "padded", [flag]) for flag in ("--no-durable", "--durable"))
    speed = plain["seconds"] / durable["seconds"]
    print(f"rounds: {speed:.1%} of the speed, at a loss of {durable['loss']:.4f} against {plain['loss']:.4f}")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("updates", "restart", "rounds"):
        {"updates": updates, "restart": restart, "rounds": rounds}[part]()
