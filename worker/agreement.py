"""Settles which job a worker runs, from its own flags and the ps's description."""

import dataclasses
from pathlib import Path

import idl
from psserver.description import Description
from psserver.errors import InputError
from psserver.job import DATA_SETS, NO_MODEL, Job, is_code, option

# A worker may set these for itself. The signatures then show whether its model and data are the ps's.
_OWN = ("model", "data", "test_data", "codec", "prefetch", "blocking")
_IGNORED = ("out", "checkpoint_every", "workers")
_OPTIMIZER = ("learning_rate", "momentum", "weight_decay")


def job_for_worker(flags: Job, spec: Job, ps: Description) -> Job:
    if ps.job.model == NO_MODEL:
        raise InputError("the ps is a plain store (--model none), so it has no job for a worker")
    decided = ps.job.over(Job(optimizer=ps.optimizer.name, **{k: getattr(ps.optimizer, k) for k in _OPTIMIZER}))
    for name, value in flags.given().items():
        if name not in (*_OWN, *_IGNORED) and value != getattr(decided, name):
            raise InputError(f"{option(name)} is {value} here but {getattr(decided, name)} on the ps, which decides it")
    job = flags.over(ps.job)
    if flags.model is None and is_code(job.model):
        if not is_code(spec.model):
            raise InputError(
                f"the ps trains {job.model}; a worker runs such a file only if its own --model or spec names it"
            )
        job = dataclasses.replace(job, model=spec.model)
    # The ps's paths are of its machine.
    if flags.data is None and spec.data and job.data not in DATA_SETS and not Path(job.data or "").exists():
        job = dataclasses.replace(job, data=spec.data)
    if job.mode == "sync":
        job = dataclasses.replace(job, prefetch="off")  # the next weights do not exist until the step is over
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
