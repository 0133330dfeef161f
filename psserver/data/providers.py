"""Data that code provides: the sets known by name, and a user's own function."""

import contextlib
import fcntl
import io
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from psserver.config import usercode
from psserver.config.job import DATA_SETS
from psserver.data.formats import arrays, cifar
from psserver.data.samples import Samples
from psserver.errors import InputError, first_line

Split = tuple[Samples, Samples | None]  # training and test


def provides(source: str) -> bool:
    return source in DATA_SETS or usercode.is_function(source)


def may_use_tensorflow(source: str | None) -> bool:
    return source is not None and source != "digits" and provides(source)


def load(source: str) -> Split:
    if source == "digits":
        return _digits(), None
    return _downloaded(source) if source in DATA_SETS else _from_function(source)


def _digits() -> Samples:
    from sklearn.datasets import load_digits  # a second to import

    digits = load_digits()
    return Samples(digits.images.astype(np.uint8)[..., None], digits.target)


def _downloaded(name: str) -> Split:
    import keras

    try:
        with _one_at_a_time(), contextlib.redirect_stdout(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            parts = getattr(keras.datasets, name.replace("-", "_")).load_data()
    except Exception as error:  # Keras raises a bare Exception
        raise InputError(f"Keras cannot download {name} ({first_line(error)}); give --data a copy of it") from None
    train, test = (
        Samples(x, cifar.named(y.reshape(-1))) if name == "cifar10" else Samples(x[..., None], y) for x, y in parts
    )
    return train, test


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Daemons start together, and Keras downloads and unpacks in place."""
    with Path(tempfile.gettempdir(), f"psserver-download-{os.getuid()}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _from_function(source: str) -> Split:
    def is_pair(value: Any) -> bool:
        return isinstance(value, tuple | list) and len(value) == 2

    given = usercode.call(source)
    if not is_pair(given):
        raise InputError(f"{source} gave {type(given).__name__}, expected (x, y) or ((x, y), (x_test, y_test))")
    if all(isinstance(part, tuple) and is_pair(part) for part in given):
        return arrays.checked(source, *given[0]), arrays.checked(f"the test part of {source}", *given[1])
    return arrays.checked(source, *given), None
