"""An update of 1,000 rows (Adagrad, 8 values a row) in a table of 100,000 rows and of 10 million, taking turns."""

import contextlib
import statistics
import time

import numpy as np

from benchmarks import harness
from psserver import Client

SIZES, TOUCHED, WIDTH = (100_000, 10_000_000), 1000, 8


def main() -> None:
    random, gradient = np.random.default_rng(0), np.ones((TOUCHED, WIDTH), np.float32)
    times: dict[tuple[str, int], list[float]] = {}
    with contextlib.ExitStack() as stack:
        clients = {}
        for size in SIZES:
            address, _ = stack.enter_context(harness.plain_store("--optimizer", "adagrad"))
            clients[size] = stack.enter_context(Client(address))
            clients[size].initialize({"t": np.zeros((size, WIDTH), np.float32)}, tables=["t"])
        for _ in range(1000):
            for size, client in clients.items():
                for call in (client.upload, client.exchange):
                    ids, began = random.choice(size, TOUCHED, replace=False), time.perf_counter()
                    call({"t": gradient}, rows={"t": ids})
                    times.setdefault((call.__name__, size), []).append(time.perf_counter() - began)
    for name in ("upload", "exchange"):
        small, large = (1e3 * statistics.median(times[name, size]) for size in SIZES)
        print(f"{name}: {small:.2f} ms with {SIZES[0]:,} rows, {large:.2f} ms with {SIZES[1]:,}: {large / small:.2f}x")


if __name__ == "__main__":
    main()
