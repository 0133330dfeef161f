"""How a table's columns become features: it is fitted on the training rows, and applied to any rows after."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from psserver.config.input_schema import Column
from psserver.data import labels
from psserver.data.spool import LazyRows
from psserver.data.tables.cells import NO_NUMBER, is_value
from psserver.data.tables.columns import MOST_WORDS
from psserver.data.tables.scan import Scan
from psserver.errors import InputError
from psserver.tensors.layout import Array

CATEGORIES = 256  # the most frequent of a column; any other is like one that training never saw

_ID = re.compile(r"|unnamed: \d+|__index_level_\d+__|index|idx|key|no\.?|nr|#|row[ _]?(n\w*)?|.*id")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*( ?[^\d\s]{1,3}| [^\d\s]+)|[A-Z]{3} ?\d[\d.,]*[.,]\d\d")
_SAMPLED = 100_000
_STRAY_WORDS = 0.02
_ORDINARY_DAYS = (-700_000, 340_000)  # beyond the years 53 to 2900, a date stands for "no beginning" or "no end"


def why_left_out(scan: Scan, place: int, name: str | None) -> str | None:
    """Says why a column can be neither label nor feature. `name` is None without a header."""
    found, count = scan.columns[place], len(scan)
    if scan.missing[place] == count:
        return "no number, date or text"
    if name is None and not place and count > 20 and found.kind == "number":
        values = scan.column(place)
        return "the row number" if np.array_equal(values, np.arange(count) + (values[0] > 0)) else None
    if name is None or not _ID.fullmatch(name):
        return None
    values = scan.column(place)
    is_id = found.kind != "date" and np.array_equal(values, np.rint(values)) and len(np.unique(values)) == count
    return ("an id" if name else "the row number") if is_id or len(found.words) >= MOST_WORDS else None


def check(scan: Scan, place: int, title: str, expected: str | None = None) -> None:
    """Refuses a column that cannot be a feature, of the `expected` kind if training has settled that."""
    found, remedy = scan.columns[place], "mend it, remove a row of units or totals, or use --drop-columns"
    row, trouble = 0, found.doubt
    if found.words and not found.is_code:
        words, codes = list(found.words), scan.column(place)
        strays = [code for word, code in found.words.items() if not (is_value(word) or word.lower() in NO_NUMBER)]
        rows = np.flatnonzero(np.isin(codes, strays))
        are_values = sum(word.lower() not in NO_NUMBER for word in words) - len(strays) > max(1, len(strays))
        if len(rows) and (expected or (are_values and len(rows) <= max(1, _STRAY_WORDS * len(codes)))):
            row = rows[0]
            trouble = f"{words[int(codes[row])][:40]!r} is not a {expected or 'number or date'}; {remedy}"
        elif not len(rows) and (expected or are_values):
            trouble = f"{words[0]!r} to {words[-1]!r} fit no one format; mend them, or use --category-columns"
        elif len(words) > max(20, len(scan) // 2) and all(map(_WITH_UNIT.fullmatch, words[:100])):
            trouble = f"values such as {words[0]!r} have a unit; write plain numbers in one unit, or use --drop-columns"
    elif expected not in (None, found.kind) and scan.missing[place] < len(scan):
        trouble = f"it holds a {found.kind} and not a {expected}, as it does in the training data"
    if place in scan.too_large:
        row = np.argmax(np.abs(scan.column(place)) > np.finfo(np.float32).max).item()
        trouble = f"the value is infinite or beyond float32; {remedy}"
    if trouble:
        raise InputError(f"{scan.where(row)}, {title}: {trouble}")


def fit(scan: Scan, place: int, rows: Array | slice, *, centres: bool, is_wanted: bool) -> Column | None:
    """Fits one column's preparation. With `centres`, long whole numbers are moved to where float32 holds them.

    Returns None for text that is nearly all different, unless it `is_wanted`.
    """
    found, is_long = scan.columns[place], place in scan.long
    if found.kind == "number" and not (scan.missing[place] or is_long):
        step = max(1, len(scan) * len(scan.columns) // (20 * _SAMPLED))
        rows = rows[::step] if isinstance(rows, np.ndarray) else slice(None, None, step)
    present = (values := scan.column(place, rows))[~np.isnan(values)]
    if found.kind == "category":
        counts, frequent = np.bincount(present.astype(int), minlength=len(found.words)), Counter[str]()
        for word, code in found.words.items():
            frequent[labels.spelling(word)] += int(counts[code])
        if len(found.words) >= MOST_WORDS or (len(+frequent) > max(20, len(present) // 2) and not is_wanted):
            return None
        names = sorted(+frequent, key=lambda name: (-frequent[name], name))[:CATEGORIES]
        return Column(place, "category", categories=tuple(sorted(names)))
    ordinary = present[~_is_open(present)] if (is_date := found.kind == "date") else present
    middle = float(np.median(ordinary[:: max(1, len(ordinary) // _SAMPLED)])) if len(ordinary) else 0.0
    fill = middle if is_long or is_date else float(f"{middle:.6g}")
    offset = float(round(middle)) if is_date or (centres and is_long) else 0.0
    first_year = found.first_year or (1910 + round(middle / 365.2425)) * is_date
    has_gaps, has_open = len(present) < len(values), len(ordinary) < len(present)
    return Column(place, found.kind, fill, offset, has_gaps, found.style, (), has_open, first_year)


def _is_open(days: Array) -> Array:
    return (days < _ORDINARY_DAYS[0]) | (days > _ORDINARY_DAYS[1])


def _calendar(days: Array) -> list[Array]:
    """Gives the day of the year, the weekday and the hour. Remainders of floats are slow, so only the first is one."""
    return [days % 365.2425, np.floor(days + 3).astype(int) % 7, (days - np.floor(days)) * 24]


def features(scan: Scan, columns: Sequence[Column], places: Sequence[int]) -> LazyRows:
    """Applies the preparation to just the rows that are asked for. `places` are those of the columns in the scan."""
    matrix, widths = scan.values, [column.width for column in columns]
    is_exact = any(place in scan.long and not column.offset for column, place in zip(columns, places, strict=True))
    changed = [
        (column, place, start, np.append(labels.places(scan.columns[place].words, column.categories), -1))
        for column, place, start in zip(columns, places, np.cumsum([0, *widths]), strict=False)
        if column.kind != "number" or column.offset or column.marks_missing or scan.missing[place]
    ]
    sources, dtype = np.repeat(places, widths), np.float64 if is_exact else np.float32

    def prepared(rows: Array | slice) -> Array:
        out: Array = (raw := matrix[rows]).take(sources, axis=1).astype(dtype, copy=False)
        for column, place, start, ranks in changed:
            own, missing = out[:, start : start + column.width], np.isnan(values := raw[:, place].astype(np.float64))
            if column.kind == "category":
                own[:] = ranks[np.where(missing, -1, values).astype(int)][:, None] == np.arange(column.width)
                continue
            is_open = _is_open(values) & bool(column.first_year or column.style == "iso")
            days = np.where(missing | is_open, column.fill, values)
            calendar = _calendar(days) if column.kind == "date" else []
            marks = [missing] * column.marks_missing + [is_open] * column.marks_open
            own[:] = np.stack([days - column.offset, *calendar, *marks], axis=1)
        return out

    return LazyRows(prepared, (len(scan), len(sources)), dtype)
