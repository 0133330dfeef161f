"""Memory and descriptors over many calls and reconnections, and over a long job."""

import argparse
import subprocess
import time

import numpy as np
import psutil

from benchmarks import harness
from psserver import Client, PredictClient
from psserver.config.addresses import free_address
from psserver.limits import MIB
from psserver.wire.codecs import BY_NAME


def _usage(process: subprocess.Popen[str]) -> str:
    handle = psutil.Process(process.pid)
    return f"{handle.memory_info().rss / MIB:7.1f} MiB {handle.num_fds():3} descriptors"


def calls() -> None:
    """1,000 clients in turn make 100 calls each, through every codec and kind of prefetch."""
    values, codecs = {"w": np.random.default_rng(0).standard_normal(50_000, np.float32)}, list(BY_NAME)
    with harness.plain_store("--optimizer", "adam", "--checkpoint-every", 1) as (address, ps):
        for count in range(1, 1001):
            with Client(address, codecs[count % len(codecs)], ("off", "eager", "timed")[count % 3]) as client:
                client.initialize(values)
                client.get_global_status()
                client.upload(values)
                client.download(["w"])
                for _ in range(32):
                    client.non_blocking_upload(values)
                    client.download()
                    client.exchange(values)
            if count % 200 == 0:
                print(f"{100 * count:7,} calls, {count:5,} reconnections: ps {_usage(ps)}", flush=True)


def training() -> None:
    """The default job for over 5,000 steps, with inference and checkpoints going on."""
    placement = harness.Placement(str(free_address()))
    with (
        harness.running_job(["--epochs", 240, "--checkpoint-every", 1], 1, placement) as (_, (ps, worker)),
        Client(placement.address, timeout=120) as client,
        PredictClient(placement.address) as predictor,
    ):
        for steps in range(1000, 5001, 1000):
            while (step := client.get_global_status().version.step) < steps:
                predictor.predict(np.zeros((1 + step % 7, 8, 8)))
                time.sleep(0.1)
            print(f"{steps:5,} steps: ps {_usage(ps)}, worker {_usage(worker)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["calls", "training"])
    {"calls": calls, "training": training}[parser.parse_args().measure]()


if __name__ == "__main__":
    main()
