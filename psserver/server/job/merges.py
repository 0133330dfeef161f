"""Merges each round when it is due. No call does that, since the call that is awaited may never come."""

import math
import time

from psserver.server.job.lifecycle import Lifecycle
from psserver.server.shards.sole import Sole
from psserver.timing import Stopwatch


def keep_merging(role: Sole, lifecycle: Lifecycle, stopwatch: Stopwatch) -> None:
    rounds = role.store.rounds
    assert rounds is not None
    while True:
        if (seconds := math.inf if lifecycle.closed else rounds.merge_at() - time.monotonic()) > 0:
            lifecycle.changes.wait(seconds)
            continue
        with role.writer:
            if not lifecycle.closed:  # the last checkpoint holds every delta that was acknowledged
                with stopwatch.measure("apply"):
                    role.store.merge()
        lifecycle.notify()
