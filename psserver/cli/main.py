"""`psctl`: its subcommands and their flags."""

import argparse
import sys
from collections.abc import Callable

from psserver.cli import bench, join, predict, queries, results, run, status
from psserver.config import commands
from psserver.config.job import POSITIVE, number
from psserver.keras import runtime

Action = Callable[[argparse.Namespace], None]


def serve(args: argparse.Namespace) -> None:
    from psserver.server import serving  # here, since every psctl command would pay for gevent

    serving.serve(args)


def _add_serve_flags(parser: argparse.ArgumentParser) -> None:
    commands.add_spec_flags(parser)
    commands.add_serving_flags(parser)
    add = parser.add_argument
    add("--http-port", type=number(int, 0, 2**16), default=8501, metavar="PORT", help="default 8501")
    add("--bind", metavar="HOST", help="default: the spec's address, or else 127.0.0.1")
    add("--insecure", action="store_true", help="allow listening beyond loopback without a token")
    add("--device", type=runtime.device_flag, default="auto", metavar="auto|cpu|gpu:N", help="default auto")


def parser() -> argparse.ArgumentParser:
    parser = commands.Parser(prog="psctl", description="Run a job, look at a running ps, or use what a job has left.")
    subcommands = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(action: Action, text: str) -> argparse.ArgumentParser:
        sub = subcommands.add_parser(action.__name__.replace("_", "-"), help=text, description=text)
        sub.set_defaults(action=action)
        return sub

    def add_query(action: Action, text: str) -> argparse.ArgumentParser:
        sub, seconds = add(action, text), number(float, 0, 1e9)
        commands.add_spec_flags(sub)
        sub.add_argument("--json", action="store_true", help="print JSON")
        sub.add_argument("--timeout", type=seconds, default=5, metavar="SECONDS", help="to reach the ps (default 5)")
        return sub

    def add_on_checkpoint(action: Action, text: str) -> argparse.ArgumentParser:
        sub = add(action, text)
        sub.add_argument("source", metavar="DIR", help="a job's folder or URL, for its latest step; or a checkpoint")
        sub.add_argument("--model", metavar="M", help="FILE.py:FUNCTION or FILE.keras, if the job's own has moved")
        return sub

    run.add_flags(add(run.run, "train with a ps and several workers, on this machine or through an engine"))
    join.add_flags(add(join.join, "add machines to the job that psctl run has in a folder"))
    sub = add_query(status.status, "show the job's progress, its workers, and what holds it back")
    sub.add_argument("--watch", type=POSITIVE, nargs="?", const=1.0, metavar="SECONDS", help="and keep showing it")
    add_query(queries.forecast, "show which worker needs weights next, and when")
    sub = add_query(predict.predict, "run the live model on samples")
    sub.add_argument("files", nargs="+", metavar="FILE", help="images, tables, LIBSVM, .npy or IDX")
    add_query(bench.bench, "measure the link to a ps (its own, without --cluster-spec) and the codecs")
    add_query(queries.stop, "checkpoint the job, and end the ps and its workers")
    sub = add_on_checkpoint(results.export, "write a checkpoint's model as .keras, a SavedModel or .npz")
    sub.add_argument("--format", type=str.lower, choices=results.FORMATS, help="default: by --output, or else keras")
    sub.add_argument("--output", "--out", "-o", metavar="PATH", help="default: step-N in the job's folder")
    sub = add_on_checkpoint(results.evaluate, "score a checkpoint's model")
    sub.add_argument("--test-data", "--data", metavar="D", help="default: the job's test data")
    sub.add_argument("--json", action="store_true", help="print JSON")
    sub = add_on_checkpoint(serve, "serve a .keras file, or a job's newest checkpoint, over HTTP and Thrift")
    _add_serve_flags(sub)
    sub = add(results.report, "write a job's page as one HTML file")
    sub.add_argument("source", metavar="DIR", help="the job's folder or URL")
    sub.add_argument("--output", "--out", "-o", metavar="FILE", help="default: report.html in the job's folder")
    sub = add(results.accept_loss, "let a job whose log is damaged go on from the last step that can be read")
    sub.add_argument("source", metavar="DIR", help="the job's folder or URL")
    return parser


def main() -> int:
    args = parser().parse_args()
    return commands.run("psctl", lambda: args.action(args))


if __name__ == "__main__":
    sys.exit(main())
