import pytest

import idl
from psserver.config.flags import JobFlags
from psserver.config.job import Job
from psserver.errors import InputError
from psserver.observe import summary
from psserver.optim.optimizers import Optimizer
from psserver.server.job import modes, settings


def job(**flags):
    return Job(**flags)


@pytest.mark.parametrize(
    ("flags", "momentum"),
    [
        ({}, 0),
        ({"optimizer": "momentum"}, 0.5),
        ({"mode": "sync"}, 0.9),
        ({"codec": "topk", "mode": "sync"}, 0),
        ({"local_steps": 4}, 0.9),
        ({"momentum": 0.7}, 0.7),
    ],
)
def test_momentum_suits_the_mode_and_codec_and_is_announced(flags, momentum):
    optimizer = settings.choose_optimizer(job(**flags), None)
    assert f"momentum {momentum:g}," in settings.announce(settings.complete(job(**flags), 1000), optimizer)


def test_compiled_optimizer_is_honoured_under_the_flags():
    compiled = Optimizer("adam", 0.3, 0.8, beta2=0.9)
    assert settings.choose_optimizer(job(model="m.py:f", learning_rate=0.1), compiled) == Optimizer(
        "adam", 0.1, 0.8, beta2=0.9
    )


def test_named_rate_is_constant_and_the_default_cosine_spans_the_job():
    assert settings.complete(job(learning_rate=0.1), 1000).schedule == "constant"
    tuned = settings.complete(job(epochs=10, batch_size=10, mode="sync", workers=3), 100)
    assert (tuned.schedule, tuned.warmup_steps, tuned.decay_steps) == ("cosine", 2, 38)


def test_cosine_of_a_resumed_job_ends_with_it():
    for batch_size, steps in ((10, 100), (50, 55 + 9)):
        resumed = settings.complete(job(epochs=10, batch_size=batch_size), 100, steps_done=55, samples_done=550)
        assert resumed.warmup_steps + resumed.decay_steps == steps


@pytest.mark.parametrize(
    "flags",
    [{"max_staleness": 2}, {"schedule": "cosine"}, {"schedule": "constant", "decay_steps": 5}, {"momentum": 0.9}],
)
def test_flag_that_would_be_ignored_is_an_error(flags):
    with pytest.raises(InputError, match="--"):
        settings.choose_optimizer(settings.complete(job(model="none", **flags), None), None)


@pytest.mark.parametrize(
    ("flags", "seconds", "remedy"),
    [
        ({}, {"wait": 2.4}, None),
        ({}, {"wait": 30, "upload": 35}, "--codec topk"),
        ({"codec": "topk"}, {"wait": 30, "upload": 35}, "--local-steps 4"),
        ({}, {"wait": 4, "upload": 7, "encode": 3}, "--codec raw"),
        ({"blocking": True}, {"wait": 3}, "--no-blocking"),
        ({"prefetch": "off"}, {"wait": 3}, "--prefetch timed"),
        ({"mode": "sync"}, {"wait": 3}, "--mode bounded"),
    ],
)
def test_waiting_for_over_a_fifth_names_a_flag(flags, seconds, remedy):
    timings = {phase: idl.Timing(total=total) for phase, total in (seconds | {"compute": 10}).items()}
    advice = summary.advice(idl.Status(workers=[idl.WorkerStatus(report=idl.Report(stopwatch=timings))]), job(**flags))
    assert advice is None if remedy is None else remedy in advice


@pytest.mark.parametrize(
    ("flags", "before", "expected"),
    [
        ({}, None, ("rounds", "auto")),
        ({"codec": "int8"}, None, ("rounds", "int8")),
        ({"codec": "topk"}, None, ("async", "topk")),
        ({"local_steps": 1}, None, ("async", "lossless")),
        ({"prefetch": "timed", "codec": "auto"}, None, ("async", "lossless")),
        ({"blocking": False}, None, ("async", "lossless")),
        ({"mode": "sync"}, None, ("sync", "lossless")),
        ({"model": "sparse"}, None, ("async", "lossless")),
        ({"model": "none"}, None, ("async", "lossless")),
        ({}, Job(mode="async"), ("async", "lossless")),
        ({"mode": "rounds"}, Job(mode="async"), ("rounds", "auto")),
    ],
)
def test_new_job_runs_in_rounds_unless_a_flag_belongs_to_steps_and_a_resumed_one_keeps_its_mode(
    flags, before, expected
):
    resolved = modes.resolve(JobFlags(**flags), before)
    assert (resolved.mode, resolved.codec) == expected


@pytest.mark.parametrize(
    ("flags", "before", "cause"),
    [
        ({"mode": "rounds", "codec": "topk"}, None, "--codec topk"),
        ({"mode": "rounds", "model": "sparse"}, None, "--model sparse"),
        ({"local_steps": 4}, Job(mode="rounds"), "--local-steps"),
    ],
)
def test_flag_of_steps_in_a_job_of_rounds_is_an_error(flags, before, cause):
    with pytest.raises(InputError, match=f"{cause} belongs to step-by-step"):
        modes.resolve(JobFlags(**flags), before)


@pytest.mark.parametrize(
    ("codec", "workers", "seconds", "remedy"),
    [("raw", 2, 99, "--codec auto"), ("raw", 2, 5, None), ("auto", 2, 99, None), ("auto", 4, 99, "--servers")],
)
def test_rounds_get_only_advice_that_would_help(codec, workers, seconds, remedy):
    report = idl.Report(stopwatch={"wait": idl.Timing(total=9), "compute": idl.Timing(total=9)})
    worker = idl.WorkerStatus(report=report, totals=idl.Totals(samples_applied=1))
    status = idl.Status(workers=[worker] * workers, train_seconds=seconds)
    advice = summary.advice(status, job(mode="rounds", codec=codec), "network")
    assert advice is None if remedy is None else remedy in advice
