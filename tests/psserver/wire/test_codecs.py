import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import idl
from psserver import PSError
from psserver.tensors.layout import DTYPES, Layout, Tensor
from psserver.wire import blobs, codecs
from psserver.wire.codecs.feedback import UploadEncoder
from psserver.wire.codecs.planes import SectionWriter

EXACT = (idl.Codec.RAW, idl.Codec.LOSSLESS)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9)


def layout_of(*values, role=idl.Role.TRAINABLE):
    return Layout(Tensor(f"t{i}", value.shape, value.dtype.name, role) for i, value in enumerate(values))


def received(layout, encoded):
    data = np.concatenate([item.joined() for item in encoded])
    return blobs.decode(layout, [item.section for item in encoded], data)


def round_trip(values, codec):
    return received(layout_of(values), [blobs.encode(0, values, codec)])[0]


def normal(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


@pytest.mark.parametrize("codec", EXACT)
@given(st.lists(arrays.arrays(st.sampled_from(DTYPES), SHAPES), min_size=1, max_size=4))
def test_exact_codecs_return_every_bit(codec, values):
    layout = layout_of(*values, role=idl.Role.FROZEN)
    decoded = received(layout, [blobs.encode(i, v, blobs.codec_for(layout[i], codec)) for i, v in enumerate(values)])
    for position, value in enumerate(values):
        assert (decoded[position].shape, decoded[position].tobytes()) == (value.shape, value.tobytes())


@pytest.mark.parametrize("codec", EXACT)
def test_exact_codecs_keep_odd_floats_and_any_memory_order(codec):
    bits = np.random.default_rng(0).integers(0, 2**32, (300, 400), np.uint32)
    bits[0, :6] = [0x80000000, 0x00000001, 0x807FFFFF, 0x7FC00001, 0x7F800001, 0xFF800000]  # -0, denormals, NaNs, -Inf
    for values in (bits.view(np.float32), bits.view(np.float32).T, bits.view(np.float32)[::2, ::-1]):
        assert round_trip(values, codec).tobytes() == values.tobytes()


def test_bf16_rounds_as_the_reference_does():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    values = np.concatenate([normal(70_000), np.float32([1.00390625, 1.01171875, 0, 1e-40])])
    np.testing.assert_array_equal(round_trip(values, idl.Codec.BF16), values.astype(ml_dtypes.bfloat16).astype("f4"))


@pytest.mark.parametrize("size", [1, 255, 256, 40_001])
def test_int8_error_follows_each_run_not_the_whole_tensor(size):
    values = normal(size)
    values[0] = 1000
    error = np.abs(round_trip(values, idl.Codec.INT8) - values)
    assert error[:256].max() <= 1000 / 253
    assert error[256:].max(initial=0) <= 6 / 253


@pytest.mark.parametrize(("codec", "bits", "error"), [(idl.Codec.INT4, 4, 0.115), (idl.Codec.INT2, 2, 0.35)])
def test_few_bits_have_their_size_and_an_error_that_follows_each_run(codec, bits, error):
    scales = np.repeat(np.float32([1e-9, 1, 0, 1e9]), 128 * 200)[:-5]
    values = normal(len(scales)) * scales
    decoded = round_trip(values, codec)
    assert blobs.encode(0, values, codec).section.size == 800 * (2 + 16 * bits) + 8
    assert not decoded[scales == 0].any()
    assert np.sqrt(np.mean(np.square((decoded - values)[scales > 0] / scales[scales > 0]))) < error


@pytest.mark.parametrize("pattern", ["dense", "periodic", "far apart"])
def test_topk_keeps_exactly_the_largest(pattern):
    values = normal(200_000)
    if pattern == "periodic":
        values[::61] *= 100  # what a strided sample sees is not typical
    if pattern == "far apart":
        values[1:-1] = 0
    expected = np.argsort(-np.abs(values))[: min(3000, np.count_nonzero(values))]
    decoded = round_trip(values, idl.Codec.TOPK)
    np.testing.assert_array_equal(np.flatnonzero(decoded), np.sort(expected))
    np.testing.assert_allclose(decoded[expected], values[expected], rtol=2**-8)


@pytest.mark.parametrize("codec", codecs.LOSSY)
@given(arrays.arrays("f4", st.integers(1, 600), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_lossy_codecs_keep_finite_values_finite_and_within_the_size_limit(codec, values):
    assert np.isfinite(round_trip(values, codec)).all()
    assert blobs.encode(0, values, codec).section.size <= blobs.largest_size(layout_of(values))


@pytest.mark.parametrize("codec", codecs.LOSSY)
def test_error_feedback_loses_nothing_and_forgets_refused_uploads(codec):
    layout, encoder = layout_of(normal(50_000)), UploadEncoder(codec)
    given_total, applied = np.zeros((2, 50_000))
    for step in range(40):
        gradient = normal(50_000, step)
        encoded, residuals = encoder.encode(layout, {0: gradient}, idl.Kind.GRADIENT)
        if step % 5:
            encoder.commit(residuals)
            given_total += gradient
            applied += received(layout, encoded)[0]
    np.testing.assert_allclose(applied + encoder.residuals[idl.Kind.GRADIENT, 0], given_total, atol=2e-5)


@pytest.mark.parametrize("codec", codecs.LOSSY)
def test_statistics_and_parameters_are_never_quantised(codec):
    values = normal(5000)
    for role, kind in ((idl.Role.AVERAGED, idl.Kind.GRADIENT), (idl.Role.TRAINABLE, idl.Kind.PARAMETERS)):
        layout = layout_of(values, role=role)
        np.testing.assert_array_equal(
            received(layout, UploadEncoder(codec).encode(layout, {0: values}, kind)[0])[0], values
        )


@pytest.mark.parametrize("codec", codecs.CODECS)
@given(data=st.data())
def test_corrupt_blob_is_refused(codec, data):
    values = normal(1000)
    content = blobs.encode(0, values, codec).joined().copy()
    at = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        content = content[:at]
    else:
        content[at] ^= data.draw(st.integers(1, 255))
    with pytest.raises(PSError, match="corrupt"):
        blobs.decode(layout_of(values), [idl.Section(tensor=0, size=len(content), codec=codec)], content)


def sealed(content):
    writer = SectionWriter()
    writer.plain(np.frombuffer(content, np.uint8))
    return np.frombuffer(b"".join(writer.seal()), np.uint8)


@pytest.mark.parametrize("codec", codecs.CODECS)
@given(data=st.data())
def test_nonsense_under_a_good_checksum_decodes_or_is_refused(codec, data):
    values = normal(300)
    content = bytearray(blobs.encode(0, values, codec).joined()[:-8])
    at = data.draw(st.integers(0, len(content)))
    content[at : at + data.draw(st.integers(0, 9))] = data.draw(st.binary(max_size=9))
    section = sealed(content)
    try:
        decoded = blobs.decode(layout_of(values), [idl.Section(tensor=0, size=len(section), codec=codec)], section)
    except PSError as error:
        assert "corrupt" in str(error)
    else:
        assert decoded[0].shape == values.shape


@pytest.mark.parametrize("declared", [True, False])
def test_decompression_never_exceeds_the_tensor(declared):
    frame = zstandard.ZstdCompressor(write_content_size=declared).compress(bytes(1 << 24))
    section = sealed(bytes(30) + len(frame).to_bytes(8, "little") + frame)
    with pytest.raises(PSError, match="expected 10"):
        blobs.decode(
            layout_of(normal(10)), [idl.Section(tensor=0, size=len(section), codec=idl.Codec.LOSSLESS)], section
        )


@given(arrays.arrays("uint32", (2, 9)))
def test_corrections_turn_any_values_into_any_others_bit_for_bit(bits):
    exact, near = bits.view(np.float32)
    sent = blobs.encode_corrections(0, exact, near)
    assert blobs.decode(layout_of(near), [sent.section], sent.joined(), [near])[0].tobytes() == exact.tobytes()


def test_corrections_of_near_values_are_small_and_need_those_values():
    near = normal(300_000)
    sent = blobs.encode_corrections(0, exact := near + 1e-4 * normal(300_000, 1), near)
    assert sent.section.size < 0.5 * near.nbytes
    with pytest.raises(PSError, match="corrects tensor 't0'"):
        received(layout_of(near), [sent])
    blobs.decode(layout_of(near), [sent.section], sent.joined(), [near], overwrites=True)
    np.testing.assert_array_equal(near, exact)
