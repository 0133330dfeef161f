"""`cost`: samples a second with every instrument on and read, against a job with none, ± one standard error.
`startup`: how long `psctl --help` and `psctl status` take.
`causes`: what status and the page say of a slowed worker, and of a slow link (needs root).
"""

import argparse
import json
import os
import re
import signal
import statistics
import subprocess
import sys
import time
import urllib.request

from benchmarks import harness
from psserver import Client
from psserver.config.addresses import free_address
from psserver.config.security import TOKEN_VARIABLE

FLAGS = ("--data", harness.FASHION, "--evaluate-every", 0)


def fetch(url: str) -> str:
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ[TOKEN_VARIABLE]}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return str(response.read().decode())


def watch(address: str, port: int) -> None:
    """As an open page, `psctl status --watch` and a hasty Prometheus do."""
    with Client(address) as client:
        while True:
            fetch(f"http://127.0.0.1:{port}/")
            fetch(f"http://127.0.0.1:{port}/metrics")
            for _ in range(2):
                client.get_global_status()
                time.sleep(1)


def cost() -> None:
    port, full = free_address().port, harness.Placement(str(free_address()))
    without = (sys.executable, "-m", "benchmarks.bare")
    with (
        harness.contender([*FLAGS, "--timeline", "--http-port", port], 2, full) as (workers, samples),
        harness.started(
            [sys.executable, "-c", f"from benchmarks.observing import watch; watch{full.address, port}"]
        ) as reader,
        harness.contender(FLAGS, 2, harness.Placement(str(free_address()), without, without)) as bare,
    ):
        rates = [harness.rates_in_turns([([*workers, reader], samples), bare], 10) for _ in range(12)]
    losses = [1 - on / off for on, off in rates]
    on, off = map(statistics.mean, zip(*rates, strict=True))
    print(f"{on:,.0f} samples/s with all instruments, {off:,.0f} with none: ", end="")
    print(f"they cost {statistics.mean(losses):.1%} ± {statistics.stdev(losses) / len(losses) ** 0.5:.1%}")


def startup() -> None:
    with harness.plain_store() as (address, _):
        for arguments in (["--help"], ["status", "--cluster-spec", address]):
            times = []
            for _ in range(11):
                began = time.perf_counter()
                subprocess.run(harness.command("psctl", *arguments), check=True, capture_output=True)
                times.append(time.perf_counter() - began)
            print(f"psctl {arguments[0]}: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")


def _tell(placement: harness.Placement, port: int) -> None:
    status = harness.command("psctl", "status", "--cluster-spec", placement.address)
    print(subprocess.check_output([*placement.ps, *status], text=True))
    url = f"http://{placement.address.partition(':')[0]}:{port}/"
    program = f"from benchmarks.observing import fetch; print(fetch({json.dumps(url)}))"
    page = subprocess.check_output([*placement.ps, sys.executable, "-c", program], text=True)
    print("the page:", *re.findall(r"<p>((?:bottleneck|straggler).*?)</p>", page), "", sep="\n  ", flush=True)


def causes() -> None:
    port, placement = free_address().port, harness.Placement(str(free_address()))
    with harness.contender([*FLAGS, "--http-port", port], 2, placement) as ((_, slowed), _):
        for _ in range(600):  # it runs for a fifth of the time
            slowed.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            slowed.send_signal(signal.SIGCONT)
            time.sleep(0.005)
        slowed.send_signal(signal.SIGSTOP)
        _tell(placement, port)
    with harness.link(100) as placement, harness.contender([*FLAGS, "--http-port", port], 2, placement):
        time.sleep(8)
        _tell(placement, port)


def main() -> None:
    measures = {function.__name__: function for function in (cost, startup, causes)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    measures[parser.parse_args().measure]()


if __name__ == "__main__":
    main()
