"""`worker-daemon`: its flags, and the way from start-up to the training loop."""

import argparse
import dataclasses
import logging
import os
import signal
import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

import idl
from psserver import commands, stopwatch
from psserver.client.channel import Channel, Target
from psserver.client.prefetch import Prefetcher
from psserver.client.session import Session
from psserver.data import load
from psserver.description import Description
from psserver.errors import InputError
from psserver.job import Job, number
from psserver.keras import runtime
from psserver.layout import Layout
from psserver.wire import codecs
from worker import agreement, heartbeat
from worker.loop import Loop

if TYPE_CHECKING:
    from worker.trainer import Trainer

log = logging.getLogger("psserver.worker")

_SILENCE_SECONDS = 30.0


def parser() -> argparse.ArgumentParser:
    parser = commands.Parser(prog="worker-daemon", description="Train on the data that a ps hands out.")
    commands.add_spec_flags(parser)
    add, seconds = parser.add_argument, number(float, 0, 1e9)
    add("--index", type=number(int, 0), metavar="N", help="names this worker, and picks its GPU")
    add("--device", type=runtime.device_flag, default="auto", metavar="auto|cpu|gpu:N", help="default auto")
    add(
        "--connect-timeout",
        type=seconds,
        default=60,
        metavar="SECONDS",
        help="to wait for the ps (default 60)",
    )
    add(
        "--reconnect-timeout",
        type=seconds,
        default=900,
        metavar="SECONDS",
        help="for it to return (default 900)",
    )
    Job.add_flags(parser)
    return parser


def main() -> int:
    args = parser().parse_args()
    commands.start_daemon()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it says goodbye, and its leases move at once
    return commands.run("worker-daemon", lambda: _work(args))


def _work(args: argparse.Namespace) -> None:
    spec, flags = commands.spec_from_flags(args), Job.from_flags(args)
    target = Target.of(spec, args.connect_timeout)
    if flags.data is not None:
        load.check_exists(flags.data)
    device = runtime.start(args.device, args.index or 0)  # first, since the ps is importing TensorFlow too
    message = _describe(target)
    description = Description.from_json(message.job)
    job = agreement.job_for_worker(flags, spec.job, description)
    assert job.codec and job.prefetch and job.heartbeat_timeout

    name = f"{socket.gethostname()}:{os.getpid()}" if args.index is None else f"worker-{args.index}"
    target = dataclasses.replace(target, patience=args.reconnect_timeout, silence=_SILENCE_SECONDS)
    session = Session(target, codecs.BY_NAME[job.codec], name, device, partial(agreement.check_same_job, description))
    prefetcher = Prefetcher(session, job.prefetch)
    try:
        with heartbeat.beating(session, prefetcher.report, job.heartbeat_timeout):
            trainer = _trainer(job, description, Layout.of(message.layout or ()))
            log.info("%s trains %s on %s, codec %s, prefetch %s", name, job.model, device, job.codec, job.prefetch)
            loop = Loop(session, prefetcher, trainer, job)
            loop.run()
    finally:
        prefetcher.close(finish=False)
    log.info("the job %s", "was stopped" if loop.state == idl.JobState.STOPPING else "is finished")
    log.info("stopwatch\n%s", stopwatch.table(name, session.stopwatch.timings()))


def _describe(target: Target) -> idl.Description:
    channel = Channel(target)
    try:
        description: idl.Description = channel.call("describe")
    finally:
        channel.close()
    return description


def _trainer(job: Job, ps: Description, layout: Layout) -> "Trainer":
    from worker.trainer import Trainer

    data = load.for_job(job, with_test=False)
    if data.signature != ps.data_signature:
        raise InputError(
            f"the data in {job.data} differs from the ps's: {data.signature}, expected {ps.data_signature}"
        )
    trainer = Trainer(job, data, ps.optimizer)
    if difference := trainer.difference(layout, ps.model_signature):
        raise InputError(f"the model {job.model} differs from the ps's {ps.job.model}: {difference}")
    trainer.warm_up()
    return trainer


if __name__ == "__main__":
    sys.exit(main())
