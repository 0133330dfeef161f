"""Chooses what applies where a job flag was not given, and derives the store's rules."""

import dataclasses
import math

from psserver.errors import InputError
from psserver.job import NO_MODEL, Job
from psserver.store.coordinator import Rules
from psserver.store.gate import Gate
from psserver.store.ledger import Plan
from psserver.store.optimizers import Optimizer
from psserver.store.schedule import Schedule

DEFAULTS = Job(
    model="cnn",
    data="digits",
    batch_size=64,
    seed=0,
    workers=1,
    mode="async",
    codec="lossless",
    prefetch="timed",
    blocking=False,
    local_steps=1,
    heartbeat_timeout=10.0,
    progress_timeout=300.0,
    checkpoint_every=60.0,
)

_RATES = {"sgd": 0.01, "momentum": 0.01, "adam": 0.001, "adamw": 0.001, "adagrad": 0.001}  # as in Keras
_TUNED_RATES = {"cnn": 0.0015, "mlp": 0.002, "logistic": 0.01}  # for Adam, under the cosine
_TUNED_WARMUP = 0.05  # of the job


def choose_optimizer(job: Job, compiled: Optimizer | None) -> Optimizer:
    """Flags come first, then what the user's model was compiled with, then defaults."""
    if compiled is not None and job.optimizer in (None, compiled.name):
        base = compiled
    else:
        name = job.optimizer or ("sgd" if job.model == NO_MODEL else "adam")
        base = Optimizer(name, _RATES[name], _momentum(name, job), weight_decay=0.004 if name == "adamw" else 0.0)
        if _is_tuned(job):
            base = _tuned(base, job)
    if job.momentum and base.name in ("sgd", "adagrad"):
        raise InputError(f"--momentum has no meaning for {base.name}; use --optimizer momentum or adam")
    given = job.given()
    return dataclasses.replace(
        base, **{k: given[k] for k in ("learning_rate", "momentum", "weight_decay") if k in given}
    )


def _is_tuned(job: Job) -> bool:
    return job.model in _TUNED_RATES and job.optimizer in (None, "adam", "adamw") and job.learning_rate is None


def _tuned(adam: Optimizer, job: Job) -> Optimizer:
    rate = _TUNED_RATES[job.model or ""]
    if job.codec == "topk":  # each weight hears of its gradient only now and then
        return dataclasses.replace(adam, learning_rate=round(rate * 4 / 3, 4), beta2=0.99)
    # A short memory damps the swings that stale gradients set off.
    return dataclasses.replace(adam, learning_rate=rate, beta2=adam.beta2 if adam.momentum else 0.95)


def _momentum(name: str, job: Job) -> float:
    if name in ("sgd", "adagrad"):
        return 0.0
    if job.local_steps != 1:
        return 0.9  # the optimizer runs on the worker, where nothing is stale
    # Staleness and error feedback each act as momentum already.
    if job.codec == "topk":
        return 0.0
    if job.mode == "sync":
        return 0.9
    return 0.5 if name == "momentum" else 0.0


def complete(job: Job, samples: int | None, steps_done: int = 0, samples_done: int = 0) -> Job:
    """Fill in the flags whose defaults depend on other flags, the data or a checkpoint's progress."""
    assert job.workers is not None
    if job.max_staleness is not None and job.mode != "bounded":
        raise InputError(f"--max-staleness needs --mode bounded, but the mode is {job.mode}")
    if job.decay_steps is not None and job.schedule == "constant":
        raise InputError("--decay-steps needs --schedule cosine")
    job = job.over(
        Job(
            epochs=None if samples is None else min(50, max(5, math.ceil(50_000 / samples))),
            max_staleness=4 * job.workers,
            schedule="cosine" if _is_tuned(job) or job.decay_steps else "constant",
        )
    )
    # Counted from the checkpoint, so that the cosine still ends with the job after a change of batch size.
    steps = None if samples is None else steps_done + _steps_left(job, samples, samples_done)
    if job.warmup_steps is None:
        tuned = _is_tuned(job) and job.schedule == "cosine"
        job = dataclasses.replace(job, warmup_steps=int(_TUNED_WARMUP * steps) if tuned and steps else 0)
    if job.schedule == "cosine" and job.decay_steps is None:
        if steps is None:
            raise InputError("a plain store has no end, so --schedule cosine needs --decay-steps")
        job = dataclasses.replace(job, decay_steps=max(1, steps - (job.warmup_steps or 0)))
    return job


def _gate(job: Job) -> Gate:
    assert job.mode and job.workers and job.max_staleness is not None
    return Gate.for_mode(job.mode, job.workers, job.max_staleness)


def _plan(job: Job, samples: int | None) -> Plan | None:
    if samples is None:
        return None
    assert job.epochs and job.batch_size and job.local_steps
    return Plan(samples, job.epochs, job.batch_size * job.local_steps)


def _steps_left(job: Job, samples: int, samples_done: int) -> int:
    plan = _plan(job, samples)
    assert plan is not None
    per_step = plan.lease_samples * _gate(job).gradients
    epochs, rest = divmod(max(0, plan.total - samples_done), samples)
    return epochs * math.ceil(samples / per_step) + math.ceil(rest / per_step)


def rules(job: Job, optimizer: Optimizer, samples: int | None) -> Rules:
    assert job.heartbeat_timeout and job.progress_timeout and job.workers
    schedule = Schedule(job.warmup_steps or 0, job.decay_steps)
    plan = _plan(job, samples)
    return Rules(optimizer, schedule, _gate(job), plan, job.heartbeat_timeout, job.progress_timeout, job.workers)


def announce(job: Job, optimizer: Optimizer) -> str:
    mode = {
        "async": "async",
        "bounded": f"bounded at {job.max_staleness} versions stale",
        "sync": f"sync with {job.workers} gradient(s) a step (--workers)",
    }[job.mode or ""]
    momentum = "" if optimizer.name in ("sgd", "adagrad") else f", momentum {optimizer.momentum:g}"
    beta2 = f", beta2 {optimizer.beta2:g}" if optimizer.name.startswith("adam") else ""
    warmup = f" after {job.warmup_steps} warm-up steps" if job.warmup_steps else ""
    rate = f"learning rate {optimizer.learning_rate:g}, {job.schedule}{warmup}"
    return f"{mode}; {optimizer.name}{momentum}{beta2}, {rate}"
