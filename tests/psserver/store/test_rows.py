"""In rounds, only the rows that have moved travel, and frozen tensors only to a caller that lacks them."""

import numpy as np
import pytest

import idl
from psserver.optim import merge
from psserver.optim.optimizers import Optimizer
from psserver.server.shards import downloads
from psserver.store.shard import Shard
from psserver.store.update import Update
from psserver.tensors import buffers
from psserver.tensors.layout import Layout, Tensor, Version
from psserver.wire import blobs
from psserver.wire.codecs import deltas

LAYOUT = Layout([Tensor("table", (6400, 16), "float32"), Tensor("base", (999,), "float32", idl.Role.FROZEN)])


def new_shard():
    state = [np.random.default_rng(0).random(tensor.shape, np.float32) for tensor in LAYOUT]
    return Shard(Optimizer(), LAYOUT, Version(1, 0), state, rounds=True)


def sent(delta, codec):
    return deltas.encode(LAYOUT, {0: delta}, codec, np.random.default_rng(0))


def decoded(encoded, base=None):
    data = np.concatenate([item.joined() for item in encoded])
    return blobs.decode(LAYOUT, [item.section for item in encoded], data, base), len(data)


@pytest.mark.parametrize("codec", [idl.Codec.RAW, idl.Codec.LOSSLESS, idl.Codec.INT4])
def test_rows_travel_alone_and_take_the_whole_of_their_momentum(codec):
    shard, encoder = new_shard(), downloads.encoder_for(codec)
    sections = downloads.raw_sections if codec == idl.Codec.RAW else encoder.sections
    first, expected = shard.weights.arrays[0], np.zeros((6400, 16))
    held = [array for _, array in sorted(decoded(sections(shard.weights, idl.Download(codec=codec)))[0].items())]
    for step in range(20):
        delta = np.zeros((6400, 16), np.float32)
        delta[step % 3 :: 100] = np.random.default_rng(step).normal(size=(64, 16)) * (step < 4)
        arrays, size = decoded(sent(delta, codec))
        np.testing.assert_allclose(arrays[0], delta, atol=0.04 * (codec == idl.Codec.INT4), rtol=0)
        expected += arrays[0] / (1 - 0.5)
        shard.hold(Update(1, arrays, idl.Kind.DELTA, sparse={0}), 1.0)
        shard.merge(0.5)
        request = idl.Download(codec=codec, have=Version(1, step).message(), by_rows=True)
        new, down = decoded(sections(shard.weights, request), held)
        held[0] = new[0]
        assert max(size, down) < 0.03 * first.nbytes
    np.testing.assert_allclose(shard.weights.arrays[0] - first, expected, atol=1e-5)
    np.testing.assert_allclose(held[0], shard.weights.arrays[0], atol=0.05 * (codec == idl.Codec.INT4))
    older = sections(shard.weights, idl.Download(codec=codec, have=Version(1, 5).message()))
    assert [item.section.by_rows for item in older] == [None]


def test_rows_that_every_round_touches_move_as_they_would_in_a_dense_merge():
    (weights, dense, lazy), velocities = np.ones((3, 4, 2), np.float32), np.zeros((2, 8), np.float32)
    for _ in range(3):
        dense[...] = lazy[...] = [[1], [0], [2], [0]]
        merge.apply(weights, dense, velocities[0], 0.7)
        assert merge.apply_by_rows(weights, lazy, velocities[1], 0.7).tolist() == [0, 2]
        np.testing.assert_array_equal(lazy, dense)


def test_tensor_whose_digest_the_caller_has_is_left_out():
    weights = new_shard().weights
    assert downloads.wanted(weights, idl.Download(digests={1: buffers.digest(weights.arrays[1])})) == [0]
    assert downloads.wanted(weights, idl.Download(digests={1: buffers.digest(weights.arrays[0])})) == [0, 1]


@pytest.mark.parametrize(("sparse", "expected"), [({0}, 0.5), (set(), 0.1)])
def test_rows_that_each_worker_moves_alone_have_their_momentum_from_the_start(sparse, expected):
    shard = new_shard()
    for row in (3, 4):
        (delta := np.zeros((6400, 16), np.float32))[row] = 1
        shard.hold(Update(1, {0: delta}, idl.Kind.DELTA, sparse=sparse), 0.5)
    assert shard.momenta(0.1, 0.5)[0] == pytest.approx(expected)


@pytest.mark.parametrize("codec", [idl.Codec.RAW, idl.Codec.INT4, idl.Codec.INT2])
def test_pruned_weights_rest_at_zero_in_the_ps_and_in_the_view(codec):
    shard, encoder, random = new_shard(), downloads.encoder_for(codec), np.random.default_rng(1)
    sections = downloads.raw_sections if codec == idl.Codec.RAW else encoder.sections
    mask = random.random((6400, 16)) < 0.5
    shard.hold(Update(1, {0: np.ones((6400, 16), np.float32)}, idl.Kind.DELTA), 1.0)
    shard.merge(0.5)
    shard.replace(Update(1, {0: shard.weights.arrays[0] * mask}, idl.Kind.PARAMETERS))
    held = [array for _, array in sorted(decoded(sections(shard.weights, idl.Download(codec=codec)))[0].items())]
    for step in range(2, 6):
        delta = random.normal(size=mask.shape).astype(np.float32) * mask
        arrays, size = decoded(encoded := sent(delta, codec))
        assert not blobs.sent_by_rows([encoded[0].section])
        assert codec != idl.Codec.INT2 or size < 0.07 * delta.nbytes
        shard.hold(Update(1, arrays, idl.Kind.DELTA), 1.0)
        shard.merge(0.5)
        request = idl.Download(codec=codec, have=Version(1, step).message(), by_rows=True)
        held[0] = decoded(sections(shard.weights, request), held)[0][0]
        for weights in (shard.weights.arrays[0], held[0]):
            np.testing.assert_array_equal(weights != 0, mask)
    assert np.corrcoef(held[0].ravel(), shard.weights.arrays[0].ravel())[0, 1] > 0.98


class Follower:
    """One worker's rounds under a lossy codec."""

    def __init__(self, shard, codec):
        self.shard, self.codec, self.encoder = shard, codec, downloads.encoder_for(codec)
        first, _ = decoded(self.encoder.sections(shard.weights, idl.Download(codec=codec)))
        self.view = [first[0], first[1]]

    def exchange(self, change):
        """Returns the bytes up and down."""
        arrays, up = decoded(encoded := sent(change, self.codec))
        have, sparse = self.shard.weights.version.message(), blobs.sent_by_rows([encoded[0].section])
        self.shard.hold(Update(1, arrays, idl.Kind.DELTA, sparse=sparse), 1.0)
        self.shard.merge(0.5)
        request = idl.Download(codec=self.codec, have=have, by_rows=True)
        new, down = decoded(self.encoder.sections(self.shard.weights, request), self.view)
        self.view[0] = new[0]
        return up, down


@pytest.mark.parametrize("codec", [idl.Codec.INT4, idl.Codec.INT2])
def test_rows_still_travel_alone_once_every_row_has_been_touched(codec):
    worker, random = Follower(new_shard(), codec), np.random.default_rng(0)
    expected, dense = worker.view[0].copy(), 6400 * 16 * (4 if codec == idl.Codec.INT4 else 2) / 8
    for step in range(200):
        change = np.zeros((6400, 16), np.float32)
        change[step % 100 :: 100] = random.normal(size=(64, 16))
        expected += change / (1 - 0.5)
        up, down = worker.exchange(change)
        assert up < 1300 and down < 0.25 * dense  # 64 rows of 16 bytes, once
    for _ in range(3):
        worker.exchange(np.zeros((6400, 16), np.float32))
    assert np.std(worker.view[0] - expected) < 0.03 * np.std(expected)


@pytest.mark.parametrize("codec", [idl.Codec.INT4, idl.Codec.INT2])
def test_pruned_weights_of_a_table_rest_at_zero(codec):
    shard, random = new_shard(), np.random.default_rng(1)
    mask = random.random((6400, 16)) < 0.5
    shard.replace(Update(1, {0: shard.weights.arrays[0] * mask}, idl.Kind.PARAMETERS))
    worker = Follower(shard, codec)
    for step in range(5):
        change = np.zeros((6400, 16), np.float32)
        change[step::100] = random.normal(size=(64, 16))
        worker.exchange(change * mask)
        for weights in (shard.weights.arrays[0], worker.view[0]):
            np.testing.assert_array_equal(weights != 0, mask)
