"""Everything that a user's program can depend on, as lines of text.

It uses nothing but that surface, so it runs against any release: `python -m tests.release.surface` prints the
lines of the psserver that is first on the path. Each release keeps them in its own folder here.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import re
import tempfile
import urllib.request
from importlib.metadata import entry_points
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import idl
import psserver
from tests.daemons import Daemons, run
from tests.files import idx_folder


def flags():
    def of(name, parser):
        for action in parser._actions:
            if isinstance(action, argparse._SubParsersAction):
                for subcommand, sub in action.choices.items():
                    yield from of(f"{name} {subcommand}", sub)
                continue
            choices = action.choices or (action.metavar.split("|") if "|" in (action.metavar or "") else ())
            for option in action.option_strings or [action.dest.upper()]:
                yield f"flag {name} {option}"
                yield from (f"flag {name} {option} {choice}" for choice in choices)

    def stop_at_parsing(parser, *_):
        raise SystemExit(parser)

    for name in ("psctl", "ps-daemon", "worker-daemon"):
        (point,) = entry_points(group="console_scripts", name=name)
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_known_args", stop_at_parsing),
            pytest.raises(SystemExit) as stopped,
        ):
            point.load()()
        yield from of(name, stopped.value.code)


def python():
    def signature(name, function):
        yield f"python {name}"
        parameters = list(inspect.signature(function).parameters.values())
        required = [p.name for p in parameters if p.default is p.empty and "VAR_" not in p.kind.name]
        yield f"python {name} requires ({', '.join(required)})"
        for position, parameter in enumerate(parameters):
            place = "by keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"at {position}"
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"python {name} takes {parameter.name} {place}{default}"

    for module in map(importlib.import_module, ("psserver", "psserver.keras", "psserver.spark")):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield from signature(name, value)
            if inspect.isclass(value):
                yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:-1])
                for member in vars(value):
                    if not member.startswith("_") and inspect.isroutine(method := getattr(value, member)):
                        yield from signature(f"{name}.{member}", method)


def thrift():
    def kind(spec):
        if isinstance(spec, tuple):
            return f"<{','.join(map(kind, spec))}>"
        return getattr(spec, "__name__", str(spec))

    def fields(name, struct):
        specs = struct.thrift_spec
        yield f"thrift {name} requires {sorted(number for number, spec in specs.items() if spec[-1])}"
        for number, (code, field, *detail, _) in specs.items():
            yield f"thrift {name} {number}: {field} {kind((code, *detail))} = {getattr(struct(), field)!r}"

    for name, value in vars(idl).items():
        if hasattr(value, "_NAMES_TO_VALUES"):
            yield from (f"thrift {name}.{member} = {number}" for member, number in value._NAMES_TO_VALUES.items())
        elif hasattr(value, "thrift_spec"):
            yield from fields(name, value)
        for method in getattr(value, "thrift_services", ()):
            for part in ("args", "result"):
                yield from fields(f"{name}.{method} {part}", getattr(value, f"{method}_{part}"))


def _keys(prefix, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{prefix}[]", item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{prefix}.{key}"
            yield from _keys(f"{prefix}.{key}", item)


def _attributes(name, value):
    names = value._fields if isinstance(value, tuple) else [field.name for field in dataclasses.fields(value)]
    return [f"python {name} has {each}" for each in names]


def running(folder):
    """Routes, metrics, the keys of every JSON document and the attributes of every answer, from a whole job."""
    job = ("--model=sparse", "--data", idx_folder(folder / "data"), "--epochs=400", "--evaluate-every=200")
    with Daemons(folder) as daemons:
        ps = daemons.ps(*job, "--http-port=0").expect("the page is at")
        daemons.worker(ps, 0, "--model=sparse")
        ps.expect("still serving")
        for route in ("", "healthz", "metrics"):
            with urllib.request.urlopen(re.search(r"http://\S+/", ps.output)[0] + route) as answer:
                text = answer.read().decode()
                yield f"route GET /{route} {answer.status} {answer.headers.get_content_type()}"
        for name, labels in re.findall(r"(?m)^(psserver_\w+)(\{.*\})?", text):
            yield " ".join(["metric", name, *re.findall(r'(\w+)="', labels)])
        yield from _keys("summary", json.loads((ps.out / "summary.json").read_text()))
        np.save(folder / "x.npy", np.zeros((2, 8, 8)))
        for query in (["status"], ["predict", folder / "x.npy"]):
            printed = run("psctl", *query, "--cluster-spec", ps.address, "--json").stdout
            yield from _keys(query[0], json.loads(printed))
        with psserver.Client(ps.address) as client, psserver.PredictClient(ps.address) as predictor:
            yield from _attributes("a status", client.get_global_status())
            yield from _attributes("a version", client.download().version)
            yield from _attributes("a receipt", client.upload({"1:bias": np.zeros(4)}))
            yield from _attributes("an answer", predictor.predict(np.zeros((8, 8))))
        yield from (f"file {re.sub(r'[0-9]+', 'N', path.name)}" for path in ps.out.iterdir())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(*sorted({*flags(), *python(), *thrift(), *running(Path(temporary))}), sep="\n")
