"""IDX, the format of MNIST and Fashion-MNIST: single files and folders of them, plain or gzipped."""

import gzip
import math
import zlib
from pathlib import Path

import numpy as np

from psserver.data.dataset import Samples
from psserver.errors import InputError, first_line
from psserver.layout import Array

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_TEST_WORDS = ("t10k", "test")


def _read_bytes(path: Path, count: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            return gzip.GzipFile(fileobj=file).read(count) if zipped else file.read(count)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def _is_header(head: bytes) -> bool:
    return len(head) >= 4 and head[:2] == b"\0\0" and head[2] in _DTYPES and 0 < head[3] <= 8


def is_idx(path: Path) -> bool:
    return path.is_file() and not path.name.startswith(".") and _is_header(_read_bytes(path, 4))


def read_file(path: Path) -> Array:
    data = _read_bytes(path)
    if not _is_header(data) or len(data) < (start := 4 + 4 * data[3]):
        raise InputError(f"{path} does not start with an IDX header")
    shape, dtype = np.frombuffer(data, ">u4", data[3], 4).tolist(), np.dtype(_DTYPES[data[2]])
    if len(data) - start != (expected := math.prod(shape) * dtype.itemsize) or not expected:
        raise InputError(f"{path} has {len(data) - start:,} bytes of values, expected {expected:,} for {tuple(shape)}")
    values = np.frombuffer(data, dtype, offset=start).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
    if dtype.kind == "f" and not np.isfinite(values).all():
        raise InputError(f"{path} holds NaN or Inf")
    return values


def read_folder(folder: Path) -> tuple[Samples | None, Samples | None]:
    """The training and the test samples. Labels are the files with one dimension."""
    found: dict[tuple[bool, bool], tuple[Path, Array]] = {}
    for path in sorted(filter(is_idx, folder.iterdir())):
        values = read_file(path)
        role = any(word in path.name.lower() for word in _TEST_WORDS), values.ndim == 1
        # A folder often holds a file beside its own .gz.
        if role in found and not np.array_equal(found[role][1], values):
            raise InputError(f"{folder} has both {found[role][0].name} and {path.name}; keep one data set in a folder")
        found[role] = path, values
    return _pair(found.get((False, False)), found.get((False, True))), _pair(
        found.get((True, False)), found.get((True, True))
    )


def _pair(images: tuple[Path, Array] | None, labels: tuple[Path, Array] | None) -> Samples | None:
    if images is None or labels is None:
        if lone := images or labels:
            raise InputError(f"{lone[0]} has no IDX file of {'labels' if images else 'images'} beside it")
        return None
    (images_path, x), (labels_path, y) = images, labels
    if len(x) != len(y):
        raise InputError(f"{images_path} has {len(x):,} images, but {labels_path.name} has {len(y):,} labels")
    return Samples(x[..., None] if x.ndim == 3 else x, y)
