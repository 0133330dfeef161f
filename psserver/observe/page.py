"""One self-contained page about a job: live from a ps, or from a finished job's summary."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, tostring

from psserver.observe import charts, diagnosis, figures, text
from psserver.observe.charts import Series
from psserver.observe.figures import Document
from psserver.observe.markup import Child, tag
from psserver.phases import PARTS
from psserver.store.gate import least_staleness

_STYLE, _SCRIPT = (Path(__file__).with_suffix(suffix).read_text() for suffix in (".css", ".js"))
_STYLE_HASH, _SCRIPT_HASH = (base64.b64encode(hashlib.sha256(s.encode()).digest()).decode() for s in (_STYLE, _SCRIPT))
POLICY = (
    f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; script-src 'sha256-{_SCRIPT_HASH}'; "
    "connect-src 'self'; img-src data:"
)

_WORKERS = 100
_STATES = {"exported": "finished", "finished": "writing results"}


def render(job: Document, *, live: bool) -> str:
    flags, state = job["job"], _STATES.get(job["state"], job["state"])
    name = " on ".join(Path(flags[flag]).name for flag in ("model", "data")) if job["samples_total"] else "plain store"
    name = job.get("script", name)
    state = "stopped early" if job["stopped_early"] else state
    servers = f"{len(job['shards'])} shards" if job["shards"] else None
    facts = (state, flags["mode"], job["optimizer"]["name"], f"codec {flags['codec']}", servers)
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
        _progress(job),
        _diagnosis(job),
        tag(
            "div", _loss(job), _accuracy(job), _rate(job), _steps(job), _staleness(job), _arrivals(job), class_="charts"
        ),
        _workers(job),
    )
    lost = tag("p", "The ps does not answer. This is what it last said.", id="lost", hidden="", role="alert")
    body = tag("body", lost, main, tag("script", _SCRIPT)) if live else tag("body", main)
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", method="html")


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


def _over_time(job: Document, title: str, *curves: tuple[str, str, str], from_zero: bool = True) -> Element | None:
    """Each curve is a style, a list of the document, and a key of that list's points."""
    unit, seconds = next(
        (u, s) for u, s in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if s == 1 or job["train_seconds"] > 5 * s
    )
    series = [
        Series(style, [(point["seconds"] / seconds, point[key]) for point in job[source] if point.get(key) is not None])
        for style, source, key in curves
    ]
    return charts.plot(title, f"{unit} of training", series, from_zero=from_zero)


def _loss(job: Document) -> Element:
    chart = _over_time(job, "Loss", ("first", "history", "loss"), ("second", "evaluations", "test_loss"))
    return _card("Loss", chart, "No update has given a loss yet.", [("first", "training"), ("second", "test")])


def _accuracy(job: Document) -> Element:
    others = [name for name in job["scores"] if name != "test_loss"]
    key = "test_accuracy" if job["classes"] or not others else others[0]
    title = key.replace("_", " ").capitalize()
    chart = _over_time(job, title, ("second", "evaluations", key), from_zero=False)
    return _card(title, chart, "No evaluation yet; they come at the ends of epochs.")


def _rate(job: Document) -> Element:
    title = "Samples a second"
    return _card(title, _over_time(job, title, ("first", "history", "samples_per_second")), "No update yet.")


def _steps(job: Document) -> Element:
    workers = sorted(diagnosis.training(job["workers"]), key=lambda worker: -sum(worker["step"].values()))[:_WORKERS]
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


def _staleness(job: Document) -> Element:
    ranges = [(least_staleness(bucket), least_staleness(bucket + 1)) for bucket in range(len(job["staleness"]))]
    bars = [
        (f"{low}{'+' * (high > low + 1)}", count) for (low, high), count in zip(ranges, job["staleness"], strict=True)
    ]
    title = "Updates by staleness"
    return _card(title, charts.histogram(title, "versions between download and upload", bars), "No update yet.")


def _arrivals(job: Document) -> Element:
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
    workers = sorted(job["workers"], key=lambda worker: worker["state"] != "active")
    table = tag(
        "table",
        tag("tr", *(tag("th", name) for name in figures.HEADER)),
        *(tag("tr", *(tag("td", cell) for cell in row)) for row in figures.rows(workers[:_WORKERS])),
    )
    title = "Workers" if len(workers) <= _WORKERS else f"{_WORKERS} of {len(workers):,} workers"
    return _card(title, tag("div", table, class_="scroll") if workers else None, "No worker has joined yet.")
