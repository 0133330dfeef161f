"""How many shards, and which codec, keep workers from waiting. docs/performance.md explains it."""

import argparse
import math
from typing import NamedTuple

from psserver.limits import SHARDS

GOODPUT = 0.83  # of a link's nominal rate, when both directions are busy
CALL_SECONDS = 0.0005  # of ps 0's processor for each exchange, whatever its size
SHARDED_CALL_SECONDS, FOLLOWER_SECONDS = 0.0018, 0.00027  # the same with several ps, and for each of the others


class Codec(NamedTuple):
    ratio: float
    seconds_per_million: float  # of a ps's processor for an exchange of a million weights, with Adam


# Ratios from `psctl bench`, and times from `benchmarks.shards costs`.
CODECS = {
    "raw": Codec(1, 0.007),
    "lossless": Codec(1.15, 0.013),
    "bf16": Codec(2, 0.008),
    "int8": Codec(4.5, 0.012),
    "topk": Codec(110, 0.009),
}


def link_rate(weights: float, codec: str, megabits: float) -> float:
    """Exchanges a second that one full-duplex link carries."""
    return GOODPUT * megabits * 1e6 / 8 / (4 * weights / CODECS[codec].ratio)


def processor_rate(weights: float, codec: str, shards: int) -> float:
    calls = CALL_SECONDS if shards == 1 else SHARDED_CALL_SECONDS + FOLLOWER_SECONDS * (shards - 1)
    return 1 / (calls + CODECS[codec].seconds_per_million * weights / 1e6 / shards)


def capacity(weights: float, codec: str, megabits: float, shards: int, workers: int = 0) -> float:
    """Exchanges a second. Each worker's heartbeat is a call each second too."""
    spare = 1 - workers * CALL_SECONDS
    return min(shards * link_rate(weights, codec, megabits), spare * processor_rate(weights, codec, shards))


def plan(weights: float, megabits: float, workers: int, step: float) -> tuple[int, str, int]:
    """The fewest local steps, and then the fewest shards, with the most exact codec that needs no more."""
    for local_steps in (2**power for power in range(20)):
        each = 1 / (step * local_steps)
        for shards in range(1, min(SHARDS, math.ceil(workers / 2)) + 1):
            for codec in CODECS:
                # With topk a worker gets every version's delta since its last, so its download grows with the team.
                shared = min(workers, CODECS[codec].ratio / CODECS["lossless"].ratio) if codec == "topk" else 1
                link = megabits / shared
                if (
                    link_rate(weights, codec, link) >= each
                    and capacity(weights, codec, link, shards, workers) >= workers * each
                ):
                    return shards, codec, local_steps
    raise ValueError("no number of local steps is enough")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=float, nargs="+", default=[1e6, 25e6])
    parser.add_argument("--megabits", type=float, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 10, 100, 1000])
    parser.add_argument("--step", type=float, default=0.25, help="seconds for one batch")
    args = parser.parse_args()
    print("| Weights | Link |", *(f"{workers:,} workers |" for workers in args.workers))
    print("|---" * (2 + len(args.workers)) + "|")
    for weights in args.weights:
        for megabits in args.megabits:
            plans = (plan(weights, megabits, workers, args.step) for workers in args.workers)
            cells = (
                f"{shards} ps, `{codec}`{f', {steps} local steps' * (steps > 1)} |" for shards, codec, steps in plans
            )
            print(f"| {weights / 1e6:g} million | {megabits:,g} Mbit/s |", *cells)


if __name__ == "__main__":
    main()
