"""Decides from all of a column's text what it holds: numbers or dates in one style, or else words."""

import contextlib
import datetime
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psserver.config.input_schema import Column
from psserver.data.labels import plain
from psserver.data.tables import cells
from psserver.data.tables.cells import COMMA, DATES, PLAIN, POINT, STYLES
from psserver.tensors.layout import Array

MOST_WORDS = 200_000  # of one column; beyond that they are not kept


@dataclass
class Found:
    """What a column turned out to hold."""

    kind: str = "number"
    style: str = ""  # if no other fits it
    first_year: int = 0  # of the hundred that two digits stand for
    doubt: str = ""  # how else its values could be read, and the remedy
    is_code: bool = False  # a category, even if its words are numbers
    words: dict[str, int] = field(default_factory=dict)  # each with its code


def read(column: Any, shown: set[str], expected: Column | None) -> tuple[Found, Array]:
    """Reads a column in the style that fits it, or as the training data had it if it is `expected`.

    Where several fit, it takes one that the file's other columns have `shown` beyond doubt.
    """
    first_year, short_years = (expected and expected.first_year) or 1969, dict[int, int]()

    def full_year(year: int) -> int:
        short_years[year] = first_year + (year - first_year) % 100
        return short_years[year]

    known = shown | {style for style in STYLES if expected and expected.style.startswith(style)}
    preferred = [own[0] for rivals in ((POINT, COMMA), DATES) if len(own := [*known.intersection(rivals)]) == 1]
    is_code = expected is not None and expected.kind == "category"
    readings = {} if is_code else _readings(column, preferred, full_year)
    is_whole = any(s not in DATES and not np.any(v[:100] > np.floor(v[:100])) for s, v in readings.items())
    if expected and cells.CLOCK in readings and expected.style != cells.CLOCK:
        readings = {}
    if not readings or (is_code := not expected and is_whole and cells.are_codes(column)):
        found = Found("category", is_code=is_code)
        return found, _codes(column, found.words, expected)
    (style, values), *others = readings.items()
    found, doubt = Found("date" if style in DATES else "number", "" if others or style == PLAIN else style), ""
    if others and not np.array_equal(values, others[0][1], equal_nan=True):
        doubt = "the day or the month first" if style in DATES else "a decimal comma or a thousands separator"
    elif style == PLAIN and not expected and cells.may_be_thousands(column):
        doubt = "a decimal point or a thousands separator"
    elif short_years and not expected:
        found.first_year = first_year = _first_year(set(short_years), datetime.date.today().year)
        if any(not 0 <= year - first_year < 100 for year in short_years.values()):
            values = _readings(column, [style], full_year).get(style, values)
        doubt = "" if first_year else "a year of either century, or the year first"
    remedy = "write dates as 2024-01-31" if style in DATES else "write plain numbers"
    example = max(filter(None, column.slice(0, 100).to_pylist()), key=len, default="")
    found.doubt = doubt and f"values such as {example!r} may have {doubt}; {remedy}"
    return found, values


def _readings(column: Any, preferred: Sequence[str], *full_year: Callable[[int], int]) -> dict[str, Array]:
    """Reads a column in the first preferred or plain style that fits it, or else in every style that does."""
    readings = {}
    for style in dict.fromkeys([*preferred, *STYLES]):
        with contextlib.suppress(ValueError):
            cells.read(column.slice(0, 8).combine_chunks(), style)  # most fail at once
            readings[style] = np.concatenate([cells.read(chunk, style, *full_year) for chunk in column.chunks])
            if style in (*preferred, PLAIN):
                break
    return readings


def _first_year(short_years: set[int], now: int) -> int:
    """Chooses the hundred years around those that a column writes with two digits. 0 if that could be wrong."""
    past = np.sort([now - (now - year) % 100 for year in short_years])  # if none is still to come
    holes = np.diff(past, prepend=past[-1] - 100)
    closest = np.sort(np.where(past < past[holes.argmax()], past + 100, past))
    years = past if holes.argmax() == 0 or holes.max() <= 25 else closest if np.diff(closest).max() <= 10 else None
    are_days = set(range(1, 29)) <= short_years <= set(range(1, 32))  # and the year is written first
    return 0 if years is None or are_days or past[-1] <= now - 80 else int(years[0] + years[-1]) // 2 - 49


def _codes(column: Any, words: dict[str, int], expected: Column | None) -> Array:
    """Gives each word a code, which it adds to `words`."""

    def code(cell: str) -> float:
        is_gap = (word := plain(cell)).lower() in cells.MISSING and word not in ("NA", "Na")
        return np.nan if is_gap else words.setdefault(word, len(words))

    codes = np.concatenate([cells.each(c, code) if len(words) < MOST_WORDS else [0] * len(c) for c in column.chunks])
    if not ("na" in expected.categories if expected else are_abbreviations(words)):
        codes[np.isin(codes, [words[word] for word in ("NA", "Na") if word in words])] = np.nan
    return codes


def are_abbreviations(words: Collection[str]) -> bool:
    """Whether these are like EU, APAC or Mg, among which NA is one more and no gap."""
    pairs = (w for w in words if len(w) == 2 and w.isalpha() and w.lower() not in ("na", "no", "ok", "on", "up"))
    is_like = any(word[0].isupper() for word in pairs) or not {"EMEA", "APAC", "LATAM"}.isdisjoint(words)
    return is_like and all(len(word) <= 5 for word in words)
