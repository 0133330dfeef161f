"""The headline figures and the workers' table, as `psctl status` and the page both show them."""

from collections.abc import Mapping, Sequence
from typing import Any

from psserver.observe import text
from psserver.phases import PARTS

Document = Mapping[str, Any]  # a status as JSON; summary.json is one, with more in it

HEADER = ("worker", "state", "device", "samples", "step ms", *PARTS, "staleness", "push hits", "up", "down")


def headline(job: Document) -> dict[str, str]:
    """Those that are known so far."""
    done, total, saved = job["samples_applied"], job["samples_total"], job["checkpoint"]
    ended = job["state"] in ("finished", "exported")
    figures = {
        "progress": total and f"{done * 100 // total}%",
        "samples": f"{done:,}" + (f" of {total:,}" if total else ""),
        "time left": total and job["seconds_left"] is not None and text.duration(job["seconds_left"]),
        "training time": ended and text.duration(job["train_seconds"]),
        "samples/s": job["samples_per_second"] and f"{job['samples_per_second']:,.0f}",
        "loss": job["loss"] is not None and f"{job['loss']:#.4g}",
        **{name.replace("_", " "): f"{value:.4f}" for name, value in sorted(job["scores"].items())},
        "updates": f"{job['updates_applied']:,}",
        "refused": job["updates_refused"] and f"{job['updates_refused']:,}",
        "last checkpoint": f"step {saved['step']:,}" if saved else "none yet",
        "checkpoint age": saved and not ended and text.duration(job["checkpoint_age"]),
    }
    return {name: value for name, value in figures.items() if value}


def rows(workers: Sequence[Document]) -> list[list[str]]:
    return [
        [
            *(w["name"], w["state"], w["device"] or "-", f"{w['samples_applied']:,}"),
            *(text.milliseconds(s) for s in (sum(w["step"].values()), *w["step"].values()) if w["step"]),
            *("-" for _ in range(1 + len(PARTS)) if not w["step"]),
            *(
                f"{w['mean_staleness']:.1f}",
                f"{w['prefetch_hit_rate']:.0%}",
                text.size(w["bytes_up"]),
                text.size(w["bytes_down"]),
            ),
        ]
        for w in workers
    ]
