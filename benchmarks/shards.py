"""`links`: exchanges a second with each ps behind its own 100 Mbit/s link (needs root).
`clients`: updates a second of one ps with 4 clients and with 100.
`costs`: the processor time of ps 0 for an exchange, from which the cost model has its constants.
"""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from benchmarks import cost_model, harness
from psserver import Client
from psserver.config.addresses import free_address
from psserver.config.security import TOKEN_VARIABLE

WEIGHTS, CLIENTS, SECONDS = 813_258, 8, 20  # as in the built-in CNN
FEATURES, RATE, PROCESSES = 100, 0.125, 4


@contextlib.contextmanager
def servers(
    addresses: Sequence[str], prefixes: Sequence[Sequence[str]], *flags: object
) -> Iterator[list[subprocess.Popen[str]]]:
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        (spec := Path(out, "spec.json")).write_text(json.dumps({"ps": addresses}))
        common = ("--cluster-spec", spec, "--model", "none", "--out", out, "--checkpoint-every", 1e6, *flags)
        commands = (
            [*prefix, *harness.command("ps-daemon", *common, "--index", i)] for i, prefix in enumerate(prefixes)
        )
        yield [stack.enter_context(harness.started(command)) for command in commands]


def exchanges_per_second(address: str, codec: str) -> None:
    gradient = {"w": np.random.default_rng(0).standard_normal(WEIGHTS, np.float32)}

    def work(_: int) -> list[float]:
        ends = []
        with Client(address, codec) as client:
            while time.monotonic() < start + SECONDS:
                client.exchange(gradient)
                ends.append(time.monotonic())
        return ends

    with Client(address) as first:
        first.initialize(gradient)
        first.download()
    start = time.monotonic() + 5  # by then the clients no longer move as one
    with ThreadPoolExecutor(CLIENTS) as pool:
        print(sum(start <= end < start + SECONDS for ends in pool.map(work, range(CLIENTS)) for end in ends) / SECONDS)


def links() -> None:
    os.environ[TOKEN_VARIABLE], rates = secrets.token_hex(), {}
    for count, codec in ((1, "raw"), (2, "raw"), (4, "raw"), (1, "bf16"), (2, "bf16")):
        with harness.star(count, 100) as (centre, leaves):
            addresses = [leaf.address for leaf in leaves]
            with servers(addresses, [leaf.ps for leaf in leaves]):
                program = f"from benchmarks.shards import exchanges_per_second as f; f{addresses[0], codec}"
                rate = rates[count, codec] = float(subprocess.check_output([*centre, sys.executable, "-c", program]))
        expected = cost_model.capacity(WEIGHTS, codec, 100, count)
        print(
            f"{count} ps, {codec}: {rate:.2f} exchanges/s, {rate / rates[1, codec]:.2f}x; modelled {expected:.2f}",
            flush=True,
        )


def _regress(address: str, threads: int, start: float, stop: float, _: int) -> tuple[int, int]:
    """Its updates in all, and those between `start` and `stop`."""

    def work(seed: int) -> list[float]:
        x = np.random.default_rng(seed).standard_normal((32, FEATURES))
        y, ends = x.sum(axis=1) > 0, []
        with Client(address) as client:
            w = client.download()["w"]
            while time.monotonic() < stop:
                gradient = x.T @ (1 / (1 + np.exp(-x @ w)) - y) / len(y)
                w = client.exchange({"w": gradient, "count": -1 / RATE})["w"]
                ends.append(time.monotonic())
        return ends

    with ThreadPoolExecutor(threads) as pool:
        ends = [end for own in pool.map(work, range(threads)) for end in own]
    return len(ends), sum(start <= end < stop for end in ends)


def clients() -> None:
    acknowledged, counted = 0, {4: 0, 100: 0}
    with harness.plain_store("--learning-rate", RATE) as (address, _), ProcessPoolExecutor(PROCESSES) as pool:
        with Client(address) as client:
            client.initialize({"w": np.zeros(FEATURES, np.float32), "count": np.float64(0)})
        for count in [*counted] * 5:
            start = time.monotonic() + 2
            for every, timed in pool.map(
                partial(_regress, address, count // PROCESSES, start, start + 2), range(PROCESSES)
            ):
                acknowledged += every
                counted[count] += timed
        with Client(address) as client:
            applied = int(client.download()["count"])
    print(
        f"4 clients: {counted[4] / 10:,.0f} updates/s; 100: {counted[100] / 10:,.0f}: {counted[100] / counted[4]:.0%}"
    )
    print(f"{acknowledged:,} updates acknowledged, {applied:,} in the weights")


def costs() -> None:
    cases = [(count, 100, "raw") for count in (1, 2, 4, 8)]
    for count, weights, codec in [*cases, *((1, 10**6, codec) for codec in cost_model.CODECS), (4, 10**6, "lossless")]:
        addresses, random = [str(free_address()) for _ in range(count)], np.random.default_rng(0)
        gradients = [{"w": random.standard_normal(weights, np.float32)} for _ in range(4)]
        with (
            servers(addresses, [()] * count, "--optimizer", "adam") as (first, *_),
            Client(addresses[0], codec) as client,
        ):
            client.initialize(gradients[0])
            client.exchange(gradients[0])
            rounds, before = 2000 if weights == 100 else 200, sum(psutil.Process(first.pid).cpu_times()[:2])
            for turn in range(rounds):
                client.exchange(gradients[turn % 4])
            spent = (sum(psutil.Process(first.pid).cpu_times()[:2]) - before) / rounds
        expected = 1 / cost_model.processor_rate(weights, codec, count)
        print(
            f"{count} ps, {weights:,} weights, {codec}: {1e3 * spent:.2f} ms; modelled {1e3 * expected:.2f}", flush=True
        )


def main() -> None:
    measures = {function.__name__: function for function in (links, clients, costs)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()


if __name__ == "__main__":
    main()
