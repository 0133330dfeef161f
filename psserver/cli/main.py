"""`psctl`: its subcommands and their flags."""

import argparse
import sys
from collections.abc import Callable

from psserver import commands
from psserver.cli import bench, queries, run
from psserver.job import Job, number
from psserver.keras import runtime


def parser() -> argparse.ArgumentParser:
    parser = commands.Parser(prog="psctl", description="Run a job on this machine, or look at a running ps.")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(name: str, action: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        sub = subcommands.add_parser(name, help=text, description=text)
        sub.set_defaults(action=action)
        return sub

    def add_query(name: str, action: Callable[[argparse.Namespace], None], text: str) -> argparse.ArgumentParser:
        sub = add(name, action, text)
        commands.add_spec_flags(sub, required=name != "bench")
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument(
            "--timeout",
            type=number(float, 0, 1e9),
            default=5,
            metavar="SECONDS",
            help="to reach the ps (default 5)",
        )
        return sub

    sub = add("run", run.run, "train with one ps and several workers on this machine")
    sub.add_argument("--device", type=runtime.device_flag, default="auto", metavar="auto|cpu|gpu:N", help="of workers")
    sub.add_argument("--max-restarts", type=number(int, 0), default=3, metavar="N", help="of each daemon (default 3)")
    Job.add_flags(sub)
    add_query("status", queries.status, "show the job's progress and its workers")
    add_query("forecast", queries.forecast, "show which worker needs weights next, and when")
    sub = add_query("predict", queries.predict, "run the live model on samples")
    sub.add_argument("files", nargs="+", metavar="FILE", help="images, CSV, LIBSVM, .npy or IDX")
    add_query("bench", bench.bench, "measure the link to a ps (its own, without --cluster-spec) and the codecs")
    add_query("stop", queries.stop, "checkpoint the job, and end the ps and its workers")
    return parser


def main() -> int:
    args = parser().parse_args()
    return commands.run("psctl", lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
