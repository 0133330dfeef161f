"""NumPy's .npz and .npy files. Nothing is unpickled."""

import zipfile
from collections.abc import Mapping, Sequence

import numpy as np

from psserver.data.dataset import Samples
from psserver.data.files import File
from psserver.data.form import Form
from psserver.errors import InputError, first_line
from psserver.layout import Array

_X, _Y = ("x", "images", "features", "data", "arr_0"), ("y", "labels", "targets", "target", "arr_1")


def recognises(file: File, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY") or (head.startswith(b"PK\3\4") and b".npy" in head[:300])


def _load(file: File) -> dict[str, Array]:
    try:
        with file.open() as stream:
            loaded = np.load(stream, allow_pickle=False)
            return {"x": loaded} if isinstance(loaded, np.ndarray) else {k.lower(): v for k, v in loaded.items()}
    except (ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None


def _pick(arrays: Mapping[str, Array], names: Sequence[str], splits: Sequence[str]) -> Array | None:
    keys = ("_".join(filter(None, pair)) for split in splits for n in names for pair in ((n, split), (split, n)))
    return next((arrays[key] for key in keys if key in arrays), None)


def _samples(file: File, splits: Sequence[str]) -> Samples | None:
    arrays = _load(file)
    x, y = _pick(arrays, _X, splits), _pick(arrays, _Y, splits)
    if x is None and y is None and "" not in splits:
        return None
    if x is None or y is None:
        raise InputError(f"{file} holds {', '.join(arrays)}; expected an .npz of x and y, or x_train and y_train")
    if x.dtype.kind not in "biuf" or x.ndim < 2:
        raise InputError(f"{file}: x is {x.dtype} {x.shape}, expected numbers with a row for each sample")
    if y.ndim == 2 and y.shape[1] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.shape not in ((len(x),), (len(x), 1)):
        raise InputError(f"{file}: y has shape {y.shape}, expected one label for each of {len(x):,} samples")
    return Samples(x, y.reshape(-1))


def _joined(files: Sequence[File], splits: Sequence[str]) -> Samples | None:
    parts = {file: part for file in files if (part := _samples(file, splits)) is not None}
    return Samples.joined(parts) if parts else None


def read(files: Sequence[File], form: Form | None, label_column: str | None) -> tuple[Samples, Form]:
    """With a `form`, these are test files, and their test arrays come first."""
    samples = _joined(files, ("train", "") if form is None else ("test", ""))
    assert samples is not None
    return samples, Form(samples.x.shape[1:])


def own_test(files: Sequence[File]) -> Samples | None:
    """The test arrays that training files may hold."""
    return _joined(files, ("test",))


def inputs(file: File, form: Form | None = None) -> Array:
    if (x := _pick(arrays := _load(file), _X, ("", "test"))) is None:
        raise InputError(f"{file} holds {', '.join(arrays)}, expected x")
    return x
