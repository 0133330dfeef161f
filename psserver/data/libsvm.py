"""LIBSVM text, parsed by scikit-learn and made dense."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from psserver.data.dataset import Samples
from psserver.data.files import File
from psserver.data.form import Form
from psserver.errors import InputError, first_line
from psserver.layout import Array

_LINE = re.compile(rb"^[ \t]*[-+]?[\d.]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\w]+(\s|$)", re.MULTILINE)
_LARGEST_DENSE_BYTES = 8 << 30


def recognises(file: File, head: bytes) -> bool:
    # Dropping these bytes is enough to see through UTF-16 and byte order marks.
    return bool(_LINE.search(head.translate(None, b"\0\xef\xbb\xbf\xfe\xff")))


def _parse(lines: Sequence[tuple[File, int, str]]) -> tuple[Any, Array]:
    from sklearn.datasets import load_svmlight_file  # a second to import

    try:
        text = io.BytesIO("\n".join(line for _, _, line in lines).encode())
        x, y = load_svmlight_file(text, zero_based=True, dtype=np.float32)
        if not (np.isfinite(x.data).all() and np.isfinite(y).all()):
            raise ValueError("a value is NaN or Inf")
    except (ValueError, OverflowError) as error:
        if len(lines) > 1:  # scikit-learn does not say which line, so halve until one is left
            _parse(lines[: len(lines) // 2])
            _parse(lines[len(lines) // 2 :])
        file, number, _ = lines[0]
        raise InputError(f"{file} line {number}: {first_line(error)}; expected LABEL INDEX:VALUE ...") from None
    return x, y


def read(files: Sequence[File], form: Form | None, label_column: str | None) -> tuple[Samples, Form]:
    lines = [(file, *line) for file in files for line in file.lines()]
    x, y = _parse(lines)
    if form is None:
        first = int(x.indices.min(initial=1))
        form = Form((x.shape[1] - first,), first_index=first)
    first, width = form.first_index, math.prod(form.shape)
    if len(outside := np.flatnonzero((x.indices < first) | (x.indices >= first + width))):
        file, number, _ = lines[np.searchsorted(x.indptr, outside[0], "right") - 1]
        raise InputError(
            f"{file} line {number}: index {x.indices[outside[0]]}, but the training data has {first} to "
            f"{first + width - 1}; to allow it, add it with the value 0 to a line of the training data"
        )
    if (size := 4 * len(y) * width) > _LARGEST_DENSE_BYTES:
        raise InputError(
            f"{files[0]} needs {size >> 30} GiB as a dense array; the limit is {_LARGEST_DENSE_BYTES >> 30}"
        )
    x.resize(len(y), first + width)
    return Samples(x[:, first:].toarray(), y), form


def inputs(file: File, form: Form) -> Array:
    return read([file], form, None)[0].x
