"""`psctl status`, `forecast`, `predict` and `stop`: a few calls to a running ps."""

import argparse
import contextlib
import dataclasses
import json
import time
from typing import Any

from psserver import commands
from psserver.cli import text
from psserver.client.channel import Channel, Target
from psserver.client.predict import Answer, PredictClient
from psserver.client.status import Status
from psserver.data import load
from psserver.description import Description
from psserver.errors import PSError

_STOP_SECONDS = 120.0
_PREDICT_SECONDS = 300.0


def _channel(args: argparse.Namespace) -> contextlib.closing[Channel]:
    return contextlib.closing(Channel(Target.of(commands.spec_from_flags(args), args.timeout)))


def status(args: argparse.Namespace) -> None:
    with _channel(args) as channel:
        status = Status.of(channel.call("get_global_status"))
    print(json.dumps(status.as_json(), indent=2) if args.json else _status_text(status))


def _status_text(s: Status) -> str:
    progress = f"{s.samples_applied:,} of {s.samples_total:,} samples" if s.samples_total else ""
    loss = "" if s.loss is None else f"loss {s.loss:.4f}"
    rate = f"{s.samples_applied / s.train_seconds:,.0f} samples/s" if s.samples_total and s.train_seconds else ""
    saved = f"checkpoint at step {s.checkpoint.step:,}" if s.checkpoint else "no checkpoint yet"
    lines = [
        ", ".join(filter(None, (f"{s.state} at step {s.version.step:,}", progress, loss, rate))),
        f"{s.updates_applied:,} updates applied, {s.updates_refused:,} refused; {saved}",
    ]
    rows = [
        [
            *(
                w["name"],
                w["state"],
                w["device"] or "-",
                f"{w['samples_applied']:,}",
                f"{w['mean_staleness']:.1f}",
            ),
            *(f"{w['prefetch_hit_rate']:.0%}", text.size(w["bytes_up"]), text.size(w["bytes_down"])),
        ]
        for w in s.workers
    ]
    if rows:
        header = ("worker", "state", "device", "samples", "staleness", "push hits", "up", "down")
        lines += ["", text.table(header, rows, left=3)]
    return "\n".join(lines)


def forecast(args: argparse.Namespace) -> None:
    with PredictClient(commands.spec_from_flags(args), timeout=args.timeout) as client:
        arrivals = client.forecast()
    if args.json:
        print(json.dumps([dataclasses.asdict(arrival) for arrival in arrivals], indent=2))
    elif arrivals:
        rows = [
            [a.worker, *(f"{1e3 * s:.1f}" for s in (a.seconds, a.step_seconds, a.deviation_seconds))] for a in arrivals
        ]
        print(text.table(("worker", "needs weights in ms", "step ms", "deviation ms"), rows))
    else:
        print("no active worker has completed a step")


def predict(args: argparse.Namespace) -> None:
    for source in args.files:
        load.check_exists(source)
    with _channel(args) as channel:
        form = Description.from_json(channel.call("describe").job).form
    if form is None:
        raise PSError("this ps is a plain store (--model none), so it cannot predict")
    inputs, results = [pair for source in args.files for pair in load.inputs(source, form)], []
    # --timeout is for reaching the ps, not for the model's work.
    with PredictClient(commands.spec_from_flags(args), timeout=max(args.timeout, _PREDICT_SECONDS)) as client:
        for file, samples in inputs:
            try:
                results.append(_result(file, client.predict(samples)))
            except PSError as error:
                raise type(error)(f"{file}: {error}", error.code) from None
    if args.json:
        print(json.dumps(results))
        return
    rows = [
        [f"{result['file']}[{row}]", label, f"{max(outputs):.4f}", str(result["version"]["step"])]
        for result in results
        for row, (label, outputs) in enumerate(zip(result["classes"], result["outputs"], strict=True))
    ]
    print(text.table(("sample", "class", "output", "step"), rows, left=2))


def _result(file: str, answer: Answer) -> dict[str, Any]:
    outputs = answer.outputs.reshape(len(answer.outputs), -1)
    named = outputs.shape[1] == len(answer.classes)
    classes = [answer.classes[column] if named else "-" for column in outputs.argmax(axis=1)]
    return {
        "file": file,
        "version": answer.version._asdict(),
        "classes": classes,
        "outputs": outputs.tolist(),
    }


def stop(args: argparse.Namespace) -> None:
    """Returns once the ps has gone, so that a script may start the next one."""
    with _channel(args) as channel:
        channel.call("stop")
        deadline = time.monotonic() + _STOP_SECONDS
        while _is_alive(channel):
            if time.monotonic() > deadline:
                raise PSError(f"the ps was told to stop, but still runs after {_STOP_SECONDS:g} s; see its log")
            time.sleep(0.05)
    print(json.dumps({"stopped": True}) if args.json else "stopped")


def _is_alive(channel: Channel) -> bool:
    """The ps keeps open connections until its last checkpoint is written."""
    try:
        channel.run(lambda connection: connection.call("echo", payload=b""), patience=0)
    except PSError:
        return False
    return True
