"""Settles which job a worker runs, from its own flags and the ps's description."""

import dataclasses

import idl
from psserver.config import usercode
from psserver.config.description import Description
from psserver.config.flags import JobFlags
from psserver.config.job import DATA_SETS, Job, option
from psserver.config.models import NO_MODEL, is_code
from psserver.data import files
from psserver.errors import InputError
from psserver.storage.remote import is_url

# A worker may set these for itself. The signatures then show whether its model and data are the ps's.
_OWN = ("model", "data", "test_data", "codec", "prefetch", "blocking")
_IGNORED = ("out", "checkpoint_every", "durable", "workers", "init_from")


def job_for_worker(flags: JobFlags, spec: JobFlags, ps: Description, *, evaluates: bool = False) -> Job:
    if ps.job.model == NO_MODEL:
        raise InputError("the ps is a plain store (--model none), so it has no job for a worker")
    decided = JobFlags(**vars(ps.optimizer), optimizer=ps.optimizer.name).applied_to(ps.job)
    own_flags = (*_OWN, *_IGNORED, *["batch_size"] * ps.job.in_rounds)
    for name, value in flags.given().items():
        if name not in own_flags and value != getattr(decided, name):
            raise InputError(f"{option(name)} is {value} here but {getattr(decided, name)} on the ps, which decides it")
    job = JobFlags(**{name: getattr(flags, name) for name in own_flags}).applied_to(ps.job)
    for name in ("model", "data", *["test_data"] * evaluates):
        theirs, own = getattr(job, name), getattr(spec, name)
        if getattr(flags, name) is not None or theirs is None:
            continue
        if (is_code if name == "model" else usercode.is_function)(theirs):
            if own is None or (name == "model" and not is_code(own)):
                raise InputError(
                    f"the ps uses {theirs}; a worker runs such a file only if its own {option(name)} or spec names it"
                )
            job = dataclasses.replace(job, **{name: own})
        elif name != "model" and own and not (theirs in DATA_SETS or is_url(theirs) or files.matches(theirs)):
            job = dataclasses.replace(job, **{name: own})  # the ps's paths are of its machine
    if job.codec == "auto":
        job = dataclasses.replace(job, codec=ps.job.codec)
    # The next weights do not exist until the step or round is over, and a delta's exchange brings them.
    if job.in_rounds or job.mode == "sync" or job.local_steps > 1:
        job = dataclasses.replace(job, prefetch="off")
    return job


def check_same_job(first: Description, message: idl.Description) -> None:
    """After a reconnection, the ps may be a new one."""
    now = Description.from_json(message.job)
    for name, (before, after) in {
        "model": (first.model_signature, now.model_signature),
        "data": (first.data_signature, now.data_signature),
        **{k: (getattr(first.job, k), getattr(now.job, k)) for k in ("seed", "batch_size", "local_steps", "mode")},
    }.items():
        if before != after:
            raise InputError(f"the ps came back with a different {option(name)}; start this worker again")
