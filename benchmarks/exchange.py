"""One exchange (raw, SGD) against a bare socket loop and other peers, taking turns in one run."""

import argparse
import contextlib
import os
import socket
import statistics
import sys
import time

import numpy as np

from benchmarks.peers import PEERS, RATE
from psserver.limits import MIB

# These listen on every interface, or look for outside hosts.
_NEED_ISOLATION = {"tensorflow", "ray"}
_TURNS = 15


def isolate() -> None:
    """Run again in network and PID namespaces of our own, so that nothing leaves and all ends together."""
    if [name for _, name in socket.if_nameindex()] != ["lo"] or os.getpid() > 10:
        unshare = ["unshare", "-n", "-p", "-f", "--mount-proc", "--kill-child", "sh", "-c"]
        again = ['ip link set lo up; "$@"', "-", sys.executable, "-m", "benchmarks.exchange", *sys.argv[1:]]
        os.execvp("unshare", unshare + again)


def measure(names: list[str], mebibytes: int) -> dict[str, float]:
    """Median seconds. Each turn starts with one exchange that is not timed."""
    gradient = np.random.default_rng(0).standard_normal(mebibytes * MIB // 4, np.float32)
    rounds = max(3, 160 // mebibytes)
    times: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        exchanges = {name: stack.enter_context(PEERS[name](len(gradient))) for name in names}
        for turn in range(1, _TURNS + 1):
            for name, exchange in exchanges.items():
                weights = exchange(gradient)
                for _ in range(rounds):
                    began = time.perf_counter()
                    weights = exchange(gradient)
                    times[name].append(time.perf_counter() - began)
                expected = -RATE * turn * (rounds + 1) * gradient[-1000:]
                np.testing.assert_allclose(weights[-1000:], expected, rtol=1e-3, err_msg=name)
    return {name: statistics.median(values) for name, values in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, nargs="+", default=[4, 100])
    parser.add_argument(
        "--peers", nargs="*", default=[], choices=["thriftpy2", *_NEED_ISOLATION], help="some need root"
    )
    args = parser.parse_args()
    if _NEED_ISOLATION & set(args.peers):
        isolate()
    for mebibytes in args.mib:
        medians = measure(["bare", "psserver", *args.peers], mebibytes)
        for name, seconds in medians.items():
            label = "ray (shared memory)" if name == "ray" else name
            print(f"{mebibytes:4} MiB  {label:20}{seconds * 1e3:9.2f} ms {seconds / medians['bare']:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
