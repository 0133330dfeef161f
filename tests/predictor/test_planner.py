import pytest

import idl
from predictor.planner import Pace, Planner

RAW, INT4, INT2 = idl.Codec.RAW, idl.Codec.INT4, idl.Codec.INT2
BITS = {RAW: 32, INT4: 4.125, INT2: 2.125}
LONG_JOB = 1e9


def pace_of(step, exchange):
    pace = Pace()
    pace.observe(idl.Pace(batch_size=10, step_seconds=step, exchange_seconds=exchange + 1, codec=INT2), held_seconds=1)
    return pace


@pytest.mark.parametrize(
    ("paces", "most_samples", "seconds", "reason"),
    [
        ([(0.5, 0.1)], LONG_JOB, 2, "shortest"),
        ([(0.05, 1)] * 2, LONG_JOB, 4, "hide the exchange"),
        ([(0.05, 1)] * 2, 1200, 3, "job is short"),
        ([(0.05, 1)] * 8, 8000, 2.5, "job is short"),
        ([(0.05, 1)] * 2, 1, 2, "job is short"),
        ([(0.05, 0.1), (0.5, 9)], LONG_JOB, 0.4, "hide the exchange"),  # a weak machine on a bad link sets nothing
    ],
)
def test_round_is_as_short_as_steps_and_links_allow(paces, most_samples, seconds, reason):
    length = Planner(None, 1000, 2).length([pace_of(*pace) for pace in paces], most_samples)
    assert (length.seconds, reason in length.reason) == (pytest.approx(seconds), True)


def codecs_on(planner, paces, seconds_per_bit, merges, *epoch):
    chosen = []
    for _ in range(merges):
        for pace in paces:
            exchange = 0.005 + BITS[planner.codec] * seconds_per_bit
            pace.observe(idl.Pace(batch_size=1, step_seconds=0.1, exchange_seconds=exchange, codec=planner.codec), 0)
        planner.revise_codec(paces, LONG_JOB, *epoch)
        chosen.append(planner.codec)
    return chosen


def test_codec_follows_a_link_that_changes_in_mid_job_and_then_stays():
    planner, paces = Planner(None, 10**6, 2), [Pace(), Pace()]
    for seconds_per_bit, codec in ((1e-4, RAW), (0.1, INT2), (0.01, INT4), (1e-4, RAW)):
        assert set(codecs_on(planner, paces, seconds_per_bit, 80)[40:]) == {codec}


@pytest.mark.parametrize(
    ("seconds_per_bit", "epoch_seconds", "codec"), [(0.01, 2, INT2), (0.01, 20, INT4), (0.001, 2, RAW)]
)
def test_short_epochs_give_up_int4_but_not_raw(seconds_per_bit, epoch_seconds, codec):
    chosen = codecs_on(Planner(None, 10**6, 2), [Pace(), Pace()], seconds_per_bit, 40, 20 * epoch_seconds)
    assert set(chosen[20:]) == {codec}


def test_named_codec_stays_and_a_large_model_is_never_sent_raw_by_several():
    assert set(codecs_on(Planner(INT2, 1000, 2), [Pace(), Pace()], 0, 20)) == {INT2}
    assert set(codecs_on(Planner(None, 10**8, 2), [Pace(), Pace()], 0, 20)) == {INT2, INT4}
    assert set(codecs_on(Planner(None, 1000, 2), [Pace(), Pace()], 1, 20)) == {RAW}
    assert set(codecs_on(Planner(None, 10**8, 1), [Pace()], 0, 20)) == {RAW}
