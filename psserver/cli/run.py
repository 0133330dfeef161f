"""`psctl run`."""

import argparse
import contextlib
import signal
from pathlib import Path

from psserver.cli.progress import Progress
from psserver.client.channel import Channel, Target
from psserver.data import load
from psserver.errors import InputError, PSError
from psserver.job import NO_MODEL, Job, new_run_folder
from psserver.launch.local import LocalCluster

_POLL_SECONDS = 0.25


def run(args: argparse.Namespace) -> None:
    job = Job.from_flags(args).over(Job(workers=2, out=str(new_run_folder())))
    assert job.workers and job.out
    if job.model == NO_MODEL:
        raise InputError("--model none has nothing to train; start a plain store with ps-daemon")
    for source in filter(None, (job.data, job.test_data)):
        load.check_exists(source)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup is respected
            signal.signal(number, signal.default_int_handler)
    summary = Path(job.out, "summary.json")
    before = _stamp(summary)
    with contextlib.closing(Progress()) as progress:
        cluster = LocalCluster(job, job.workers, args.device, args.max_restarts, progress.say)
        with cluster, contextlib.closing(Channel(Target.of(cluster.spec, 0, cluster.token))) as channel:
            while cluster.supervise(_POLL_SECONDS):
                with contextlib.suppress(PSError):  # the ps is starting, or has just ended
                    progress.show(channel.call("get_global_status"))
    if _stamp(summary) == before:
        raise PSError(f"the job was stopped before its end; the same command with --out {job.out} resumes it")


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None
