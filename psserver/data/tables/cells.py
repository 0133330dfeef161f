"""How a column writes its numbers or dates. A *style* reads a whole column, or fails on it."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psserver.tensors.layout import Array

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
PLAIN, POINT, COMMA = "1234.5", "1,234.5", "1.234,5"

_NO_NUMBER = pa.array([*MISSING, "-", "none"])
_UNITS = r"^[$€£¥]\s?|\s?[$€£¥%]$"
_DAYS = ("%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%m-%d-%Y", "%d %b %Y", "%d-%b-%Y", "%b %d, %Y")
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_EARLIEST = -300 * 365  # in days; a year of two digits would be read as before that


def cleaned(cells: Any) -> Any:
    """Trimmed, in one spelling, and null where a number is missing."""
    cells = pc.utf8_trim_whitespace(pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-"))
    return pc.if_else(pc.is_in(pc.utf8_lower(cells), _NO_NUMBER), None, cells)


def _floats(cells: Any) -> Array:
    values: Array = pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return values


def _grouped(groups: str, decimal: str, cells: Any) -> Array:
    cells = pc.replace_substring_regex(cells, _UNITS, "")
    pattern = rf"^[-+]?([1-9]\d{{0,2}}([{groups}]\d{{3}})+|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?$"
    if not pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py():
        raise ValueError
    return _floats(pc.replace_substring(pc.replace_substring_regex(cells, f"[{groups}]", ""), decimal, "."))


def _days(times: Any) -> Array:
    if (
        np.nanmin(
            days := _floats(pc.cast(pc.cast(times, pa.timestamp("ms"), safe=False), pa.int64())) / 864e5, initial=0
        )
        < _EARLIEST
    ):
        raise ValueError
    return days


def _iso(cells: Any) -> Array:
    with contextlib.suppress(ValueError):
        return _days(pc.cast(cells, pa.timestamp("ns")))
    return _days(pc.cast(cells, pa.timestamp("ns", "UTC")))


def _formatted(pattern: str, cells: Any) -> Array:
    return _days(pc.strptime(cells, pattern, "s"))


NUMBERS: dict[str, Callable[[Any], Array]] = {
    PLAIN: _floats,
    POINT: partial(_grouped, ", '", "."),
    COMMA: partial(_grouped, ". '", ","),
}
DATES: dict[str, Callable[[Any], Array]] = {"iso": _iso} | {
    each + time: partial(_formatted, each + time)
    for day in _DAYS
    for each in ((day,) if day.startswith("%Y") else (day, day.replace("%Y", "%y")))
    for time in _TIMES
}


def read(cells: Any, style: str) -> Array | None:
    """Numbers, or days since 1970; NaN where a cell is missing. None if any cell is not of this style."""
    with contextlib.suppress(ValueError):
        if style == PLAIN or not pa.types.is_string(cells.type):
            return _floats(cells)
    with contextlib.suppress(ValueError):
        return (NUMBERS.get(style) or DATES[style])(cleaned(cells))
    return None


def styles_of(cells: Any) -> list[str]:
    """Those that read all of these cells. There are several only if they give different values."""
    if read(cells, PLAIN) is not None:
        return [PLAIN]
    cells, found = cleaned(cells), dict[bytes, str]()
    first = cells.drop_null()[:1]
    if pc.any(pc.match_substring_regex(first, r"\d")).as_py():
        for style, reader in (NUMBERS | DATES).items():
            with contextlib.suppress(ValueError):
                reader(first)
                found.setdefault(reader(cells).tobytes(), style)
    return list(found.values())


def style_of(cells: Any) -> str | None:
    return next(iter(styles_of(cells)), None)


def unreadable(cells: Any, style: str) -> list[int]:
    """The places of the first few cells that are not of this style."""
    if len(cells) and read(cells, style) is None:
        if len(cells) == 1:
            return [0]
        if len(places := unreadable(cells[: (half := len(cells) // 2)], style)) < 20:
            places += [half + place for place in unreadable(cells[half:], style)]
        return places
    return []
