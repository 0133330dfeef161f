"""The job flags, declared once for all three commands and for the `job:` section of a spec.

None means "not given". `psserver.server.settings` chooses what then applies.
"""

import argparse
import dataclasses
import difflib
import math
import secrets
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

from psserver.errors import InputError

BUILT_IN_MODELS = ("cnn", "mlp", "logistic")
DATA_SETS = ("digits",)
NO_MODEL = "none"

Parse = Callable[[str], Any]


def number(kind: type[int] | type[float], lowest: float, below: float = math.inf, *, strict: bool = False) -> Parse:
    noun = "a whole number" if kind is int else "a number"
    wanted = f"{noun} above {lowest:g}" if strict else f"{noun} of {lowest:g} or more"
    wanted += f", below {below:.10g}" if below < math.inf else ""

    def parse(text: str) -> float:
        try:
            value = kind(text.removesuffix(".0"))
        except ValueError:
            value = math.nan
        if not lowest <= value < below or (strict and value == lowest):
            raise argparse.ArgumentTypeError(f"{text!r} is not {wanted}")
        return value

    return parse


def _one_of(*choices: str) -> Parse:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _boolean(text: str) -> bool:
    return _one_of("true", "false", "yes", "no", "on", "off")(text) in ("true", "yes", "on")


COUNT = number(int, 1, 2**31)
POSITIVE = number(float, 0, strict=True)


def _flag(metavar: str, parse: Parse | None, text: str) -> Any:
    """With no parser, the metavar lists the choices."""
    parse = parse or _one_of(*metavar.split("|"))
    return field(default=None, metadata={"metavar": metavar, "type": parse, "help": text})


@dataclass(frozen=True)
class Job:
    model: str | None = _flag("M", str, "cnn (default), mlp, logistic, FILE.py:FUNCTION, FILE.keras or none")
    data: str | None = _flag(
        "D", str, "digits (default), or a file, folder, archive or glob: IDX, images, CSV, LIBSVM, .npz"
    )
    test_data: str | None = _flag("D", str, "default: the test part of --data, or else a fifth held out")
    label_column: str | None = _flag("C", str, "of a table, by name or by index from 0 (default: the first)")
    epochs: int | None = _flag("N", COUNT, "default: enough for 50,000 samples, from 5 to 50")
    batch_size: int | None = _flag("N", COUNT, "samples in one worker's batch (default 64)")
    optimizer: str | None = _flag(
        "sgd|momentum|adam|adamw|adagrad", None, "default: your model's own; adam if built in; sgd if none"
    )
    learning_rate: float | None = _flag("RATE", POSITIVE, "default: your model's own, or the optimizer's")
    momentum: float | None = _flag("M", number(float, 0, 1), "or Adam's beta1; the default suits mode and codec")
    weight_decay: float | None = _flag("D", number(float, 0), "default 0.004 for adamw, otherwise 0")
    schedule: str | None = _flag(
        "constant|cosine", None, "default: cosine for a built-in model at its own rate, otherwise constant"
    )
    warmup_steps: int | None = _flag("N", number(int, 0), "steps over which the rate rises from zero")
    decay_steps: int | None = _flag("N", COUNT, "length of the cosine (default: the rest of the job)")
    seed: int | None = _flag("N", number(int, 0, 2**32), "for first weights and the data's order (default 0)")
    workers: int | None = _flag(
        "N",
        COUNT,
        "workers to expect, and gradients in a sync step (default: as the spec lists; psctl run 2)",
    )
    mode: str | None = _flag("async|bounded|sync", None, "default async")
    max_staleness: int | None = _flag("S", number(int, 0), "the bound of bounded mode (default 4 per worker)")
    codec: str | None = _flag("raw|lossless|bf16|int8|topk", None, "default lossless")
    prefetch: str | None = _flag("off|eager|timed", None, "default timed; always off in sync mode")
    blocking: bool | None = _flag("", _boolean, "wait for each upload before the next step")
    local_steps: int | None = _flag("N", COUNT, "batches trained on a worker for each upload (default 1)")
    heartbeat_timeout: float | None = _flag("SECONDS", number(float, 2), "silence that loses a lease (default 10)")
    progress_timeout: float | None = _flag("SECONDS", POSITIVE, "time to upload a lease (default 300)")
    checkpoint_every: float | None = _flag("SECONDS", POSITIVE, "default 60")
    out: str | None = _flag("DIR", str, "for checkpoints and results (default: a new folder in runs/)")

    @classmethod
    def add_flags(cls, parser: argparse.ArgumentParser) -> None:
        group = parser.add_argument_group("job flags (each may also stand in the spec's job: section)")
        for flag in dataclasses.fields(cls):
            if flag.metadata["type"] is _boolean:
                action = argparse.BooleanOptionalAction
                group.add_argument(option(flag.name), action=action, help=flag.metadata["help"])
            else:
                group.add_argument(option(flag.name), **flag.metadata)

    @classmethod
    def from_flags(cls, args: argparse.Namespace) -> "Job":
        return cls(**{flag.name: getattr(args, flag.name) for flag in dataclasses.fields(cls)}).anchored(Path())

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> "Job":
        flags = {flag.name: flag for flag in dataclasses.fields(cls)}
        parsed = {}
        for key, value in values.items():
            if key not in flags:
                raise InputError(unknown_key(key, flags))
            if isinstance(value, list | dict):
                raise InputError(f"{key} must be a single value")
            try:
                parsed[key] = None if value is None else flags[key].metadata["type"](str(value).strip())
            except argparse.ArgumentTypeError as error:
                raise InputError(f"{key}: {error}") from None
        return cls(**parsed)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def over(self, other: "Job") -> "Job":
        return dataclasses.replace(other, **self.given())

    def anchored(self, folder: Path) -> "Job":
        """With absolute paths, which mean the same to every process."""
        names = {"model": (*BUILT_IN_MODELS, NO_MODEL), "data": DATA_SETS, "test_data": DATA_SETS, "out": ()}
        for key in names:
            if "://" in (getattr(self, key) or ""):
                raise InputError(f"{option(key)} is {getattr(self, key)}, but this version takes local paths only")
        paths: dict[str, Any] = {
            key: str((folder / Path(value).expanduser()).absolute())
            for key, value in self.given().items()
            if key in names and value not in names[key]
        }
        return dataclasses.replace(self, **paths)


def is_code(name: str | None) -> bool:
    """Whether loading this model runs code of its author's."""
    return name not in (None, NO_MODEL, *BUILT_IN_MODELS)


def new_run_folder() -> Path:
    return Path("runs", f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}").absolute()


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def unknown_key(key: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(key, known, 1)
    return f"unknown key {key!r}; " + (f"did you mean {close[0]!r}?" if close else f"expected {', '.join(known)}")
