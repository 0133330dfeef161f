"""One self-contained page about a job: live from a ps, or from a finished job's summary."""

import base64
import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from psserver.observe import charts, diagnosis, figures, summary, text
from psserver.observe.charts import Series
from psserver.observe.figures import Document
from psserver.observe.markup import Child, tag
from psserver.phases import PARTS
from psserver.store.gate import least_staleness

_STYLE, _SCRIPT = (
    "\n".join((Path(__file__).parent / name).read_text("utf-8") for name in names)
    for names in (("uplot/uPlot.min.css", "page.css"), ("uplot/uPlot.iife.min.js", "page.js"))
)
_STYLE_HASH, _SCRIPT_HASH = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in (_STYLE, _SCRIPT))
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; img-src data:"
)

_WORKERS, _EVENTS = 100, 12
_ENDS = ("finished", "stopped", "stopped early")


def render(job: Document, *, live: bool) -> str:
    flags, state = job["job"], figures.state(job)
    name = (
        " on ".join(Path(flags[flag]).name for flag in ("model", "data")) if flags["model"] != "none" else "plain store"
    )
    name = job.get("script", name)
    servers = f"{len(job['shards'])} shards" if job["shards"] else None
    date = None if live or "time" not in job else text.clock(job["time"], dated=True)
    facts = (state, flags["mode"], job["optimizer"]["name"], f"codec {flags['codec']}", servers, date)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{state}: {name}"),
        tag("link", rel="icon", href="data:,"),
        tag("style", _STYLE),
    )
    main = tag(
        "main",
        tag("header", tag("h1", name), tag("p", " · ".join(filter(None, facts)), class_="soft", id="state")),
        _health(job, state),
        _progress(job),
        _diagnosis(job),
        tag(
            "div",
            _loss(job),
            _accuracy(job),
            _rate(job),
            _steps(job),
            _events(job),
            _staleness(job),
            _arrivals(job),
            class_="charts",
        ),
        _workers(job),
        data_ended=state in _ENDS,
    )
    lost = tag("p", "The ps does not answer. This is what it last said.", id="lost", hidden="", role="alert")
    gone = tag("p", f"The job has {state if state in _ENDS else 'ended'}, and its ps has exited.", id="gone", hidden="")
    body = tag("body", *[lost, gone] * live, main, tag("script", _SCRIPT))
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


def _health(job: Document, state: str) -> Element:
    problems = [each["reason"] for each in job.get("problems", ())]
    warning = summary.relapse(dict(job))
    if problems or warning:
        lines = [*problems, *filter(None, [warning])]
        return tag(
            "section",
            *(tag("p", line) for line in lines),
            id="health",
            class_="bad" if problems else "warned",
            role="alert",
        )
    words = {"stopped": "the job was stopped; the same command with the same --out resumes it"}
    lost = [each["name"] for each in figures.workers(job) if each["state"] == "lost"]
    if lost and state == "training":
        words[state] = f"training goes on without {', '.join(lost[:5])}{' and others' * (len(lost) > 5)}"
    return tag("section", tag("p", words.get(state, f"healthy, and {state}")), id="health", class_="good")


def _events(job: Document) -> Element:
    events = job.get("events", [])[-_EVENTS:][::-1]
    items = [tag("li", tag("time", text.clock(event["time"])), tag("span", event["text"])) for event in events]
    return _card("Events", tag("ul", *items, id="events") if items else None, "Nothing has happened yet.")


def _progress(job: Document) -> Element:
    shown = figures.headline(job)
    shown["samples"] = shown["samples"].partition(" ")[0]
    items = (tag("div", tag("dt", name), tag("dd", value)) for name, value in shown.items())
    done, total = job["samples_applied"], job["samples_total"]
    bar = charts.stack([("first", done, f"{done:,} of {total:,} samples")], total) if total else None
    return tag("section", tag("dl", *items), bar, class_="progress")


def _diagnosis(job: Document) -> Element:
    lines = [*job["diagnosis"], *filter(None, [job["advice"]])]
    waiting = "no worker has reported a step yet" if job["samples_total"] else "only workers report their steps"
    return tag("section", *(tag("p", line) for line in lines or [waiting]), id="diagnosis")


def _card(title: str, chart: Child, empty: str, legend: Sequence[tuple[str, str]] = ()) -> Element:
    if chart is None:
        return tag("section", tag("h2", title), tag("p", empty, class_="empty"))
    keys = tag("div", *(tag("span", tag("i", class_=style), name) for style, name in legend), class_="legend")
    return tag("section", tag("h2", title), chart, keys)


def _over_time(job: Document, title: str, *curves: tuple[str, str, str, str], from_zero: bool = True) -> Element | None:
    """Each curve is a name, a colour, a list of the document, and a key of that list's points. page.js draws it."""
    unit, seconds = next(
        (u, s) for u, s in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if s == 1 or job["train_seconds"] > 5 * s
    )
    series = [
        {
            "name": name,
            "colour": colour,
            "points": [(p["seconds"] / seconds, p[key]) for p in job[source] if _is_finite(p.get(key))],
        }
        for name, colour, source, key in curves
    ]
    if not any(each["points"] for each in series):
        return None
    chart = {"unit": unit, "series": series, "fromZero": from_zero, "mayBeLog": title == "Loss"}
    return tag("div", class_="chart", role="img", aria_label=title, data_chart=json.dumps(chart))


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _loss(job: Document) -> Element:
    chart = _over_time(
        job, "Loss", ("training", "first", "history", "loss"), ("test", "second", "evaluations", "test_loss")
    )
    return _card("Loss", chart, "No update has given a loss yet.")


def _accuracy(job: Document) -> Element:
    others = [name for name in job["scores"] if name != "test_loss"]
    key = "test_accuracy" if job["classes"] or not others else others[0]
    title = key.replace("_", " ").capitalize()
    chart = _over_time(job, title, ("test", "second", "evaluations", key), from_zero=False)
    return _card(title, chart, "No evaluation yet; they come at the ends of epochs.")


def _rate(job: Document) -> Element:
    title = "Samples a second"
    return _card(
        title, _over_time(job, title, ("samples/s", "first", "history", "samples_per_second")), "No update yet."
    )


def _steps(job: Document) -> Element:
    workers = sorted(diagnosis.training(figures.workers(job)), key=lambda worker: -sum(worker["step"].values()))[
        :_WORKERS
    ]
    cells: list[Element] = []
    for worker in sorted(workers, key=lambda worker: worker["name"]):
        parts = [(part, seconds, f"{part} {text.milliseconds(seconds)} ms") for part, seconds in worker["step"].items()]
        cells += (
            tag("span", worker["name"], class_="name straggler" if worker["name"] == job["straggler"] else "name"),
            charts.stack(parts, sum(workers[0]["step"].values())),
            tag("span", f"{text.milliseconds(sum(worker['step'].values()))} ms", class_="time"),
        )
    chart = tag("div", *cells, class_="steps") if cells else None
    return _card("Time in a step", chart, "No worker has reported a step yet.", [(part, part) for part in PARTS])


def _staleness(job: Document) -> Element | None:
    ranges = [(least_staleness(bucket), least_staleness(bucket + 1)) for bucket in range(len(job["staleness"]))]
    bars = [
        (f"{low}{'+' * (high > low + 1)}", count) for (low, high), count in zip(ranges, job["staleness"], strict=True)
    ]
    title = "Updates by staleness"
    if job.get("in_rounds"):
        return None
    return _card(title, charts.histogram(title, "versions between download and upload", bars), "No update yet.")


def _arrivals(job: Document) -> Element | None:
    if job.get("in_rounds"):
        return None
    points = [(1e3 * arrival["forecast"], 1e3 * arrival["actual"]) for arrival in job["arrivals"]]
    latest = max((forecast for forecast, _ in points), default=0)
    title, series = (
        "Arrivals: actual against forecast",
        [Series("guide", [(0, 0), (latest, latest)]), Series("first", points, False)],
    )
    chart = charts.plot(title, "forecast, in ms after the worker's last arrival", series) if points else None
    return _card(
        title, chart, "A forecast needs two steps of a worker.", [("first", "recent arrivals"), ("guide", "on time")]
    )


def _workers(job: Document) -> Element:
    workers, (header, rows) = figures.workers(job), figures.table(job, _WORKERS)
    table = tag(
        "table",
        tag("tr", *(tag("th", name) for name in header)),
        *(tag("tr", *(tag("td", cell) for cell in row), class_=row[1]) for row in rows),
    )
    title = "Workers" if len(workers) <= _WORKERS else f"{_WORKERS} of {len(workers):,} workers"
    return _card(title, tag("div", table, class_="scroll") if workers else None, "No worker has joined yet.")
