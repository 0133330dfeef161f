"""CIFAR-10's batches, functions, sets by name, regression, and data that is memory-mapped."""

import gzip
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from psserver.config.job import Job
from psserver.data import load, samples, spool
from psserver.errors import InputError
from tests.files import idx_folder, stripes

PLANES = np.random.default_rng(0).integers(0, 256, (6, 3072), np.uint8)
LABELS = [0, 9, 3, 3, 9, 0]


def read(source, **flags):
    return load.for_job(Job(data=str(source), seed=0, **flags))


def records(rows):
    return np.column_stack([LABELS, PLANES])[rows].astype("u1").tobytes()


def pickled(protocol):
    return lambda rows: pickle.dumps({b"data": PLANES[rows], b"labels": LABELS[rows], b"batch_label": b"x"}, protocol)


@pytest.mark.parametrize("archive", [False, True])
@pytest.mark.parametrize(("suffix", "dump"), [(".bin", records), ("", pickled(2)), ("", pickled(5))])
def test_cifar_batches_read_the_same_in_every_form(tmp_path, suffix, dump, archive):
    (folder := tmp_path / "cifar").mkdir()
    for name, rows in (("data_batch_1", slice(0, 1)), ("data_batch_2", slice(1, 4)), ("test_batch", slice(4, 6))):
        (folder / f"{name}{suffix}").write_bytes(dump(rows))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": ["airplane"]}, 2))
    (folder / "readme.html").write_text("<html>")
    data = read(shutil.make_archive(folder, "gztar", tmp_path, "cifar") if archive else folder)
    assert (data.classes, list(data.train.y), list(data.test.y)) == (("airplane", "cat", "truck"), [0, 2, 1, 1], [2, 0])
    assert data.train.x[1, 2, 5].tolist() == PLANES[1, 2 * 32 + 5 :: 1024].tolist()


def test_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({b"data": Payload()}))
    with pytest.raises(InputError, match=r"it would run _?io\.open"):
        read(tmp_path / "data_batch_1")
    assert not (tmp_path / "ran").exists()


def test_function_gives_arrays_with_or_without_a_test_part(tmp_path):
    (tmp_path / "source.py").write_text(
        "import numpy as np, scipy.sparse\n"
        "x, y = np.eye(10), list('ab' * 5)\n"
        "def plain(): return x, y\n"
        "def split(): return (scipy.sparse.csr_matrix(x), y), (x[:3], y[:3])\n"
        "def short(): return x, y[1:]\n"
    )
    plain, split = (read(f"{tmp_path}/source.py:{name}") for name in ("plain", "split"))
    assert (len(plain.train), len(plain.test), len(split.train), len(split.test), split.classes) == (
        8,
        2,
        10,
        3,
        ("a", "b"),
    )
    np.testing.assert_array_equal(split.train.x, np.eye(10))
    with pytest.raises(InputError, match="one label for each of 10"):
        read(f"{tmp_path}/source.py:short")


def test_labels_that_are_no_classes_are_values_for_a_model_of_ones_own(tmp_path):
    (path := tmp_path / "prices.csv").write_text("price;size\n1,5;1\n2,25;2\n-3;3\n")
    for flags in ({"task": "regression"}, {"model": "own.py:build"}):
        data = read(path, test_data=str(path), label_column="price", **flags)
        assert (data.classes, data.train.y.tolist()) == ((), [[1.5], [2.25], [-3]])
    with pytest.raises(InputError, match="--task regression"):
        read(path, model="mlp", label_column="price")


@pytest.mark.parametrize("kind", ["idx", "csv", "libsvm", "npz", "tar"])
def test_large_data_is_memory_mapped_and_reads_the_same(tmp_path, monkeypatch, kind):
    (x, y), source = stripes(3000, 0), tmp_path / f"data.{kind}"
    rows = list(zip(y, x.reshape(-1, 64).tolist(), strict=True))
    if kind == "npz":
        np.savez_compressed(source, x=x, y=y)
    elif kind == "csv":
        source.write_bytes(gzip.compress("".join(f"{label},{str(row)[1:-1]}\n" for label, row in rows).encode()))
    elif kind == "libsvm":
        source.write_text("".join(f"{label} 1:{row[0]} 9:{row[8]}\n" for label, row in rows))
    else:
        source = idx_folder(tmp_path / "data", 3000)
        source = shutil.make_archive(source, "tar", source) if kind == "tar" else source
    expected, before = read(source), Path("/proc/self/maps").read_text().splitlines()
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1000)
    monkeypatch.setattr(spool, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(samples, "_SPARSE_BLOCK_ROWS", 500)
    data = read(source)
    assert data.signature == expected.signature
    np.testing.assert_array_equal(data.leased(7, 20, 0).x, expected.leased(7, 20, 0).x)
    assert any("(deleted)" in line for line in set(Path("/proc/self/maps").read_text().splitlines()) - set(before))


@pytest.mark.parametrize("name", ["data.npz", "data/train-images-idx3-ubyte"])
def test_large_uncompressed_file_is_mapped_where_it_lies_and_still_checked(tmp_path, monkeypatch, name):
    x, y = stripes(3000, 0)
    np.savez(tmp_path / "data.npz", y=y, x=np.asfortranarray(x / 7))
    idx_folder(tmp_path / "data", 3000, suffix="")
    expected = read(source := tmp_path / name.partition("/")[0]).signature
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 10_000)
    data = read(source)
    assert data.signature == expected
    assert str(tmp_path / name) in Path("/proc/self/maps").read_text()
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).unlink()
    (tmp_path / name).write_bytes(content[:-1] if source.is_dir() else content[:9000] + b"spoilt" + content[9006:])
    with pytest.raises(InputError, match="cannot read"):
        read(source)


def test_built_in_name_is_refused_only_beside_data_of_that_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "digits").mkdir()
    (folder / "__init__.py").touch()
    assert len(read("digits").classes) == 10
    np.savez(folder / "mine.npz", x=PLANES, y=LABELS)
    with pytest.raises(InputError, match=r"write \./digits"):
        read("digits")
    assert read("./digits").classes == ("0", "3", "9")
    assert len(read("digits", out=str(folder)).classes) == 10
