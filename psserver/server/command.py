"""`ps-daemon`: its flags, and the checks that come before it serves."""

import argparse
import contextlib
import ipaddress
import logging
import resource
import ssl
import sys
from pathlib import Path

import gevent.ssl

from psserver import commands, security
from psserver.errors import InputError, first_line
from psserver.job import COUNT, POSITIVE, Job, new_run_folder, number
from psserver.keras import runtime
from psserver.limits import MIB
from psserver.server import listener, settings
from psserver.server.daemon import Daemon, Options
from psserver.server.folder import Folder
from psserver.server.preparation import Prepared, prepare
from psserver.spec import Address

log = logging.getLogger("psserver.server")


def parser() -> argparse.ArgumentParser:
    parser = commands.Parser(prog="ps-daemon", description="Hold a job's weights, and serve Store and Predict.")
    commands.add_spec_flags(parser)
    add, policy = parser.add_argument, listener.Policy
    add(
        "--index",
        type=number(int, 0),
        default=0,
        metavar="N",
        help="which ps of the spec this is (default 0)",
    )
    add("--exit-when-done", action="store_true", help="exit after the export instead of serving on")
    add(
        "--device",
        type=runtime.device_flag,
        default="cpu",
        metavar="auto|cpu|gpu:N",
        help="for inference (default cpu)",
    )
    add("--bind", metavar="HOST", help="listen here instead of on the spec's address")
    add("--insecure", action="store_true", help="allow listening beyond loopback without a token")
    add("--tls-cert", metavar="FILE", help="serve TLS with this certificate chain (PEM)")
    add("--tls-key", metavar="FILE", help="its private key, if that is in another file")
    add(
        "--max-connections",
        type=COUNT,
        default=policy.max_connections,
        metavar="N",
        help="default %(default)s",
    )
    add("--max-in-flight", type=COUNT, default=4096, metavar="MIB", help="of all blobs (default %(default)s)")
    add(
        "--stall-timeout",
        type=POSITIVE,
        default=policy.stall_timeout,
        metavar="SECONDS",
        help="default %(default)g",
    )
    Job.add_flags(parser)
    return parser


def main() -> int:
    args = parser().parse_args()
    commands.start_daemon()
    return commands.run("ps-daemon", lambda: _serve(args))


def _serve(args: argparse.Namespace) -> None:
    spec = commands.spec_from_flags(args)
    if args.index >= len(spec.ps):
        raise InputError(f"--index is {args.index}, but the spec lists {len(spec.ps)} ps")
    token, address = security.find_token(spec), spec.ps[args.index]
    policy = listener.Policy(args.max_connections, args.stall_timeout, _tls(args, spec.tls_ca))
    sock = listener.bind(Address(args.bind.strip("[]") if args.bind else address.host, address.port))
    check_exposure(sock.getsockname()[0], token, insecure=args.insecure)
    _allow_descriptors(2 * args.max_connections + 256)

    job = Job.from_flags(args).over(spec.job).over(Job(workers=len(spec.workers) or None))
    folder, checkpoint = None, None
    if job.out is not None:
        folder = Folder(Path(job.out))
        checkpoint = folder.load()
    else:
        job = job.over(Job(out=str(new_run_folder())))  # made only once the job is known to be sound
    prepared = prepare(job, checkpoint, args.device)
    folder = folder or Folder(Path(job.out or ""))
    _announce(prepared)
    daemon = Daemon(prepared, folder, checkpoint, Options(policy, token, args.max_in_flight * MIB, args.exit_when_done))
    del checkpoint  # it is as large as the model and its slots
    daemon.serve(sock)


def _announce(prepared: Prepared) -> None:
    job, model = prepared.description.job, prepared.model
    if model is not None:
        log.info(
            "%s (%s parameters) on %s (%s samples, %s to test), %d epochs, codec %s",
            *(job.model, f"{model.parameters:,}", job.data, f"{len(model.data.train):,}"),
            *(f"{len(model.data.test):,}", job.epochs, job.codec),
        )
    log.info("%s", settings.announce(job, prepared.description.optimizer))
    log.info("checkpoints and results go to %s", job.out)


def check_exposure(host: str, token: str | None, *, insecure: bool) -> None:
    if token is None and not insecure and not ipaddress.ip_address(host).is_loopback:
        raise InputError(
            f"listening on {host} without a token would let anyone change the weights; make one with "
            "`(umask 077; python3 -c 'import secrets; print(secrets.token_hex())' > token)` "
            "and give every node --token-file token, or else pass --insecure"
        )


def _tls(args: argparse.Namespace, authority: str | None) -> ssl.SSLContext | None:
    if args.tls_cert is None:
        if args.tls_key or authority:
            raise InputError("TLS is asked for (--tls-key or tls_ca), so the ps needs --tls-cert")
        return None
    context = gevent.ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)  # with the standard one, a silent peer stops the hub
    try:
        context.load_cert_chain(args.tls_cert, args.tls_key, password="")
    except OSError as error:
        raise InputError(f"cannot load the certificate {args.tls_cert} and its key: {first_line(error)}") from None
    return context


def _allow_descriptors(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))


if __name__ == "__main__":
    sys.exit(main())
