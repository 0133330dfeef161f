"""Reads a column of text as numbers, times of day or dates. A *style* reads all of its cells, or raises ValueError."""

import contextlib
import datetime
import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from psserver.tensors.layout import Array

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!")
NO_NUMBER = (*MISSING, "-", "none", "0000-00-00")
STYLES = PLAIN, POINT, COMMA, CLOCK, DAY_FIRST, MONTH_FIRST = "1234.5", "1,234.5", "1.234,5", "12:30", "%d", "%m"
DATES = (DAY_FIRST, MONTH_FIRST)  # each also reads the dates whose order is plain to see

_EPOCH = datetime.date(1970, 1, 1).toordinal()
_LEAST = np.array([0, 0, *10.0 ** np.arange(1, 40)])  # that needs so many digits
_AMOUNT = r"[-+]?([$€£¥] ?-?)?([1-9]\d{0,2}([G]\d\d)*([G]\d{3})+|\d*)([D]\d*)?(e[-+]?\d+)?( ?[$€£¥%])?"
_NUMBERS = {
    style: rf"^({_AMOUNT}-?|\({_AMOUNT}\))$".replace("G", style[1] + " '\u2019").replace("D", style[-2])
    for style in (POINT, COMMA)
}
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_FIELD, _GAP = rf"(\d\d?|(?:{'|'.join(_MONTHS)})[a-z]*)(?:st|nd|rd|th)?", "(?:[-/.] ?|,? )"
_DAY = rf"(?:[a-z]+day,? |[a-z]{{3}}, )?(?:(\d{{4}}){_GAP})?{_FIELD}{_GAP}{_FIELD}(?(1)|{_GAP}(\d{{4}}|\d\d))"
_TIME = r"(\d+):([0-5]\d)(?::([0-6]\d(?:\.\d+)?))? ?([ap]m)?(?:z|utc|gmt|([-+])(\d\d):?(\d\d)?)?"
_DAY_BEFORE_TIME, _TIME_ALONE = re.compile(_DAY + "(?:t|,? +)?"), re.compile(_TIME)
_VALUE = re.compile("|".join([rf"{_DAY}((t|,? +){_TIME})?", _TIME, *(rf"(?=[^e]*\d){n}" for n in _NUMBERS.values())]))


def is_value(text: str) -> bool:
    """Whether one cell looks like a number, a time or a date."""
    return bool(_VALUE.fullmatch(text.lower().replace("\u2212", "-")))


def are_codes(cells: Any) -> bool:
    """Whether these are digits of which some begin with a zero, as no quantity does."""
    is_padded = pc.any(pc.match_substring_regex(cells, r"^\s*0\d+\s*$")).as_py()
    return bool(is_padded and pc.all(pc.utf8_is_digit(_cleaned(cells))).as_py())


def may_be_codes(cells: Any, values: Array) -> bool:
    """Whether any cell is longer than its whole value needs. This runs on all numbers, so it reads Arrow's offsets."""
    if cells.type != pa.string() or not len(values) or values[0] > np.floor(values[0]):
        return False
    return bool((values < _LEAST.take(np.diff(_offsets(cells)), mode="clip")).any())


def _offsets(cells: Any) -> Array:
    return np.frombuffer(cells.buffers()[1], np.int32, len(cells) + 1, 4 * cells.offset)


def may_be_thousands(cells: Any) -> bool:
    """Whether these are like 950 and 1.200, as decimals are written neither to a fixed length nor to the shortest."""
    tests = ((pc.all, r"^-?([1-9]\d{0,2}\.\d{3}|\d{1,3})$"), (pc.any, r"^-?\d+$"), (pc.any, r"\.\d\d0$"))
    return all(how(pc.match_substring_regex(cells, pattern)).as_py() for how, pattern in tests)


def has_point(cells: Any) -> bool:
    return bool(cells.type == pa.string() and b"." in cells.buffers()[2].to_pybytes())


def each(cells: Any, read: Callable[[str], float]) -> Any:
    """Reads each distinct cell once. A null becomes NaN."""
    encoded = pc.dictionary_encode(cells)
    return np.array([*map(read, encoded.dictionary.to_pylist()), np.nan])[np.asarray(encoded.indices.fill_null(-1))]


def read(cells: Any, style: str, full_year: Callable[[int], int] = lambda year: 2000 + year) -> Any:
    """Gives numbers, hours, or days since 1970, with NaN for a gap. `full_year` completes a year of two digits."""
    if style == PLAIN:
        with contextlib.suppress(ValueError):
            return _floats(cells)
        with contextlib.suppress(ValueError):  # R's gaps, which are too common for the slow way
            return _floats(pc.if_else(pc.equal(cells, "NA"), None, cells))
        return _floats(_cleaned(cells))
    if style in DATES:
        for zone in (None, "UTC"):
            with contextlib.suppress(ValueError):
                return _floats(_cast(cells, pa.timestamp("us", zone)).cast(pa.int64())) // 1000 / 864e5
        days, times = _days_and_times(_cleaned(cells))
        return (each(days, functools.partial(_days, style, full_year)) * 864e5 + times) / 864e5
    if style == COMMA and not has_point(cells):
        with contextlib.suppress(ValueError):
            return _floats(pc.replace_substring(cells, ",", "."))
    cells = _cleaned(cells)
    if style == CLOCK and len(pc.unique(pc.count_substring(cells.drop_null(), ":"))) <= 1:  # or 59:30 may be minutes
        return _times_of_day(cells) / 36e5
    if style == CLOCK or not pc.all(pc.match_substring_regex(cells, _NUMBERS[style]), min_count=0).as_py():
        raise ValueError
    digits = pc.replace_substring_regex(cells, rf"[^\d{style[-2]}e+-]|-$", "")
    signs = 1 - 2 * _floats(pc.or_(pc.ends_with(cells, "-"), pc.ends_with(cells, ")")))
    return signs * _floats(pc.replace_substring(digits, ",", "."))


def _cleaned(cells: Any) -> Any:
    """Trims cells, gives them one spelling, and makes them null where a number is missing."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    return pc.if_else(pc.is_in(cells, pa.array(NO_NUMBER)), None, cells)


def _cast(cells: Any, kind: Any) -> Any:
    if len(cells) > 2048:
        cells[:8].cast(kind, safe=False)  # Arrow goes on to the end after a cell has failed, and slowly
    return cells.cast(kind, safe=False)


def _floats(cells: Any) -> Array:
    return np.asarray(_cast(cells, pa.float64()).to_numpy(zero_copy_only=False))


def _days_and_times(cells: Any) -> tuple[Any, Any]:
    """Cuts each cell before the hour, and reads what follows as milliseconds.

    The halves are new offsets into the same bytes, since a regex would take most of a load's time.
    """
    if b":" not in (text := cells.buffers()[2].to_pybytes()):
        return cells, 0
    starts, colons = _offsets(cells), np.asarray(pc.find_substring(cells, ":").fill_null(-1))
    cuts, hours = starts.repeat(2)[1:], (starts[:-1] + colons - 2)[colons > 1]
    cuts[1::2][colons > 1] = hours + (np.frombuffer(text, np.uint8)[hours] - ord("0") > 9)  # it may have one digit
    halves = pa.StringArray.from_buffers(2 * len(cells), pa.py_buffer(cuts), cells.buffers()[2])
    return pc.if_else(cells.is_valid(), halves[::2], None), _times_of_day(halves[1::2])


def _times_of_day(cells: Any) -> Any:
    """Reads times as milliseconds. Those with seconds are too many to read one by one, if Arrow can read them."""
    for pattern in ("%H:%M:%S", "%I:%M:%S %p"):
        with contextlib.suppress(ValueError):
            return _floats(
                pc.subtract(pc.strptime(cells, pattern, "ms"), pc.strptime("0", "%H", "ms")).cast(pa.int64())
            )
    return each(cells, _milliseconds)


def _fields(pattern: re.Pattern[str], text: str) -> tuple[str, ...]:
    if (found := pattern.fullmatch(text)) is None:
        raise ValueError
    return found.groups("")


@functools.lru_cache(1 << 16)
def _date(text: str, style: str) -> tuple[str, int, int]:
    """Finds a date's year as it is written, its month and its day."""
    leading_year, one, two, year = _fields(_DAY_BEFORE_TIME, text)
    is_month_first = two.isdigit() and (leading_year or one.isalpha() or style == MONTH_FIRST)
    month, day = (one, two) if is_month_first else (two, one)
    return leading_year or year, int(month) if month.isdigit() else _MONTHS.index(month[:3]) + 1, int(day)


def _days(style: str, full_year: Callable[[int], int], text: str) -> int:
    year, month, day = _date(text, style)
    return datetime.date(full_year(int(year)) if len(year) == 2 else int(year), month, day).toordinal() - _EPOCH


@functools.lru_cache(1 << 17)
def _milliseconds(text: str) -> float:
    hour, minute, second, half, sign, zone_hour, zone_minute = _fields(_TIME_ALONE, text or "0:00")
    hours = int(hour) % 12 + 12 * (half == "pm") if half else int(hour)
    east = int(sign + "1") * (60 * int(zone_hour or 0) + int(zone_minute or 0))
    return (60 * hours + int(minute) - east) * 60_000 + round(float(second or 0) * 1e6) // 1000
