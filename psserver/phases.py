"""The phases that a stopwatch times, and the parts of a worker's step that they add up to."""

from collections.abc import Mapping

import idl

PHASES = ("data", "compute", "encode", "upload", "download", "decode", "apply", "wait")

# The last three are the step's wait: for a transfer, for the codec, and for a lease or other workers.
PARTS = ("data", "compute", "network", "codec", "idle")

Timings = Mapping[str, idl.Timing]


def step_parts(now: Timings, before: Timings) -> dict[str, float]:
    """Seconds in each part of the mean step between two readings. Empty if there was no step."""
    nothing = idl.Timing(count=0, total=0, hidden=0, p50=0, p99=0)

    def exposed(*phases: str) -> float:
        pairs = [(now.get(phase, nothing), before.get(phase, nothing)) for phase in phases]
        return sum(max(0.0, (a.total - a.hidden) - (b.total - b.hidden)) for a, b in pairs)

    if (steps := now.get("compute", nothing).count - before.get("compute", nothing).count) <= 0:
        return {}
    wait, network, codec = exposed("wait"), exposed("upload", "download"), exposed("encode", "decode")
    share = min(1.0, wait / (network + codec or 1))  # an upload and a download may run in the same wait
    seconds = (exposed("data"), exposed("compute"), share * network, share * codec, max(0.0, wait - network - codec))
    return {part: min(value / steps, 1e9) for part, value in zip(PARTS, seconds, strict=True)}
