"""What the three commands share: the flags that find a ps, logging, and how a failure ends them."""

import argparse
import dataclasses
import io
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from psserver.errors import InputError, PSError
from psserver.spec import ClusterSpec

LIFELINE_VARIABLE = "PSSERVER_LIFELINE"
ERROR_MARK = ": error: "


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}{ERROR_MARK}{message} (see --help)\n")


def add_spec_flags(parser: argparse.ArgumentParser, *, required: bool = True) -> None:
    add = parser.add_argument
    add("--cluster-spec", metavar="SPEC", required=required, help="a JSON or YAML file, or host:port")
    add("--token-file", metavar="FILE", help="the shared token (default: the spec's, or $PSSERVER_TOKEN)")
    add("--tls-ca", metavar="FILE", help="use TLS, and trust this authority")


def spec_from_flags(args: argparse.Namespace) -> ClusterSpec:
    spec = ClusterSpec.load(args.cluster_spec)
    return dataclasses.replace(spec, token_file=args.token_file or spec.token_file, tls_ca=args.tls_ca or spec.tls_ca)


def start_daemon() -> None:
    """Log to standard output, leaving standard error to failures."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("psserver")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if os.environ.pop(LIFELINE_VARIABLE, None):
        threading.Thread(target=_end_with_launcher, daemon=True).start()


def _end_with_launcher() -> None:
    """The launcher holds the other end of standard input, which closes even if it is killed."""
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def run(name: str, command: Callable[[], object]) -> int:
    """The exit status: 0 done, 2 bad usage or input, 1 anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and labels may not fit the terminal's encoding
    try:
        command()
        sys.stdout.flush()
    except PSError as error:
        print(f"{name}{ERROR_MARK}{' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
