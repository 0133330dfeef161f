"""Whether a job runs in rounds or step by step, and the codec that follows from that."""

import dataclasses

from psserver.config.flags import JobFlags
from psserver.config.job import Job, option
from psserver.config.models import NO_MODEL, traits
from psserver.errors import InputError

_STEP_FLAGS = ("local_steps", "prefetch", "blocking", "max_staleness")


def step_flags(given: JobFlags) -> list[str]:
    """Those given that belong to step-by-step training."""
    return [name for name in _STEP_FLAGS if name in given.given()] + ["codec"] * (given.codec == "topk")


def resolve(given: JobFlags, before: Job | None) -> Job:
    """`before` is the job that is being resumed."""
    job = given.applied_to(Job())
    obstacles = [f"{option(name)} {'topk' * (name == 'codec')}".strip() for name in step_flags(given)]
    if job.model == NO_MODEL or traits(job.model).has_table:
        obstacles.append(f"--model {job.model}")
    mode = given.mode or (before.mode if before else "async" if obstacles else "rounds")
    if mode != "rounds":
        return dataclasses.replace(job, mode=mode, codec="lossless" if job.codec == "auto" else job.codec)
    for obstacle in obstacles:
        raise InputError(f"{obstacle} belongs to step-by-step training, but this job runs in rounds; add --mode async")
    return dataclasses.replace(job, mode=mode, codec=given.codec or "auto")
