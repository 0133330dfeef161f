"""What a job leaves to read: summary.json, the closing tables, and advice if workers waited."""

import contextlib
import json
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import idl
from psserver import timing
from psserver.config.description import Description
from psserver.config.job import Job
from psserver.config.models import traits
from psserver.observe import throughput
from psserver.observe.status import HELPS, Status
from psserver.storage import places

FILE = "summary.json"

_TOO_MUCH_WAITING = 0.2
_LISTED = 10  # classes
_WORTH_ADVICE_SECONDS = 30
_RELAPSE_LOSS_FACTOR, _RELAPSE_ACCURACY_DROP = 2.0, 0.02


def document(status: idl.Status, description: Description, scores: Mapping[str, float | None]) -> dict[str, Any]:
    fields = Status.of(status).as_json()
    settings = {
        "job": description.job.as_dict(),
        "optimizer": {"name": description.own_optimizer} if description.own_optimizer else vars(description.optimizer),
        "classes": description.classes,
        "time": time.time(),
        "throughput": throughput.measure(status),
    }
    return {**scores, **fields, "advice": advice(status, description.job, fields["bottleneck"]), **settings}


def read(folder: str) -> dict[str, Any]:
    with places.at(folder).reading(FILE) as path:
        return dict(json.loads(path.read_bytes()))


def find(folder: str) -> dict[str, Any] | None:
    """Reads the folder's summary, if it has one that can be read."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        return read(folder)
    return None


def stopwatches(status: idl.Status) -> str:
    workers = [
        timing.format_timings(f"{worker.name} ({worker.totals.samples_applied:,} samples)", worker.report.stopwatch)
        for worker in status.workers
        if worker.report and worker.is_worker
    ]
    return "\n".join([*workers, timing.format_timings("ps", status.stopwatch)])


def closing_lines(summary: dict[str, Any], folder: str, model: str | None = "model.keras") -> list[str]:
    samples, seconds = summary["samples_applied"], summary["train_seconds"]
    rate = f" ({samples / seconds:,.0f} samples/s)" if seconds else ""
    best = summary["best"]
    better = best and best["step"] != summary["version"]["step"]
    applied = f"applied {samples:,} samples in {seconds:.1f} s{rate}"
    in_rounds = summary["job"]["mode"] == "rounds"
    measured = summary.get("throughput")
    lines = [
        f"{applied}, in {summary['version']['step']:,} rounds"
        if in_rounds
        else f"{applied}, mean staleness {summary['mean_staleness']:.1f}",
        *(_shares(summary["workers"]) if in_rounds else ()),
        summary["advice"],
        better and f"best.keras is from after epoch {best['epoch']}, at test loss {best['test_loss']:.4f}",
        *(
            f"call {call['number']} of fit ended after epoch {call['last_epoch']}: {call_ending(call)}"
            for call in summary.get("calls", [])[-1:]
            if call["cause"] and not call["diverged"]
        ),
        relapse(summary),
        *divergences(summary),
        f"wrote {f'{model} and ' * bool(model)}summary.json to {folder}",
        scores_text(summary),
    ]
    place = 0 if throughput.was_no_faster(measured) else 1
    return [line for line in (*lines[:place], *throughput.lines(measured), *lines[place:]) if line]


def call_ending(call: Mapping[str, Any]) -> str:
    """Says why a call of `fit` ended, and which weights it returned if they were not its last."""
    ending: str = "it diverged" if call["diverged"] else call["cause"] or "it ran all its epochs"
    if call["result_epoch"] not in (None, call["last_epoch"]):
        return f"{ending}; it returned the weights of epoch {call['result_epoch']}"
    return ending


def divergences(summary: Mapping[str, Any]) -> list[str]:
    calls = [call for call in summary.get("calls", ()) if call["diverged"]]
    return [f"warning: call {call['number']} of fit diverged by epoch {call['last_epoch']}" for call in calls]


def _shares(workers: Sequence[Mapping[str, Any]]) -> list[str]:
    samples = Counter[str]()
    for worker in workers:  # one that was started again keeps its name
        if worker["step"] or worker["samples_applied"] or worker["name"].startswith("worker-"):
            samples[worker["name"]] += worker["samples_applied"]
    if len(samples) < 2:
        return []
    lines = [
        "shares of the work: " + ", ".join(f"{name} {n / max(1, samples.total()):.0%}" for name, n in samples.items())
    ]
    if idle := [name for name, count in samples.items() if count < HELPS * max(samples.values())]:
        lines.append(f"did not help, with under {HELPS:.0%} of the busiest worker's samples: {', '.join(idle)}")
    return lines


def relapse(summary: dict[str, Any]) -> str | None:
    """Warns if the job ended far below an earlier version that was not kept."""
    scored = [point for point in summary["evaluations"] if point.get("test_loss") is not None]
    if summary["best"] or not scored or summary.get("script") or "test_loss" not in summary:
        return None
    earlier = min(scored, key=lambda point: point["test_loss"])
    loss, accuracy = summary["test_loss"], summary["test_accuracy"]
    if loss is not None and not 0 < _RELAPSE_LOSS_FACTOR * earlier["test_loss"] < loss:
        return None
    # A loss near zero can double while the same samples stay right.
    if (
        None not in (accuracy, earlier["test_accuracy"])
        and earlier["test_accuracy"] - accuracy <= _RELAPSE_ACCURACY_DROP
    ):
        return None
    steadier = ", and --schedule cosine steadies the end" if summary["job"]["schedule"] == "constant" else ""
    return (
        f"warning: the model was better after epoch {earlier['epoch']} ({scores_text(earlier)}); "
        f"--evaluate-every 1 keeps the best version{steadier}"
    )


def scores_text(scores: Mapping[str, Any]) -> str:
    named = sorted((name, value) for name, value in scores.items() if name.startswith("test_") and value is not None)
    return ", ".join(f"{name.replace('_', ' ')} {_figures(value)}" for name, value in named)


def _figures(value: float | list[float | None]) -> str:
    each = value if isinstance(value, list) else [value]
    return " ".join("-" if v is None else f"{v:.4f}" for v in each[:_LISTED]) + " ..." * (len(each) > _LISTED)


def advice(status: idl.Status, job: Job, bottleneck: str | None = None) -> str | None:
    seconds = dict.fromkeys(("data", "compute", "wait", "encode", "decode", "upload", "download"), 0.0)
    for worker in status.workers:
        for phase, timed in worker.report.stopwatch.items() if worker.report else ():
            if phase in seconds:
                seconds[phase] += timed.total
    working = seconds["data"] + seconds["compute"]
    if not working or (share := seconds["wait"] / (working + seconds["wait"])) <= _TOO_MUCH_WAITING:
        return None
    remedy = _remedy_in_rounds(status, job, bottleneck) if job.in_rounds else _remedy(job, seconds, bottleneck)
    return remedy and f"workers waited for {share:.0%} of their time; try {remedy}"


def _remedy_in_rounds(status: idl.Status, job: Job, bottleneck: str | None) -> str | None:
    """Names a flag that would help. Rounds tune themselves, so there are few."""
    if status.train_seconds < _WORTH_ADVICE_SECONDS or bottleneck not in ("network", "ps"):
        return None
    if job.codec not in ("auto", "int2"):
        return "--codec auto, which sends fewer bytes on a slow link"
    if sum(bool(worker.totals.samples_applied) for worker in status.workers) > 2 * max(1, len(status.shards or ())):
        return "another ps on another machine (--servers), since all deltas share the link of one"
    return None


def _remedy(job: Job, seconds: dict[str, float], bottleneck: str | None) -> str:
    if traits(job.model).has_table:
        return f"--batch-size {4 * job.batch_size}, since each batch of the sparse model waits for its rows"
    if job.mode == "sync":
        return "--mode bounded, in which fast workers do not wait for slow ones"
    if job.blocking:
        return "--no-blocking, so that uploads overlap the next step"
    if job.prefetch == "off" and job.local_steps == 1:
        return "--prefetch timed, so that downloads overlap the step"
    transfer, coding = seconds["upload"] + seconds["download"], seconds["encode"] + seconds["decode"]
    if job.codec != "topk" and bottleneck != "ps" and transfer > 4 * max(coding, seconds["compute"] / 4):
        return "--codec topk, which sends far fewer bytes"
    if job.codec != "raw" and coding > max(transfer / 4, seconds["compute"] / 10):
        return "--codec raw, since compressing costs more than it saves on this link"
    return f"--local-steps {4 * job.local_steps}, which exchanges weights less often"
