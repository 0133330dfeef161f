"""A round's delta is right on average under every codec, so its worker has nothing to lose."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import idl
from psserver import PSError
from psserver.optim.optimizers import Optimizer
from psserver.server.shards import downloads
from psserver.store.shard import PublishedWeights, Shard
from psserver.store.update import Update
from psserver.tensors.layout import Version
from psserver.wire import blobs
from psserver.wire.codecs import deltas
from tests.psserver.wire.test_codecs import layout_of, normal, received, sealed

INT8, INT4, INT2 = FEW_BITS = (idl.Codec.INT8, idl.Codec.INT4, idl.Codec.INT2)


def sent(values, codec, seed=0):
    return deltas.encode(layout_of(values), {0: values}, codec, np.random.default_rng(seed))[0]


def decoded(values, codec, seed=0):
    return received(layout_of(values), [sent(values, codec, seed)])[0]


def with_outliers():
    values = normal(2000)
    values[::128] = 40
    return values


def decaying_table():
    """A fiftieth of its rows have had a gradient, and all others weight decay alone."""
    values = normal((2000, 4)) * np.float32(0.002)
    values[::50] = normal((40, 4), 1)
    return values


@pytest.mark.parametrize("codec", FEW_BITS)
@pytest.mark.parametrize("values", [normal(2001), with_outliers(), decaying_table(), normal(7)], ids=lambda v: v.size)
def test_error_shrinks_with_the_root_of_the_rounds_and_leans_to_no_side(codec, values):
    errors = np.stack([decoded(values, codec, seed) - values for seed in range(400)])
    assert np.mean(errors.mean(0) ** 2) < 2 * np.mean(errors**2) / 400
    is_small = np.abs(values) < np.median(np.abs(values))
    assert np.vdot(errors.mean(0)[is_small], values[is_small]) / np.sum(values[is_small] ** 2) == pytest.approx(
        0, abs=0.1
    )


@pytest.mark.parametrize(("codec", "bits", "error"), [(INT8, 8, 0.01), (INT4, 4, 0.17), (INT2, 2.25, 0.44)])
def test_size_and_an_error_that_follows_each_run(codec, bits, error):
    scales = np.repeat(np.float32([1e-9, 1, 1e9]), 128 * 200)[:-5]
    values = normal(len(scales)) * scales
    assert sent(values, codec).section.size * 8 < bits * values.size
    assert np.sqrt(np.mean(np.square((decoded(values, codec) - values) / scales))) < error


@pytest.mark.parametrize("codec", FEW_BITS)
def test_weight_that_has_not_moved_stays_where_it_is(codec):
    values = normal(70_000)
    values[::3] = values[1000:2000] = 0
    assert not decoded(values, codec)[values == 0].any()


def test_rows_under_weight_decay_alone_seldom_travel():
    assert sent(decaying_table(), INT2).section.by_rows
    assert 40 < np.count_nonzero(decoded(decaying_table(), INT2).any(1)) < 250
    np.testing.assert_array_equal(decoded(decaying_table(), idl.Codec.LOSSLESS), decaying_table())


@pytest.mark.parametrize("codec", FEW_BITS)
def test_ps_adds_what_is_decoded_and_the_delta_is_left_as_it_was(codec):
    encoded, total = sent(values := normal(5000), codec), np.zeros(5000, np.float32)
    blobs.decode_lazily(layout_of(values), [encoded.section], encoded.joined())[1][0].add_to(total)
    np.testing.assert_array_equal(total, decoded(values, codec))
    np.testing.assert_array_equal(values, normal(5000))


@pytest.mark.parametrize("codec", FEW_BITS)
@given(arrays.arrays("f4", st.sampled_from([1, 600, (1030, 1)]), elements=st.floats(-(2.0**127), 2.0**127, width=32)))
def test_finite_values_stay_finite_and_within_the_size_limit(codec, values):
    assert np.isfinite(decoded(values, codec)).all()
    assert sent(values, codec).section.size <= blobs.largest_size(layout_of(values))


@pytest.mark.parametrize("codec", FEW_BITS)
@given(data=st.data())
def test_nonsense_under_a_good_checksum_decodes_or_is_refused(codec, data):
    content = bytearray((encoded := sent(values := normal(1100), codec)).joined()[:-8])
    at = data.draw(st.integers(0, len(content)))
    content[at : at + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=9))
    encoded.section.size = len(section := sealed(content))
    try:
        assert np.isfinite(blobs.decode(layout_of(values), [encoded.section], section)[0]).all()
    except PSError as error:
        assert "corrupt" in str(error)


def test_only_two_codecs_are_dithered():
    (encoded := sent(values := normal(9), INT8)).section.codec = idl.Codec.BF16
    with pytest.raises(PSError, match="'t0' is dithered, which only INT8 and INT4 can be"):
        received(layout_of(values), [encoded])


def moved_view(change, codec, *, dithered):
    """Gives the sections by which the ps moves a view, and how far they move it."""
    encoder, zeros = downloads.encoder_for(codec, dithered=dithered), np.zeros_like(change)
    weights = PublishedWeights.first(layout := layout_of(change), Version(1, 0), [zeros])
    encoder.sections(weights, idl.Download(codec=codec))
    (item,) = encoder.sections(weights.successor({0: change}), idl.Download(codec=codec, have=Version(1, 0).message()))
    return item.section, blobs.decode(layout, [item.section], item.joined(), [zeros])[0]


@pytest.mark.parametrize("codec", [INT4, INT2])
@pytest.mark.parametrize("change", [np.sign(normal(50_000)), normal(50_000) ** 3], ids=["signs", "heavy tails"])
def test_view_neither_lags_a_merge_nor_overshoots_it(codec, change):
    _, moved = moved_view(change, codec, dithered=True)
    assert np.vdot(moved, change) / np.vdot(change, change) == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("codec", [INT4, INT2])
def test_caller_that_does_not_say_dithered_gets_the_codec_that_it_names(codec):
    section, moved = moved_view(change := normal(5000), codec, dithered=False)
    assert (section.codec, section.dithered) == (codec, None)
    assert np.corrcoef(moved, change)[0, 1] > 0.9


@pytest.mark.parametrize(("is_steady", "expected"), [(True, 0.5), (False, 0.0)])
def test_rounding_does_not_pass_for_workers_that_differ(is_steady, expected):
    """Two workers make the same steps: in one direction, which needs the momentum, or in a new one each round."""
    layout = layout_of(zeros := np.zeros(50_000, np.float32))
    shard = Shard(Optimizer(), layout, Version(1, 0), [zeros], rounds=True)
    for step in range(8):
        for worker in range(2):
            encoded = sent(normal(50_000, 0 if is_steady else step), INT2, 100 + 2 * step + worker)
            _, quantised = blobs.decode_lazily(layout, [encoded.section], encoded.joined())
            shard.hold(Update(1, {}, idl.Kind.DELTA, quantised=quantised), 0.5)
        shard.merge(0.5, momenta := shard.momenta(0.5, 0.5))
    assert momenta == [pytest.approx(expected, abs=0.01)]
