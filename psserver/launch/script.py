"""Runs the user's script as one copy, as `python SCRIPT.py` would. It imports no backend: the script picks that."""

import argparse
import contextlib
import linecache
import os
import runpy
import sys
import traceback
from pathlib import Path

import idl
from psserver.client.channel import Channel, Target
from psserver.config import commands, gpus, script, seeds
from psserver.config.job import number
from psserver.errors import PSError, first_line
from psserver.keras import runtime

_PATIENCE_SECONDS = 30.0  # a script can fail before its ps is listening


def main() -> int:
    seeds.fix_hashes()
    parser = commands.Parser(prog="psctl")
    commands.add_spec_flags(parser)
    add = parser.add_argument
    add("--index", type=number(int, 0))
    add("--copies", type=number(int, 0), default=1)
    add("--name")
    add("--device", default="auto")
    add("--seed", type=int, default=0)
    add("--launch", default="")
    add("--on-edit", choices=("resume", "restart"))
    add("--local", action="store_true")
    add("--joined", action="store_true")
    add("--connect-timeout", type=float, default=60)
    add("--script", required=True)
    add("--argument", action="append", default=[])
    add("--stops", action="store_true", help="end the ps after the script; no launcher does it")
    args = parser.parse_args()
    commands.end_with_launcher()
    commands.interrupt_on_signals()  # so that it says goodbye, and its leases move at once
    if status := commands.run("psctl", lambda: _place(args)):
        return status
    try:
        status, failure = _run(args.script, args.argument)
        if not args.joined:
            _tell_ps(args, status, failure)
        elif failure:  # the launcher drops this copy, and the job goes on
            print(f"psctl{commands.ERROR_MARK}{failure}", file=sys.stderr)
    except KeyboardInterrupt as interrupt:
        return commands.status_after(interrupt)
    return status


def _tell_ps(args: argparse.Namespace, status: int, failure: str) -> None:
    """Reports the script's exception. Where no launcher does so, it also reports the chief's end and stops the ps."""
    placed = script.placement()
    if placed is None or not (status == script.FAILED or (args.stops and not status and not placed.number)):
        return
    ending = idl.Ending.FAILED if status else idl.Ending.FINISHED
    with (
        contextlib.suppress(PSError),
        contextlib.closing(Channel(Target.of(commands.spec_from_flags(args), _PATIENCE_SECONDS))) as ps,
    ):
        ps.call("report_ending", ending=ending, cause=f"{Path(args.script).name} failed in {placed.name}: {failure}")
        if args.stops:
            ps.call("stop")


def _place(args: argparse.Namespace) -> None:
    spec, index = commands.spec_from_flags(args), commands.index_from_flags(args, "worker") or 0
    name = args.name or f"worker-{index}"
    connection = (str(spec.ps[0]), index, args.connect_timeout, spec.token_file, spec.tls_ca)
    job = (args.seed, args.launch, args.on_edit)
    script.Placement(*connection, name, *job, args.local, args.copies, args.joined).publish()
    os.environ |= gpus.environment_for(args.device, index)
    if args.device == "cpu":
        runtime.keep_to_cpu()
    if index:  # the chief's output is the script's own, so only the others' logs say what is chosen
        commands.log_to_output()
    seeds.set_defaults(args.seed)


def _run(path: str, arguments: list[str]) -> tuple[int, str]:
    """Runs the script. Returns this copy's exit status and, if it has failed, the cause."""
    sys.argv, sys.path[:0] = [path, *arguments], [str(Path(path).resolve().parent)]
    linecache.getlines(path)  # it may be edited while it runs, and a PyTorch loop's text is read later
    try:
        runpy.run_path(path, run_name="__main__")
    except BaseException as error:
        if isinstance(error, SystemExit) and error.code in (None, 0):
            return 0, ""
        for interrupt in (error, error.__context__):  # a script may answer one with an exit status of its own
            if isinstance(interrupt, KeyboardInterrupt):
                raise interrupt from None
        if isinstance(error, SystemExit):
            print(cause := f"exit status {error.code}" if isinstance(error.code, int) else error.code, file=sys.stderr)
            return script.FAILED, str(cause)
        if isinstance(error, PSError) and error.code in (idl.ErrorCode.NOT_READY, idl.ErrorCode.BUSY):  # not its fault
            print(f"psctl{commands.ERROR_MARK}{error}", file=sys.stderr)
            return 1, ""
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return script.FAILED, type(error).__name__ + f": {first_line(error)}" * bool(str(error))
    return 0, ""


if __name__ == "__main__":
    sys.exit(main())
