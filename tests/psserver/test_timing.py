import pytest

from psserver.timing import Stopwatch, format_timings


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_percentiles_are_close_and_totals_exact():
    stopwatch = Stopwatch()
    for milliseconds in range(1, 1001):
        stopwatch.record("compute", milliseconds / 1000)
    timing = stopwatch.timings()["compute"]
    assert (timing.count, timing.total) == (1000, pytest.approx(500.5))
    assert (timing.p50, timing.p99) == pytest.approx((0.5, 0.99), rel=0.025)


def test_background_time_is_hidden_only_while_the_step_does_not_wait():
    clock = Clock()
    stopwatch = Stopwatch(clock)
    upload = stopwatch.start()
    clock.now = 3
    with stopwatch.waiting():
        clock.now = 5
        stopwatch.stop("upload", upload)
        with stopwatch.measure("download"):
            clock.now = 6
    timings = stopwatch.timings()
    assert (timings["upload"].total, timings["upload"].hidden) == (5, 3)
    assert (timings["download"].total, timings["download"].hidden) == (1, 0)
    assert timings["wait"].total == 3
    assert format_timings("worker", timings).splitlines()[5].split()[:4] == ["upload", "1", "5.00", "3.00"]
