"""What the cluster gave: its samples a second against its fastest worker's, and where the rest of the time went.

The ratio is no speed-up, which is measured to the same loss.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import idl
from psserver.phases import step_parts

_NO_FASTER = 1.05  # a smaller ratio would read as 1.0
_WORTH_NAMING = 0.005
_BUSY = 0.6  # of a machine's cores, from which its workers slow each other
_LOSSES = {
    "slower_workers": "to slower workers' steps",
    "network": "to transfers",
    "codec": "to the codec",
    "idle": "to waiting for each other",
    "outside_steps": "outside the steps (joining, validation, callbacks)",
}


def measure(status: idl.Status) -> dict[str, Any] | None:
    """Compares the job with the pace of its fastest worker's own steps. Returns None unless two workers have steps."""
    samples, seconds = Counter[str](), defaultdict[str, Counter[str]](Counter)
    for worker in status.workers:  # one that was started again keeps its name
        if worker.report and (step := step_parts(worker.report.stopwatch, {})):
            steps = worker.report.stopwatch["compute"].count
            samples[worker.name] += worker.totals.samples_applied
            seconds[worker.name].update({part: steps * each for part, each in step.items()})
    rates = {name: samples[name] / own for name, parts in seconds.items() if (own := parts["data"] + parts["compute"])}
    if len(rates) < 2 or not status.train_seconds or not any(rates.values()):
        return None
    fastest, rate = max(rates, key=rates.__getitem__), status.totals.samples_applied / status.train_seconds
    spent, whole = sum(seconds.values(), Counter[str]()), len(rates) * status.train_seconds
    needed = min(whole, status.totals.samples_applied / rates[fastest])
    lost = {
        "slower_workers": max(0.0, spent["data"] + spent["compute"] - needed),
        **{part: spent[part] for part in ("network", "codec", "idle")},
    }
    lost["outside_steps"] = max(0.0, whole - needed - sum(lost.values()))
    scale = (1 - needed / whole) / (sum(lost.values()) or 1)  # stopwatches also run before the job's clock does
    return {
        "workers": len(rates),
        "samples_per_second": rate,
        "fastest_worker": fastest,
        "fastest_samples_per_second": rates[fastest],
        "ratio": rate / rates[fastest],
        "time_lost": {name: scale * each for name, each in lost.items()},
        "shared_cpu": _shared_cpu(status, fastest),
    }


def _shared_cpu(status: idl.Status, fastest: str) -> dict[str, Any] | None:
    """Describes the fastest worker's machine, if several workers have kept that busy."""
    used = [(each.name, own) for each in status.workers if (own := each.report and each.report.processor)]
    if (host := dict(used).get(fastest)) is None:
        return None
    beside = [(name, own.seconds) for name, own in used if own.machine == host.machine]
    is_busy = sum(seconds for _, seconds in beside) > _BUSY * host.cores * status.train_seconds
    workers = len(dict(beside))
    return {"machine": host.machine, "cores": host.cores, "workers": workers} if is_busy and workers > 1 else None


def was_no_faster(measured: Mapping[str, Any] | None) -> bool:
    return measured is not None and measured["ratio"] < _NO_FASTER


def lines(measured: Mapping[str, Any] | None) -> list[str]:
    if measured is None:
        return []
    alone = f"{measured['fastest_samples_per_second']:,.0f} of {measured['fastest_worker']}'s own steps"
    against = f"{measured['samples_per_second']:,.0f} samples/s against the {alone}"
    verdict = f"the cluster gave {measured['ratio']:.1f} times the samples a second of its fastest worker alone"
    if was_no_faster(measured):
        verdict = "the cluster was no faster than its fastest worker alone"
    elif shared := measured.get("shared_cpu"):
        verdict = (
            f"{shared['workers']} workers kept the {shared['cores']} cores of {shared['machine']} busy and slowed "
            "each other, so one alone may be as fast there"
        )
    shares = Counter(measured["time_lost"]).most_common()
    losses = ", ".join(f"{share:.0%} {_LOSSES[name]}" for name, share in shares if share > _WORTH_NAMING)
    return [f"{verdict}: {against}", *[f"time that the {measured['workers']} workers lost: {losses}"] * bool(losses)]
