import keras
import numpy as np
import pytest

from psserver.keras.optimizers import from_keras
from psserver.store.gate import Gate
from psserver.tensors.layout import Tensor
from tests.psserver.store.rig import Rig

TABLE = [Tensor("t", (4, 2), "float32", table=True)]


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("kind", ["Adagrad", "Ftrl"])
def test_each_row_moves_as_if_keras_had_seen_only_its_own_gradients(kind, shards):
    make = getattr(keras.optimizers, kind)
    rig = Rig(tensors=TABLE, optimizer=from_keras(make(0.5), rate_given=False), shards=shards)
    rows = [(keras.Variable(np.zeros(2, "f4")), make(0.5)) for _ in range(4)]
    random = np.random.default_rng(0)
    for _ in range(20):
        ids, values = np.sort(random.choice(4, 2, replace=False)), random.standard_normal((2, 2), np.float32)
        for row, gradient in zip(ids, values, strict=True):
            rows[row][1].apply([keras.ops.array(gradient)], [rows[row][0]])
        rig.upload(rig.join("a"), values, rows={0: ids})
    np.testing.assert_allclose(rig.w, [row.numpy() for row, _ in rows], atol=1e-5)


@pytest.mark.parametrize("shards", [1, 3])
def test_sync_step_counts_a_row_that_an_upload_lacks_as_zero(shards):
    rig = Rig(tensors=TABLE, gate=Gate(2, 0), shards=shards)
    rig.upload(rig.join("a"), [[4, 4], [8, 8]], rows={0: np.array([0, 1])}, samples=1)
    rig.upload(rig.join("b"), [[4, 4], [8, 8]], rows={0: np.array([1, 2])}, samples=3)
    assert rig.w[:, 0].tolist() == [-1, -5, -6, 0]


def test_checkpoint_does_not_change_with_its_table():
    rig = Rig(tensors=TABLE)
    saved = rig.checkpoint()
    rig.upload(rig.join("a"), [[1, 1]], rows={0: np.array([2])})
    assert not saved.arrays[0].any()
    assert rig.w.any()
