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
from psserver.remote import is_url

SPARSE_MODEL, NO_MODEL = "sparse", "none"
BUILT_IN_MODELS = ("cnn", "mlp", "logistic", SPARSE_MODEL)
DATA_SETS = ("digits", "mnist", "fashion-mnist", "cifar10")
OPTIMIZER_FLAGS = ("learning_rate", "momentum", "weight_decay", "l1", "l2", "clip_norm", "clip_value")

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
    model: str | None = _flag("M", str, "cnn (default), mlp, logistic, sparse, FILE.py:FUNCTION, FILE.keras or none")
    data: str | None = _flag(
        "D",
        str,
        f"a file, folder, archive, glob, URL, FILE.py:FUNCTION or one of {', '.join(DATA_SETS)} (the first by default)",
    )
    test_data: str | None = _flag("D", str, "default: the test part of --data, or else a fifth held out")
    label_column: str | None = _flag("C", str, "of a table, by name or by index from 0 (default: the first)")
    task: str | None = _flag("classification|regression", None, "default: as your model's loss and labels suggest")
    init_from: str | None = _flag("FILE", str, "first weights: a .keras or .npz file, a checkpoint, or a job's folder")
    epochs: int | None = _flag("N", COUNT, "default: enough for 50,000 samples, from 5 to 50")
    batch_size: int | None = _flag("N", COUNT, "samples in one worker's batch (default 64)")
    optimizer: str | None = _flag(
        "sgd|momentum|adam|adamw|adagrad|rmsprop|ftrl",
        None,
        "default: your model's own; adam if built in; adagrad if sparse; sgd if none",
    )
    learning_rate: float | None = _flag("RATE", POSITIVE, "default: your model's own, or the optimizer's")
    momentum: float | None = _flag("M", number(float, 0, 1), "or Adam's beta1; the default suits mode and codec")
    weight_decay: float | None = _flag("D", number(float, 0), "default 0.004 for adamw, otherwise 0")
    l1: float | None = _flag("S", number(float, 0), "for ftrl (default 0)")
    l2: float | None = _flag("S", number(float, 0), "for ftrl (default 0)")
    clip_norm: float | None = _flag("N", POSITIVE, "largest norm of one upload's gradients, taken together")
    clip_value: float | None = _flag("V", POSITIVE, "largest magnitude of a gradient's values")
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
    evaluate_every: int | None = _flag(
        "N", number(int, 0), "epochs; 0 is only at the end (default: as often as is cheap)"
    )
    max_loss_increase: float | None = _flag("X", number(float, 0), "stop once the test loss is this far above its best")
    timeline: bool | None = _flag("", _boolean, "write timeline.json, for Perfetto")
    heartbeat_timeout: float | None = _flag("SECONDS", number(float, 2), "silence that loses a lease (default 10)")
    progress_timeout: float | None = _flag("SECONDS", POSITIVE, "time to upload a lease (default 300)")
    checkpoint_every: float | None = _flag("SECONDS", POSITIVE, "default 60")
    out: str | None = _flag("DIR", str, "a folder or URL for checkpoints and results (default: a new folder in runs/)")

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

    def as_flags(self) -> list[str]:
        return [
            option(name if value else f"no_{name}") if isinstance(value, bool) else f"{option(name)}={value}"
            for name, value in self.given().items()
        ]

    def anchored(self, folder: Path) -> "Job":
        """With absolute paths, which mean the same to every process."""
        names = {
            "model": (*BUILT_IN_MODELS, NO_MODEL),
            "data": DATA_SETS,
            "test_data": DATA_SETS,
            "init_from": (),
            "out": (),
        }
        if is_url(self.model):
            raise InputError(f"--model is {self.model}, but a model is code, and must be a local file")
        paths: dict[str, Any] = {
            key: str((folder / Path(value).expanduser()).absolute())
            for key, value in self.given().items()
            if key in names and value not in names[key] and not is_url(value)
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
