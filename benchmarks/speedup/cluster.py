"""A job through the installed commands, with each host in a namespace behind its own link. Needs root."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import FASHION, IMPORTABLE, ONE_THREAD, command, star, started
from benchmarks.speedup.task import Task, recorded
from psserver.config.security import TOKEN_VARIABLE

SLOWDOWN = "SPEEDUP_SLOWDOWN"  # tells a script's copy how many times as long its steps are to take

_MODELS = Path(__file__).with_name("models.py")


class Machines(NamedTuple):
    slowdowns: tuple[int, ...]  # each worker's step time, in units of the task's
    megabits: int | None

    @property
    def name(self) -> str:
        return f"{'+'.join(map(str, self.slowdowns))}-{self.megabits}"


def rounds(task: Task, machines: Machines) -> dict[str, Any]:
    """With default flags."""
    return recorded(f"rounds-{machines.name}-{task.name}", lambda: train(task, machines, "padded", ()))


def step_by_step(task: Task, machines: Machines) -> dict[str, Any]:
    """With the best flags that were found for it."""
    flags = ("--codec=topk", "--local-steps=4", f"--learning-rate={task.rate}", "--schedule=cosine")
    return recorded(f"steps-{machines.name}-{task.name}", lambda: train(task, machines, "sleeping", flags))


def script(path: str, arguments: Sequence[object], machines: Machines, **variables: str) -> dict[str, Any]:
    """Runs a script's copies with default flags. Returns the JSON of the chief's last line, and the job's summary."""
    count, environment = len(machines.slowdowns), os.environ | ONE_THREAD | IMPORTABLE | variables
    environment |= {TOKEN_VARIABLE: secrets.token_hex()}
    with star(1 + count, machines.megabits) as (_, hosts), contextlib.ExitStack() as stack:
        out, spec = stack.enter_context(tempfile.TemporaryDirectory()), f"--cluster-spec={hosts[0].address}"
        ps = command("ps-daemon", spec, "--model=none", f"--workers={count}", f"--out={out}")
        stack.enter_context(started([*hosts[0].ps, *ps], env=environment))
        copy = [sys.executable, "-m", "psserver.launch.script", spec, f"--script={path}", f"--copies={count}"]
        copy += ["--launch=benchmark", "--device=cpu", *(f"--argument={each}" for each in arguments)]
        copies = []
        for index, (host, slowdown) in enumerate(zip(hosts[1:], machines.slowdowns, strict=True)):
            own = {"env": environment | {SLOWDOWN: str(slowdown)}, "stdout": subprocess.PIPE}
            copies.append(stack.enter_context(started([*host.ps, *copy, f"--index={index}"], **own)))
        output, _ = copies[0].communicate()
        if copies[0].returncode:
            raise RuntimeError(f"the chief failed:\n{output}")
        return dict(json.loads(output.splitlines()[-1])) | {
            "summary": json.loads(Path(out, "summary.json").read_text())
        }


def train(task: Task, machines: Machines, function: str, flags: Sequence[str]) -> dict[str, Any]:
    count = len(machines.slowdowns)
    environment = os.environ | ONE_THREAD | IMPORTABLE | {TOKEN_VARIABLE: secrets.token_hex()}
    with star(1 + count, machines.megabits) as (_, hosts), contextlib.ExitStack() as stack:
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        common = ("--cluster-spec", hosts[0].address, "--model", f"{_MODELS}:{function}")
        job = ("--data", FASHION, "--epochs", int(task.epochs), "--seed", task.seed, "--workers", count, "--out", out)
        ps_command = [*hosts[0].ps, *command("ps-daemon", *common, *job, *flags, "--exit-when-done")]
        ps = stack.enter_context(started(ps_command, env=environment | task.as_environment(), stdout=subprocess.PIPE))
        for index, (host, slowdown) in enumerate(zip(hosts[1:], machines.slowdowns, strict=True)):
            own = task.but(step_seconds=slowdown * task.step_seconds).as_environment()
            worker = command("worker-daemon", *common, "--index", index, "--connect-timeout", 300)
            stack.enter_context(started([*host.ps, *worker], env=environment | own))
        log, _ = ps.communicate()
        if ps.returncode:
            raise RuntimeError(f"the ps failed:\n{log}")
        summary = json.loads((out / "summary.json").read_text())
        import keras

        from benchmarks.speedup import models

        return models.scores_of(keras.saving.load_model(out / "model.keras", compile=False)) | {
            "seconds": summary["train_seconds"],
            "curve": [(point["seconds"], point["loss"]) for point in summary["history"] if point.get("loss")],
            "steps": [worker["step"] for worker in summary["workers"]],
            "log": log,
        }
