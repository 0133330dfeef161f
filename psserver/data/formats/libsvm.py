"""LIBSVM text, parsed by scikit-learn a block of lines at a time."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from psserver.config.form import Form
from psserver.data.files import File
from psserver.data.samples import Samples
from psserver.data.sparse import SparseRows
from psserver.errors import InputError, first_line
from psserver.tensors.layout import Array

_LINE = re.compile(rb"^[ \t]*[-+]?[\d.]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\w]+(\s|$)", re.MULTILINE)
_BLOCK_LINES = 4096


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


def _block(lines: Sequence[tuple[File, int, str]], form: Form | None) -> Samples:
    x, y = _parse(lines)
    if form is not None:
        first, last = form.first_index, form.first_index + math.prod(form.shape) - 1
        for outside in np.flatnonzero((x.indices < first) | (x.indices > last)):
            file, number, _ = lines[int(np.searchsorted(x.indptr, outside, "right")) - 1]
            raise InputError(
                f"{file} line {number}: index {x.indices[outside]}, but the training data has {first} to "
                f"{last}; to allow it, add it with the value 0 to a line of the training data"
            )
    return Samples(SparseRows.of(x), y)


def read(files: Sequence[File], form: Form | None, label_column: str | None) -> tuple[Samples, Form]:
    lines, labels = ((file, *line) for file in files for line in file.lines()), []

    def blocks() -> Iterator[SparseRows]:
        while block := list(itertools.islice(lines, _BLOCK_LINES)):
            samples = _block(block, form)
            labels.append(samples.y)
            yield samples.x
        if not labels:
            raise InputError(f"{files[0]} has no samples")

    x = SparseRows.joined(blocks())
    if form is None:
        first = int(x.columns.min(initial=1))
        form = Form((x.shape[1] - first,), first_index=first)
    x.columns -= form.first_index
    return Samples(SparseRows(x.starts, x.columns, x.values, math.prod(form.shape)), np.concatenate(labels)), form


def inputs(file: File, form: Form) -> Any:
    return read([file], form, None)[0].x
