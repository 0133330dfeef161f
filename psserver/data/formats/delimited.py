"""CSV and its kin: a sample to a row, with numbers in every column but the label's."""

import itertools
import math
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np

from psserver.config.form import Form
from psserver.data import cells, spool
from psserver.data.files import File
from psserver.data.samples import Samples
from psserver.errors import InputError
from psserver.tensors.layout import Array

T = TypeVar("T")

_LABEL_NAMES = ("label", "labels", "class", "target")
_MISSING = ("", "na", "n/a", "nan", "null", "?", "-")
_SUFFIXES = (".csv", ".tsv", ".tab", ".data")
_BLOCK_ROWS = 1024
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def recognises(file: File, head: bytes) -> bool:
    """Among other files, a table needs its suffix, or a README would pass for one."""
    return file.name.endswith(_SUFFIXES) or not file.parts or file.name.startswith(("part-", "train", "test"))


@dataclass
class _Table:
    file: File
    header: tuple[str, ...]
    width: int
    rows: Iterator[cells.Row]


def _open(file: File, label_column: str | None) -> _Table:
    rows = cells.rows(file)
    head = list(itertools.islice(rows, 2))
    if not head:
        raise InputError(f"{file} has no samples")
    first, width = head[0][1], len(head[0][1])
    while width > 2 and not any(any(row[width - 1 :]) for _, row in head):
        width -= 1  # a delimiter ends each line
    words = [cell for cell in first[:width] if not cells.is_number(cell) and cell.lower() not in _MISSING]
    numbers = [cell for cell in first[:width] if cells.is_number(cell)]
    # pandas numbers the columns that have no name.
    numbered = len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    named = any(word.lower() in (*_LABEL_NAMES, (label_column or "").lower()) for word in words)
    if named or numbered or (words and not numbers):
        return _Table(file, tuple(cell.lower() for cell in first[:width]), width, itertools.chain(head[1:], rows))
    return _Table(file, (), width, itertools.chain(head, rows))


def _label_position(table: _Table, given: str | None) -> int:
    header = table.header
    if given is None:
        others = [name for name in header[1:] if name in _LABEL_NAMES]
        if header and header[0] not in _LABEL_NAMES and (others or header[0] in ("", "id", "index")):
            hint = f"--label-column {others[0]}" if others else "--label-column"
            raise InputError(
                f"{table.file}: the first column, {header[0]!r}, does not look like the label; give {hint}"
            )
        return 0
    if header.count(given.lower()) == 1:
        return header.index(given.lower())
    if re.fullmatch(r"-?[0-9]+", given) and -table.width <= int(given) < table.width:
        return int(given) % table.width
    known = f"one of {', '.join(header[:8])}, or " if header else ""
    raise InputError(f"{table.file} has no single column {given!r}; expected {known}0 to {table.width - 1}")


def _feature_positions(table: _Table, form: Form, label: int | None) -> list[int]:
    """By name where both files have a header, since columns may have been reordered."""
    wanted = [name for position, name in enumerate(form.columns) if position != form.label_column]
    positions = [position for position in range(table.width) if position != label]
    if table.header and wanted and [table.header[position] for position in positions] != wanted:
        for name in wanted:
            if table.header.count(name) != 1 or wanted.count(name) != 1:
                raise InputError(f"{table.file} has no single column {name!r}, which the training data has")
        return [table.header.index(name) for name in wanted]
    if len(positions) != math.prod(form.shape):
        raise InputError(f"{table.file} has {len(positions)} features, expected {math.prod(form.shape)} as in training")
    return positions


class _LongIntegers(Exception):
    """The table has whole numbers, such as ids, that float32 would merge."""


def _exactly(read: Callable[[type], T]) -> T:
    try:
        return read(np.float32)
    except _LongIntegers:
        return read(np.float64)


def _read(table: _Table, positions: list[int], label: int | None, dtype: type) -> Samples:
    x, labels, marks = spool.Spool(), [], _DecimalMarks()
    values: list[Array] = []
    for number, row in table.rows:
        if len(values) == _BLOCK_ROWS:
            x.append(np.stack(values))
            values.clear()
        where = f"{table.file} line {number}"
        if len(row) < table.width or any(row[table.width :]):
            like = "the header" if table.header else "the first row"
            raise InputError(f"{where}: {len(row)} values, expected {table.width} as in {like}")
        if label is not None and (row[label].lower() in _MISSING or row[label].startswith("#")):
            raise InputError(f"{where}: the label is missing ({row[label]!r})")
        labels.append("" if label is None else sys.intern(row[label]))
        values.append(_numbers(marks.plain([row[p] for p in positions], where), where, table, positions, dtype))
    marks.check()
    if not values:
        raise InputError(f"{table.file} has no samples")
    x.append(np.stack(values))
    return Samples(x.array(), np.array(labels))


class _DecimalMarks:
    """Takes a comma for a decimal one, unless the file has points too or might mean thousands."""

    def __init__(self) -> None:
        self._comma = self._point = ""
        self._certain = False

    def plain(self, row: list[str], where: str) -> list[str]:
        text = "".join(row)
        self._point = self._point or (where if "." in text else "")
        if "," not in text:
            return row
        with_comma = [cell for cell in row if "," in cell and cells.is_number(cell)]
        self._comma = self._comma or (f"{where}: {with_comma[0]!r}" if with_comma else "")
        self._certain = self._certain or not all(map(_THOUSANDS.fullmatch, with_comma))
        return [cell.replace(",", ".") if cell in with_comma else cell for cell in row]

    def check(self) -> None:
        if self._comma and (self._point or not self._certain):
            raise InputError(f"{self._comma} may have a decimal comma or a thousands separator; use plain numbers")


def _numbers(row: list[str], where: str, table: _Table, positions: list[int], dtype: type) -> Array:
    try:
        with np.errstate(over="ignore"):
            values = (exact := np.array(list(map(float, row)))).astype(np.float32)
        if np.isfinite(values).all() and "_" not in "".join(row):  # float() reads 1_0 as 10
            if dtype is np.float64:
                return exact
            if np.any((values != exact) & (exact == np.rint(exact)) & (np.abs(exact) < 2**53)):
                raise _LongIntegers
            return values
    except ValueError:
        pass
    limit = float(np.finfo(np.float32).max)
    at = next(i for i, cell in enumerate(row) if not cells.is_number(cell) or not abs(float(cell)) <= limit)
    column = repr(table.header[positions[at]]) if table.header else positions[at]
    remedy = "fill it in or remove the row" if row[at].lower() in _MISSING else "only the --label-column may hold text"
    raise InputError(f"{where}, column {column}: {row[at][:40]!r} is not a number; {remedy}")


def _label_in(table: _Table, form: Form) -> int | None:
    if table.header and form.columns:
        name = form.columns[form.label_column]
        if table.header.count(name) == 1:
            return table.header.index(name)
    return form.label_column if table.width == math.prod(form.shape) + 1 else None


def read(files: Sequence[File], form: Form | None, label_column: str | None) -> tuple[Samples, Form]:
    return _exactly(partial(_read_all, files, form, label_column))


def _read_all(files: Sequence[File], form: Form | None, label_column: str | None, dtype: type) -> tuple[Samples, Form]:
    first = _open(files[0], label_column)
    like = form or Form((first.width - 1,), first.header, _label_position(first, label_column))

    def part(table: _Table) -> tuple[File, Samples]:
        if (label := _label_in(table, like)) is None:
            features = math.prod(like.shape)
            raise InputError(f"{table.file} has {table.width} columns, expected a label and {features} features")
        return table.file, _read(table, _feature_positions(table, like, label), label, dtype)

    if len(files) == 1:
        return part(first)[1], like
    return Samples.joined(map(part, itertools.chain([first], (_open(f, label_column) for f in files[1:])))), like


def inputs(file: File, form: Form) -> Array:
    """A label column may be there or not."""

    def read(dtype: type) -> Array:
        table = _open(file, None)
        x: Array = _read(table, _feature_positions(table, form, _label_in(table, form)), None, dtype).x
        return x

    return _exactly(read)
