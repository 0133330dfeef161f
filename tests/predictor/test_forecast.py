import math
import random

import pytest

from predictor.estimate import Estimate
from predictor.events import Joined, Left, StepBegan, Uploaded
from predictor.forecast import Forecaster


def forecaster_of(*names):
    forecaster = Forecaster()
    for name in names:
        forecaster.observe(Joined(name, name))
    return forecaster


def estimate_of(values):
    estimate = Estimate()
    for value in values:
        estimate.observe(value)
    return estimate


def test_workers_that_only_upload_are_forecast_soonest_first():
    forecaster = forecaster_of("slow", "fast", "new")
    for name, times in (("slow", [2, 6, 10]), ("fast", [8, 9, 10]), ("new", [10])):
        for at in times:
            forecaster.observe(Uploaded(name, at))
    assert [(a.worker, a.seconds) for a in forecaster.arrivals(10.5)] == [("fast", 0.5), ("slow", 3.5)]
    assert [(a.worker, a.seconds) for a in forecaster.arrivals(12)] == [("fast", 0), ("slow", 2)]
    forecaster.observe(Left("fast"))
    assert [a.worker for a in forecaster.arrivals(12)] == ["slow"]


def test_weights_are_released_at_once_without_history():
    event = StepBegan("a", 5.0, 1, None, None)
    forecaster = forecaster_of("a")
    forecaster.observe(event)
    assert forecaster.release_time(event) == 5.0


@pytest.mark.parametrize("transfer", [0.001, 0.08])
def test_weights_come_late_in_the_step_but_in_time(transfer):
    jitter, forecaster = random.Random(0), forecaster_of("a")
    now, step, in_time, slack = 0.0, None, 0, 0.0
    for ticket in range(1000):
        event = StepBegan("a", now, ticket, step, transfer)
        forecaster.observe(event)
        step = jitter.gauss(0.2, 0.01)
        now += step
        spare = now - forecaster.release_time(event) - transfer
        in_time, slack = in_time + (spare >= 0), slack + spare
    assert in_time > 970
    assert slack / 1000 < 0.035


def test_one_pause_is_passed_over():
    assert estimate_of([0.1] * 30 + [5.0, 0.1]).mean == pytest.approx(0.1)


@pytest.mark.parametrize("pace", [0.02, 0.5])
def test_new_pace_is_followed_within_two_steps(pace):
    assert estimate_of([0.1] * 30 + [pace] * 2).mean == pytest.approx(pace)


def test_slow_first_step_is_forgotten():
    assert estimate_of([4.0, 0.1, 0.1]).mean == pytest.approx(0.1)


def test_impossible_durations_are_ignored():
    assert estimate_of([0.1, math.nan, -1, math.inf]).mean == 0.1
