"""A delimited text file as rows of cells: which delimiter, where the table starts, and what a number is."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterator

from psserver.data.files import File
from psserver.errors import InputError

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # with its line number

_DELIMITERS = "\t;|, "  # a comma may be a decimal one, so it comes late
_SAMPLED_LINES = 50
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def _split(line: str, delimiter: str) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line.strip(" ")], delimiter=delimiter, skipinitialspace=True, strict=False))
    else:
        cells = line.split(None if delimiter == " " else delimiter)
    return list(map(str.strip, cells))


def _delimiter_and_width(file: File) -> tuple[str, int]:
    lines = [line for _, line in itertools.islice(file.lines(), _SAMPLED_LINES)]
    for delimiter in _DELIMITERS if lines else "":
        rows = [_split(line, delimiter) for line in lines]
        # Counted from the end, so that a tie goes to the data rather than to titles.
        width = Counter(len(row) for row in reversed(rows)).most_common(1)[0][0]
        if width > 1 and any(map(is_number, itertools.chain(*rows))):
            return delimiter, width
    raise InputError(f"{file} holds no rows of numbers with commas, semicolons, tabs or spaces between them")


def rows(file: File) -> Iterator[Row]:
    """The rows from the header or first sample on."""
    delimiter, width = _delimiter_and_width(file)

    def is_title(row: Row) -> bool:
        filled = list(filter(None, row[1]))
        title = len(filled) <= max(1, width // 2) and (len(row[1]) != width or len(filled) == 1 < width - 1)
        title = title and not (is_number(filled[0]) or sum(map(is_number, filled)) > 1)
        if title:
            log.info("%s line %d is taken for a title: %s", file, row[0], filled[0][:60])
        return title

    split = ((number, _split(line, delimiter)) for number, line in file.lines())
    return itertools.dropwhile(is_title, (row for row in split if any(row[1])))
