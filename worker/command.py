"""`worker-daemon`: its flags, and the way from start-up to the training loop."""

import argparse
import dataclasses
import logging
import os
import shlex
import socket
import sys
from functools import partial
from typing import TYPE_CHECKING

import idl
from psserver import timing
from psserver.client import heartbeat
from psserver.client.channel import Channel, Target
from psserver.client.prefetch import Prefetcher
from psserver.client.session import Session
from psserver.config import commands, gpus
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.config.job import Job, number
from psserver.config.models import NO_MODEL, traits
from psserver.data import load, providers
from psserver.data.dataset import Dataset
from psserver.errors import InputError
from psserver.keras import runtime
from psserver.tensors.layout import Layout
from psserver.wire import codecs
from worker import agreement, evaluator
from worker.loop import Loop, Trainer

if TYPE_CHECKING:
    from psserver.keras.model import Model

log = logging.getLogger("psserver.worker")

_SILENCE_SECONDS = 30.0


def parser() -> argparse.ArgumentParser:
    parser = commands.Parser(prog="worker-daemon", description="Train on the data that a ps hands out.")
    commands.add_spec_flags(parser)
    add, seconds = parser.add_argument, number(float, 0, 1e9)
    add("--index", type=number(int, 0), metavar="N", help="names this worker, and picks its GPU")
    add("--name", help="in place of worker-N")
    add("--evaluator", action="store_true", help="do not train; print the test scores after each epoch")
    add("--device", type=runtime.device_flag, default="auto", metavar="auto|cpu|gpu:N", help="default auto")
    add("--connect-timeout", type=seconds, default=60, metavar="SECONDS", help="to wait for the ps (default 60)")
    add("--reconnect-timeout", type=seconds, default=900, metavar="SECONDS", help="for it to return (default 900)")
    JobFlags.add_to(parser)
    return parser


def main() -> int:
    args = parser().parse_args()
    commands.start_daemon()
    return commands.run("worker-daemon", lambda: _work(args))


@commands.interrupting_until_heard()  # so that it says goodbye, and its leases move at once
def _work(args: argparse.Namespace) -> None:
    spec, flags = commands.spec_from_flags(args), JobFlags.from_arguments(args)
    target = Target.of(spec, args.connect_timeout)
    if flags.data is not None:
        load.check_exists(flags.data)
    index = commands.index_from_flags(args, "evaluator" if args.evaluator else "worker")
    # First, since the ps is importing TensorFlow too. The sparse model trains without it.
    in_numpy = traits(flags.model).has_table and not (args.evaluator or providers.may_use_tensorflow(flags.data))
    if not in_numpy and runtime.wanted_backend() == "tensorflow":
        runtime.start(args.device, index or 0)
    message = _describe(target)
    description = Description.from_json(message.job)
    device = "cpu" if in_numpy else runtime.start(args.device, index or 0, in_rounds=description.job.in_rounds)
    if not in_numpy:
        gpus.warn_if_unused(device, runtime.wanted_backend())
    job = agreement.job_for_worker(flags, spec.job, description, evaluates=args.evaluator)

    name = args.name or (
        f"{socket.gethostname()}:{os.getpid()}"
        if index is None
        else f"{'evaluator' if args.evaluator else 'worker'}-{index}"
    )
    target = dataclasses.replace(target, patience=args.reconnect_timeout, silence=_SILENCE_SECONDS)
    codec = idl.Codec.LOSSLESS if args.evaluator or job.in_rounds else codecs.BY_NAME[job.codec]
    session = Session(target, codec, name, device, partial(agreement.check_same_job, description))
    prefetcher = Prefetcher(session, job.prefetch)
    layout = Layout.of(message.layout or ())
    if job.timeline:
        session.stopwatch.keep_spans()
    try:
        with heartbeat.beating(session, prefetcher.report, job.heartbeat_timeout):
            data = _data(job, description, with_test=args.evaluator)
            if args.evaluator:
                evaluator.run(session, job, data, partial(_check_model, job, description, layout))
                return
            if traits(job.model).has_table != traits(description.job.model).has_table:
                raise InputError(f"the model {job.model} differs from the ps's {description.job.model}")
            if job.in_rounds:
                from worker import rounds

                trainer = rounds.trainer_of(job, data, description.optimizer)
                _check_model(job, description, layout, trainer)
                log.info("%s trains %s on %s with %s, in rounds", name, job.model, device, runtime.wanted_backend())
                state = rounds.train(session, trainer, job, description.job)
            elif job.local_steps > 1:
                from worker import rounds

                trainer = rounds.trainer_for_local_steps(job, data, description.optimizer)
                _check_model(job, description, layout, trainer)
                log.info(
                    "%s trains %s on %s, codec %s, %d local steps", name, job.model, device, job.codec, job.local_steps
                )
                state = rounds.train_local_steps(session, trainer, job)
            else:
                loop = Loop(session, prefetcher, _trainer(job, data, description, layout), job)
                log.info("%s trains %s on %s, codec %s, prefetch %s", name, job.model, device, job.codec, job.prefetch)
                state = loop.run()
    finally:
        prefetcher.close(finish=False)
    log.info("the job %s", "was stopped" if state == idl.JobState.STOPPING else "is finished")
    log.info("stopwatch\n%s", timing.format_timings(name, session.stopwatch.timings()))


def _describe(target: Target) -> idl.Description:
    channel = Channel(target)
    try:
        description: idl.Description = channel.call("describe")
        job = Description.from_json(description.job).job
        if job.model == NO_MODEL and (script := channel.call("get_global_status").script):
            remedy = f"add machines with `psctl join {shlex.quote(str(job.out))} --hosts HOST` beside its psctl run"
            raise InputError(f"the ps has a job of {script}, whose workers are copies of that script; {remedy}")
    finally:
        channel.close()
    return description


def _data(job: Job, ps: Description, *, with_test: bool) -> Dataset:
    data = load.for_job(job, with_test=with_test, like=ps.form)
    if data.signature != ps.data_signature:
        raise InputError(
            f"the data in {job.data} differs from the ps's: {data.signature}, expected {ps.data_signature}"
        )
    return data.with_classes(ps.classes)


def _check_model(job: Job, ps: Description, layout: Layout, model: "Model") -> None:
    if difference := model.difference(layout, ps.model_signature):
        raise InputError(f"the model {job.model} differs from the ps's {ps.job.model}: {difference}")


def _trainer(job: Job, data: Dataset, ps: Description, layout: Layout) -> Trainer:
    if traits(job.model).has_table:
        from worker.sparse_trainer import SparseTrainer

        return SparseTrainer(data, layout)
    from worker.keras_trainer import KerasTrainer

    trainer = KerasTrainer(job, data)
    _check_model(job, ps, layout, trainer)
    trainer.warm_up()
    return trainer


if __name__ == "__main__":
    sys.exit(main())
