"""The headline figures and the workers' table, as `psctl status` and the page both show them."""

import itertools
from collections.abc import Mapping
from typing import Any

from psserver.observe import text
from psserver.observe.status import with_shares
from psserver.phases import PARTS

Document = Mapping[str, Any]  # a status as JSON; summary.json is one, with more in it

_STATES = {"exported": "finished", "finished": "writing results"}


def state(job: Document) -> str:
    """In the user's words."""
    if job.get("stopped_early"):
        return "stopped early"
    if job.get("has_ended") and job["state"] != "exported":
        return "finished" if job.get("script") and job["state"] == "serving" else "stopped"
    if job["state"] == "training" and any(each["kind"] in ("workers", "shards") for each in job.get("problems", ())):
        return "stalled"
    if job["state"] == "training" and job.get("trainers") == 0:
        return "waiting for workers"
    return str(_STATES.get(job["state"], job["state"]))


def headline(job: Document) -> dict[str, str]:
    """Those that are known so far."""
    done, total, saved = job["samples_applied"], job["samples_total"], job["checkpoint"]
    ended, moves = job["state"] in ("finished", "exported") or job.get("has_ended"), state(job) != "stalled"
    figures = {
        "progress": total and f"{done * 100 // total}%",
        "epoch": job.get("epochs") and job["epoch"] and f"{job['epoch']} of {job['epochs']}",
        "samples": f"{done:,}" + (f" of {total:,}" if total else ""),
        "time left": total
        and moves
        and not ended
        and job["seconds_left"] is not None
        and text.duration(job["seconds_left"]),
        "training time": ended and text.duration(job["train_seconds"]),
        "samples/s": moves and job["samples_per_second"] and f"{job['samples_per_second']:,.0f}",
        "loss": job["loss"] is not None and f"{job['loss']:#.4g}",
        **{name.replace("_", " "): f"{value:.4f}" for name, value in sorted(job["scores"].items())},
        "updates": f"{job['updates_applied']:,}",
        "refused": job["updates_refused"] and f"{job['updates_refused']:,}",
        "last checkpoint": f"step {saved['step']:,}" if saved else "none yet",
        "checkpoint age": saved and not ended and text.duration(job["checkpoint_age"]),
    }
    return {name: value for name, value in figures.items() if value}


def workers(job: Document) -> list[dict[str, Any]]:
    """One for each name, which has the work of its earlier lives. Two that run under one name are numbered."""
    shown: dict[str, dict[str, Any]] = {}
    latest_first = job["workers"][::-1]
    for worker in sorted(latest_first, key=lambda worker: worker["state"] != "active"):
        name = worker["name"]
        if name in shown and worker["state"] != "active":
            shown[name] |= {
                key: shown[name][key] + worker[key] for key in ("samples_applied", "bytes_up", "bytes_down")
            }
            continue
        name = next(
            each for number in itertools.count(1) if (each := name + f" ({number})" * (number > 1)) not in shown
        )
        shown[name] = {**worker, "name": name}
    return with_shares([shown[name] for name in sorted(shown)])


def table(job: Document, limit: int | None = None) -> tuple[list[str], list[list[str]]]:
    """The workers' header and rows."""
    in_rounds = job.get("in_rounds", False)
    own = ("share", "waits", "helps") if in_rounds else ("staleness (versions)", "push hits")
    header = ["worker", "state", "device", "samples", *own, *(f"{part} ms" for part in ("step", *PARTS)), "up", "down"]
    listed = sorted(workers(job), key=lambda worker: worker["state"] != "active")[:limit]
    return header, [_row(worker, in_rounds=in_rounds) for worker in listed]


def _row(worker: Document, *, in_rounds: bool) -> list[str]:
    step, own = worker["step"], [f"{worker['mean_staleness']:.1f}", f"{worker['prefetch_hit_rate']:.0%}"]
    if in_rounds:
        waits, helps = (f"{worker['waiting']:.0%}", "yes" if worker["helps"] else "no") if step else ("-", "-")
        own = [f"{worker['share']:.0%}", waits, helps]
    times = map(text.milliseconds, (sum(step.values()), *step.values())) if step else ["-"] * (1 + len(PARTS))
    names = worker["name"], worker["state"], worker["device"] or "-", f"{worker['samples_applied']:,}"
    return [*names, *own, *times, text.size(worker["bytes_up"]), text.size(worker["bytes_down"])]
