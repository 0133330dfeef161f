"""Data that code provides: the sets known by name, and a user's own function."""

import contextlib
import fcntl
import io
import os
import sys
import tempfile
from pathlib import Path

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
        from sklearn.datasets import load_digits  # a second to import

        return Samples((digits := load_digits()).images.astype(np.uint8)[..., None], digits.target), None
    return _downloaded(source) if source in DATA_SETS else _from_function(source)


def _downloaded(name: str) -> Split:
    import keras

    path = Path(tempfile.gettempdir(), f"psserver-download-{os.getuid()}.lock")
    try:
        with path.open("a") as lock, contextlib.redirect_stdout(sys.stderr if sys.stderr.isatty() else io.StringIO()):
            fcntl.flock(lock, fcntl.LOCK_EX)  # daemons start together, and Keras downloads and unpacks in place
            parts = getattr(keras.datasets, name.replace("-", "_")).load_data()
    except Exception as error:  # Keras raises a bare Exception
        raise InputError(f"Keras cannot download {name} ({first_line(error)}); give --data a copy of it") from None
    train, test = (Samples(x, cifar.CLASSES[y[:, 0]]) if x.ndim == 4 else Samples(x[..., None], y) for x, y in parts)
    return train, test


def _from_function(source: str) -> Split:
    match usercode.call(source):
        case (tuple((x, y)), tuple((x_test, y_test))):
            return arrays.checked(source, x, y), arrays.checked(f"the test part of {source}", x_test, y_test)
        case (x, y):
            return arrays.checked(source, x, y), None
        case other:
            raise InputError(f"{source} gave {type(other).__name__}, expected (x, y) or ((x, y), (x_test, y_test))")
