import gzip

import numpy as np
import pytest

from psserver.config.job import Job
from psserver.data import load
from psserver.errors import InputError
from tests.files import idx_folder, stripes, write_idx

IMAGES, LABELS = "train-images-idx3-ubyte", "train-labels-idx1-ubyte"


def read(data, seed=0, **flags):
    return load.for_job(Job(data=str(data), seed=seed, **flags))


def test_digits_hold_out_a_seeded_fifth():
    data = read("digits")
    assert (len(data.train), len(data.test), data.input_shape, data.train.x.max()) == (1437, 360, (8, 8, 1), 16)
    assert data.signature == read("digits").signature != read("digits", 1).signature


def test_idx_folder_reads_the_same_however_it_was_saved(tmp_path):
    zipped, plain = idx_folder(tmp_path / "zipped"), idx_folder(tmp_path / "plain", suffix="")
    (plain / LABELS).rename(plain / "TRAIN-LABELS.IDX1-UBYTE")
    (plain / f"{IMAGES}.gz").write_bytes(gzip.compress((plain / IMAGES).read_bytes()))
    (plain / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (plain / "README").write_text("stripes")
    for data in map(read, (zipped, plain)):
        np.testing.assert_array_equal(data.train.x[..., 0], stripes(200, 0)[0])
        np.testing.assert_array_equal(data.test.y, stripes(80, 1)[1])


def test_labels_become_ranks_and_test_data_may_be_elsewhere(tmp_path):
    for name, labels in (("a", [30, 10, 20, 10]), ("b", [20, 30])):
        (tmp_path / name).mkdir()
        write_idx(tmp_path / name / IMAGES, np.zeros((len(labels), 2, 2)))
        write_idx(tmp_path / name / LABELS, np.array(labels))
    job = Job(data=str(tmp_path / "a"), test_data=str(tmp_path / "b"), seed=0)
    data = load.for_job(job)
    assert (data.classes, list(data.train.y), list(data.test.y)) == (("10", "20", "30"), [2, 0, 1, 0], [1, 2])
    assert load.for_job(job, with_test=False).signature == data.signature


def test_each_epoch_visits_every_sample_once_in_a_new_order(tmp_path):
    data = read(idx_folder(tmp_path, 20))
    first, second = ([x.tobytes() for x in data.leased(start, start + 20, 0).x] for start in (0, 20))
    assert first != second
    assert sorted(first) == sorted(second) == sorted(x.tobytes() for x in data.train.x)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda f: (f / LABELS).unlink(), "no IDX file of labels"),
        (lambda f: (f / IMAGES).write_bytes((f / IMAGES).read_bytes()[:-1]), "expected 12,800"),
        (lambda f: (f / IMAGES).write_bytes(gzip.compress((f / IMAGES).read_bytes())[:-99]), "cannot read"),
        (lambda f: write_idx(f / LABELS, np.arange(7)), "200 images, but"),
        (lambda f: write_idx(f / LABELS, np.zeros(200)), "every sample"),
        (lambda f: write_idx(f / LABELS, 7 + np.arange(200) % 3), "only labels that the training data lacks"),
        (lambda f: write_idx(f / "more-labels", np.arange(200) % 3), "one data set in a folder"),
        (lambda f: [path.unlink() for path in f.iterdir()], "holds no"),
    ],
)
def test_broken_folder_names_the_cause(tmp_path, spoil, cause):
    spoil(idx_folder(tmp_path, suffix=""))
    with pytest.raises(InputError, match=cause):
        read(tmp_path)
