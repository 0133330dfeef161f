"""`psctl run`."""

import argparse
import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from psserver.cli.progress import Progress
from psserver.config import commands, environment
from psserver.config.flags import JobFlags
from psserver.config.job import COUNT, new_run_folder, number, option
from psserver.config.models import NO_MODEL
from psserver.data import load
from psserver.errors import InputError, PSError
from psserver.keras import runtime
from psserver.launch import slurm
from psserver.launch.cluster import Cluster
from psserver.launch.engine import Engine, LaunchPlan, Local, Resources
from psserver.launch.process import PS, SCRIPT, WORKER
from psserver.launch.ray import Ray
from psserver.launch.spark import Spark
from psserver.launch.ssh import Ssh
from psserver.observe import summary, text
from psserver.observe.ending import FINISHED, STOPPED
from psserver.storage import places
from psserver.storage.folder import MODEL, SAFETENSORS

_POLL_SECONDS = 0.25
_RESOURCES = {"cpus": (COUNT, "N"), "gpus": (number(float, 0), "N"), "memory": (COUNT, "MIB")}
_SCRIPT_FLAGS = (
    *("workers", "out", "seed", "codec", "momentum", "timeline"),
    *("heartbeat_timeout", "progress_timeout", "checkpoint_every", "durable"),
)
_ENGINES_OF = {
    "engine_address": ("ray", "spark"),
    "slurm_options": ("slurm",),
    **dict.fromkeys(("worker_gpus", "worker_memory", "ps_cpus", "ps_gpus", "ps_memory"), ("ray", "slurm")),
}


def _hosts(text: str) -> list[str]:
    hosts = [host for host in map(str.strip, text.split(",")) if host]
    if not hosts or len(set(hosts)) < len(hosts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of different hosts")
    return hosts


def add_host_flags(parser: argparse.ArgumentParser, add_hosts: Callable[..., object]) -> None:
    add = parser.add_argument
    add_hosts("--hosts", type=_hosts, metavar="HOST,HOST", help="train there over ssh, with a worker for each GPU")
    add("--host-python", metavar="PATH", help="the hosts' Python that has psserver (default: it is searched for)")
    add("--exclude", action="append", default=[], metavar="PATH", help="is not sent to --hosts; each uses its own")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=runtime.device_flag, default="auto", metavar="auto|cpu|gpu:N", help="of workers")
    add("--max-restarts", type=number(int, 0), default=3, metavar="N", help="of each daemon (default 3)")
    add_host_flags(parser, add)
    add("--token-file", type=commands.file_name, metavar="FILE", help="the shared token (default: a new one)")
    commands.add_server_flags(parser, "default 1")
    add = partial(parser.add_mutually_exclusive_group().add_argument, dest="on_edit", action="store_const")
    add("--resume", const="resume", help="go on from --out's weights, although the script has changed")
    add("--restart", const="restart", help="train the script from its start, and move --out's work aside")
    add = parser.add_argument_group("engines").add_argument
    add(
        "--engine",
        choices=("local", "ray", "spark", "slurm"),
        help="default: this task's part in $TF_CONFIG, or else local",
    )
    add(
        "--engine-address",
        metavar="ADDRESS",
        help="of a Ray cluster or a Spark master (default: as the engine finds it)",
    )
    add("--slurm-options", metavar="TEXT", help="for sbatch, such as --slurm-options='--nodes 4 --time 60'")
    for role in ("worker", "ps"):
        for name, (parse, metavar) in _RESOURCES.items():
            add(f"--{role}-{name}", type=parse, metavar=metavar, help=f"for each {role}")
    JobFlags.add_to(parser)
    parser.add_argument(
        "script", nargs="?", metavar="SCRIPT.py", help="a script that calls psserver.keras.fit or psserver.torch.join"
    )
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")


def run(args: argparse.Namespace) -> None:
    if args.engine is None and args.hosts is None and (task := environment.assignment()) is not None:
        _take_part(args, task)
    for signum in commands.ending_signals():
        signal.signal(signum, signal.default_int_handler)
    commands.survive_full_disk()
    plan = plan_from(args)
    if args.engine == "slurm" and not slurm.in_allocation():
        slurm.submit(plan, args.slurm_options or "", _with_flag(f"--out={plan.job.out}", plan))
        return
    try:
        with contextlib.closing(_engine(args, plan)) as engine:
            train(engine.plan if isinstance(engine, Ssh) else plan, engine)
    except KeyboardInterrupt:
        text.say(f"to resume: {_resuming_command(args, plan)}")
        raise


def _resuming_command(args: argparse.Namespace, plan: LaunchPlan) -> str:
    """Repeats this command for the shell, with its --out and without the --restart that would set its work aside."""
    end = len(sys.argv) - len(plan.script)
    own = [word for word in sys.argv[2:end] if not (word.startswith("--rest") and "--restart".startswith(word))]
    out = [] if args.out else ["--out", str(plan.job.out)]
    return shlex.join(["psctl", "run", *out, *own, *sys.argv[end:]])


def _with_flag(flag: str, plan: LaunchPlan) -> list[str]:
    """Gives this command's arguments, with one more before the script's."""
    end = len(sys.argv) - len(plan.script)
    return [*sys.argv[1:end], flag, *sys.argv[end:]]


def _script(args: argparse.Namespace, job: JobFlags) -> tuple[tuple[str, ...], JobFlags]:
    """Checks a script's flags. Returns its command line, and the job for its ps."""
    if args.script is None:
        if args.on_edit:
            raise InputError(f"--{args.on_edit} is for a script; a job resumes if --out holds it, and else starts")
        return (), job
    if not Path(args.script).is_file():
        raise InputError(f"no script at {args.script}")
    if foreign := [option(name) for name in job.given() if name not in _SCRIPT_FLAGS]:
        named = f"{', '.join(foreign)} {'are' if len(foreign) > 1 else 'is'}"
        raise InputError(f"{named} for the script to decide; its own arguments go after {args.script}")
    if job.codec == "topk":
        raise InputError("--codec topk belongs to step-by-step training, but a script runs in rounds")
    implied = JobFlags(model=NO_MODEL, optimizer=None if job.momentum is None else "momentum")
    return (str(Path(args.script).absolute()), *args.arguments), job.over(implied)


def plan_from(args: argparse.Namespace) -> LaunchPlan:
    script, job = _script(args, JobFlags.from_arguments(args).over(JobFlags(workers=2, out=str(new_run_folder()))))
    if job.model == NO_MODEL and not script:
        raise InputError("--model none has nothing to train; start a plain store with ps-daemon")
    for name, engines in _ENGINES_OF.items():
        if getattr(args, name) is not None and args.engine not in engines:
            raise InputError(f"{option(name)} needs --engine {' or '.join(engines)}")
    for name in (name for name in ("workers", "engine") if args.hosts and getattr(args, name) is not None):
        raise InputError(f"--hosts decides where the workers are, so it cannot go with {option(name)}")
    if args.exclude and not args.hosts:
        raise InputError("--exclude needs --hosts; no other way of running sends data")
    if args.ps_gpus:
        print("warning: a ps uses no GPU, so --ps-gpus reserves none", file=sys.stderr)
    for source in filter(None, (job.data, job.test_data)):
        load.check_exists(source)
    worker, ps = (Resources(*(getattr(args, f"{role}_{name}") for name in _RESOURCES)) for role in ("worker", "ps"))
    return LaunchPlan(
        job,
        job.workers or 0,
        args.servers or 1,
        args.device,
        args.max_restarts,
        worker,
        ps._replace(gpus=None),
        args.http_port,
        args.bind,
        args.token_file,
        script,
        args.on_edit,
        host_python=args.host_python,
        excluded=tuple(map(os.path.abspath, args.exclude)),
    )


def _engine(args: argparse.Namespace, plan: LaunchPlan) -> Engine:
    if args.hosts is not None:
        return Ssh(plan, args.hosts, args.host_python, args.exclude)
    if args.engine == "ray":
        return Ray(plan, args.engine_address)
    if args.engine == "spark":
        return Spark(plan, master=args.engine_address)
    return slurm.Slurm(plan) if args.engine == "slurm" else Local(plan)


def train(plan: LaunchPlan, engine: Engine) -> dict[str, Any]:
    """Runs the job, and returns its summary. Raises unless it has finished."""
    before = summary.find(out := str(plan.job.out))
    # Standard output is a script's own, so everything else then goes to standard error.
    with (
        contextlib.closing(Progress()) as progress,
        Cluster(plan, engine, text.say if plan.script else progress.say) as cluster,
    ):
        while cluster.supervise(_POLL_SECONDS):
            if cluster.status is not None and not plan.script:
                progress.show(cluster.status)
    if (document := summary.find(out) or {}).get("outcome") == STOPPED:
        raise PSError(f"the job was stopped before its end; the same command with --out {shlex.quote(out)} resumes it")
    if document.get("outcome") != FINISHED or document == before:
        raise PSError(f"the job has ended, but its {summary.FILE} could not be written to {out}")
    if plan.script and not document["in_rounds"]:
        calls = "psserver.keras.fit or psserver.torch.join"
        text.say(f"warning: {document['script']} never called {calls}, so its copies shared no work")
    elif plan.script:
        model = next((name for name in (SAFETENSORS, MODEL) if name in places.at(out).names()), None)
        text.say("\n".join(summary.closing_lines(document, out, model)))
    return document


def _take_part(args: argparse.Namespace, task: environment.Assignment) -> None:
    """Become the one daemon that the environment asks of this process."""
    for name in ("servers", "worker_cpus", *_ENGINES_OF):
        if getattr(args, name) is not None:
            raise InputError(f"{option(name)} has no meaning where the environment describes the cluster; add --engine")
    own = ("token_file", "bind", "http_port") if task.role == "ps" else ("token_file", "device")
    flags = [f"{option(name)}={getattr(args, name)}" for name in own if getattr(args, name) is not None]
    script, job = _script(args, JobFlags.from_arguments(args))
    if script and task.role == "evaluator":
        raise InputError("a script's chief runs its validation, so the cluster needs no evaluator")
    if script and task.role == "worker":
        own_flags = [f"--seed={job.seed or 0}", *(f"--argument={each}" for each in script[1:])]
        own_flags += [f"--copies={len(task.spec.workers) or job.workers or 0}"]
        own_flags += [f"--on-edit={args.on_edit}"] * bool(args.on_edit)
        commands.exec_daemon(SCRIPT, ["--connect-timeout=900", *flags, *own_flags, f"--script={script[0]}", "--stops"])
    flags += job.as_arguments()
    if task.role == "ps":
        flags += [f"--script={Path(path).name}" for path in script[:1]]
        commands.exec_daemon(PS, ["--exit-when-done", *["--insecure"] * args.insecure, *flags])
    commands.exec_daemon(WORKER, ["--connect-timeout=900", *["--evaluator"] * (task.role == "evaluator"), *flags])
