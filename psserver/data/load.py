"""Finds the reader for a `--data` value."""

from pathlib import Path

import numpy as np

from psserver.data import idx
from psserver.data.dataset import Dataset, Samples
from psserver.errors import InputError, first_line
from psserver.job import DATA_SETS, Job
from psserver.layout import Array


def for_job(job: Job, *, with_test: bool = True) -> Dataset:
    """A worker needs no test data, so its machine need not have `--test-data`."""
    assert job.data is not None and job.seed is not None
    train, test = _read(job.data)
    if job.test_data is not None and not with_test:
        test = train and train.take(np.arange(1))
    elif job.test_data is not None:
        first, second = _read(job.test_data)
        test = second or first
    if train is None:
        raise InputError(f"{job.data} has test files only; training files need names without 'test' or 't10k'")
    return Dataset.of(job.data, train, test, job.seed)


def check_exists(source: str) -> None:
    if source not in DATA_SETS and not Path(source).exists():
        raise InputError(f"no data at {source}; give a folder of IDX files, or {' or '.join(DATA_SETS)}")


def _read(source: str) -> tuple[Samples | None, Samples | None]:
    if source == "digits":
        return _digits(), None
    check_exists(source)
    try:
        parts = idx.read_folder(Path(source))
    except OSError as error:
        raise InputError(f"cannot read {source}: {first_line(error)}; give a folder of IDX files") from None
    if parts == (None, None):
        raise InputError(f"{source} holds no IDX files, such as train-images-idx3-ubyte.gz")
    return parts


def _digits() -> Samples:
    from sklearn.datasets import load_digits  # a second to import

    digits = load_digits()
    return Samples(digits.images.astype(np.uint8)[..., None], digits.target)


def inputs(path: Path) -> Array:
    """The unlabelled samples in a file given to `psctl predict`."""
    try:
        with path.open("rb") as file:
            if file.read(6) == b"\x93NUMPY":
                array: Array = np.load(path, allow_pickle=False)
                return array
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None
    if idx.is_idx(path):
        return idx.read_file(path)
    raise InputError(f"{path} is neither a .npy file nor an IDX file")
