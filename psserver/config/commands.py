"""What the three commands share: the flags that find a ps, logging, and how a failure ends them."""

import argparse
import contextlib
import dataclasses
import io
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from psserver import limits
from psserver.config import environment
from psserver.config.job import number
from psserver.config.spec import ClusterSpec
from psserver.errors import InputError, PSError

LIFELINE_VARIABLE = "PSSERVER_LIFELINE"
ERROR_MARK = ": error: "

_REPEAT_SECONDS = 0.1

_lifeline: dict[str, str] = {}  # for a successor of this process, and not for its children


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}{ERROR_MARK}{message} (see --help)\n")


def file_name(text: str) -> str:
    """Refuses the empty name that an unset shell variable leaves, which would turn a guard off."""
    if not text.strip():
        raise argparse.ArgumentTypeError("it is empty; name a file, or leave the flag out")
    return text


def add_spec_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--cluster-spec", metavar="SPEC", help="a JSON or YAML file, or host:port (default: from $TF_CONFIG)")
    add(
        "--token-file",
        type=file_name,
        metavar="FILE",
        help="the shared token (default: the spec's, or $PSSERVER_TOKEN)",
    )
    add("--tls-ca", type=file_name, metavar="FILE", help="use TLS, and trust this authority")


def add_server_flags(parser: argparse.ArgumentParser, default_servers: str) -> None:
    """Adds the flags of ps-daemon that `psctl run` passes on."""
    add = parser.add_argument
    add(
        "--servers",
        type=number(int, 1, limits.SHARDS + 1),
        metavar="N",
        help=f"shards of the weights ({default_servers})",
    )
    add(
        "--http-port",
        type=number(int, 0, 2**16),
        metavar="PORT",
        help="serve the live page, /metrics, /healthz and the model",
    )
    add("--bind", metavar="HOST", help="listen here instead of on the spec's address")
    add("--insecure", action="store_true", help="allow listening beyond loopback without a token")


def _model_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not of letters, digits, dots and hyphens")
    return text


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--name", type=_model_name, default="model", help="of the model in HTTP's routes (default model)")
    add("--tls-cert", metavar="FILE", help="serve TLS with this certificate chain (PEM)")
    add("--tls-key", metavar="FILE", help="its private key, if that is in another file")


def spec_from_flags(args: argparse.Namespace) -> ClusterSpec:
    if args.cluster_spec is not None:
        spec = ClusterSpec.load(args.cluster_spec)
    elif (task := environment.assignment()) is not None:
        spec = task.spec
    else:
        raise InputError("--cluster-spec is required, unless $TF_CONFIG or XLearning's variables describe the cluster")
    return dataclasses.replace(spec, token_file=args.token_file or spec.token_file, tls_ca=args.tls_ca or spec.tls_ca)


def index_from_flags(args: argparse.Namespace, *roles: str) -> int | None:
    """Finds this process's index: `--index`, or else the environment's, if that gave the spec and one of `roles`."""
    if args.index is not None or args.cluster_spec is not None or (task := environment.assignment()) is None:
        return None if args.index is None else int(args.index)
    if task.role not in roles:
        raise InputError(f"the environment makes this a {task.role} task; `psctl run` starts the right daemon for any")
    return task.index


def ending_signals() -> list[signal.Signals]:
    """Lists the signals that ask for a clean end. A closed terminal is one, except under nohup."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


class Terminated(KeyboardInterrupt):
    """An interrupt by SIGTERM. A scheduler restarts a task only if its exit status says that a signal ended it."""


def _interrupt(signum: int, _: object) -> NoReturn:
    raise Terminated if signum == signal.SIGTERM else KeyboardInterrupt


def interrupt_on_signals() -> None:
    """Raises an interrupt once for each ending signal, since a user's script may catch it on purpose and go on."""
    for signum in ending_signals():
        signal.signal(signum, _interrupt)


@contextlib.contextmanager
def interrupting_until_heard() -> Iterator[None]:
    """Repeats an interrupt until it takes effect: a finalizer swallows one, as does a compiled module that loads."""

    def interrupt(signum: int, frame: object) -> None:
        def repeat(*_: object) -> None:
            if sys.exc_info()[1] is None:  # or the way out has begun
                signal.raise_signal(signum)

        signal.signal(signal.SIGALRM, repeat)
        signal.setitimer(signal.ITIMER_REAL, _REPEAT_SECONDS, _REPEAT_SECONDS)
        _interrupt(signum, frame)

    before = {signum: signal.signal(signum, interrupt) for signum in ending_signals()}
    try:
        yield
    finally:
        for signum, handler in before.items():
            signal.signal(signum, handler)
        signal.setitimer(signal.ITIMER_REAL, 0)


def status_after(interrupt: KeyboardInterrupt) -> int:
    return 128 + signal.SIGTERM if isinstance(interrupt, Terminated) else 1


def exec_daemon(module: str, arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with one of our daemons."""
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, "-P", "-m", module, *arguments], os.environ | _lifeline)


class _Lossy(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            raise
        except OSError:
            return len(data)


def survive_full_disk() -> None:
    """Makes the standard streams drop what they cannot write."""
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is getattr(sys, f"__{name}__") and stream is not None:
            raw = io.BufferedWriter(_Lossy(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True))


def start_daemon() -> None:
    survive_full_disk()
    log_to_output()
    end_with_launcher()


def log_to_output() -> None:
    """Sends the log to standard output, which leaves standard error to failures."""
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("psserver")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def end_with_launcher() -> None:
    """Ends this process when its launcher does: standard input then closes, even if the launcher was killed."""
    if os.environ.pop(LIFELINE_VARIABLE, None):
        _lifeline[LIFELINE_VARIABLE] = "1"
        threading.Thread(target=_await_end_of_input, daemon=True).start()


def _await_end_of_input() -> None:
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def run(name: str, command: Callable[[], object]) -> int:
    """Runs a command. Returns its exit status: 0 done, 2 bad usage or input, 143 SIGTERM, 1 anything else."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names and labels may not fit the terminal's encoding
    try:
        command()
        sys.stdout.flush()
    except PSError as error:
        print(f"{name}{ERROR_MARK}{' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interrupt:
        print(f"{name}: interrupted", file=sys.stderr)
        return status_after(interrupt)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    return 0
