"""A CSV, Parquet or .xlsx file as a header and blocks of columns. The libraries do the parsing."""

import csv
import io
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from psserver.data import spool
from psserver.data.files import File
from psserver.data.labels import LABEL_NAMES, is_number, plain
from psserver.data.tables.cells import MISSING, style_of
from psserver.errors import InputError, first_line
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

Row = tuple[int, list[str]]  # with its line number

_DELIMITERS = "\t;|, "  # a comma may be a decimal one, so it comes late
_HEAD_ROWS, _BLOCK_ROWS = 50, 8192
_NULLS = ["", "NA", "N/A", "NaN", "nan", "NULL", "null", "?"]


class Block(NamedTuple):
    columns: list[Any]  # of text, or of numbers where the file types them
    lines: Array


@dataclass
class Table:
    name: str
    header: tuple[str, ...]  # in lower case; empty if there is none
    width: int
    blocks: Callable[[], Iterable[Callable[[], Block]]]  # any thread may then parse one
    titles: Sequence[str] = ()


def of_file(file: File, known: Sequence[str] = ()) -> Table:
    """A first row with any `known` name in it is a header."""
    head = file.read(4)
    try:
        if head == b"PAR1":
            return _parquet(file)
        return of_rows(str(file), _sheet(file), known) if head == b"PK\3\4" else _delimited(file, known)
    except (pa.ArrowException, csv.Error) as error:
        raise InputError(f"cannot read {file}: {first_line(error)}") from None


def of_rows(name: str, rows: Sequence[Row], known: Sequence[str] = ()) -> Table:
    start, header, width, titles = _layout(name, [row for row in rows[: 4 * _HEAD_ROWS] if _has_data(row[1])], known)
    return Table(name, header, width, lambda: _row_blocks(name, (r for r in rows if r[0] >= start), width), titles)


def _has_data(cells: Sequence[str]) -> bool:
    first = cells[0].strip() if cells else ""
    return bool("".join(cells).strip(" \t\x1a\xa0")) and not (first == "#" or first.startswith(("# ", "##", "```")))


def _layout(name: str, head: Sequence[Row], known: Sequence[str]) -> tuple[int, tuple[str, ...], int, list[str]]:
    """The line of the first sample, the header, the number of columns, and the titles above them."""
    if not head:
        raise InputError(f"{name} has no rows")
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in head]
    # Counted from the end, so that a tie goes to the data rather than to titles.
    width = Counter(len(cells) for _, cells in reversed(head)).most_common(1)[0][0]

    def is_title(place: int) -> bool:
        numbers = sum(map(is_number, map(str.strip, head[place][1])))
        later = [cells for _, cells in head[place + 1 : place + 4]]
        # Above a header, a row with gaps names groups of columns.
        above_header = filled[place] < max(filled) - 1 and any(_is_words(cells, max(filled) - 1) for cells in later)
        narrow = filled[place] <= max(1, width // 2) and (
            len(head[place][1]) != width or filled[place] == 1 < width - 1
        )
        comment = head[place][1][0].startswith(("#", "sep=")) and len(head[place][1]) != width
        return bool(later) and (
            comment or ((narrow or above_header) and numbers < 2 and not is_number(head[place][1][0]))
        )

    top = next(place for place in range(len(head)) if not is_title(place))
    titles = [f"line {line} is taken for a title: {' '.join(cells).strip()[:60]}" for line, cells in head[:top]]
    line, names = head[top][0], [plain(cell).lower() for cell in head[top][1]]
    if not _is_header(names, [cells for _, cells in head[top + 1 :]], known):
        return line, (), width, titles
    if any(names[width:]) or any(any(cells[len(names) :]) for _, cells in head[top + 1 : top + 2]):
        width = len(names)  # the rows that differ are then named
    if len(head) > top + 2 and _is_units(*(cells for _, cells in head[top + 1 : top + 3])):
        line = head[top + 1][0]
        titles.append(f"line {line} is taken for units: {' '.join(head[top + 1][1]).strip()[:60]}")
    return line + 1, tuple(names + [""] * width)[:width], width, titles


def _is_units(cells: list[str], below: list[str]) -> bool:
    """It has no number, words only above numbers or dates, and a gap."""
    pairs = [(cell.strip(), other.strip()) for cell, other in zip(cells, below, strict=False) if cell.strip()]
    return len(pairs) < len(cells) and all(_is_word(cell) and other and not _is_word(other) for cell, other in pairs)


def _is_word(cell: str) -> bool:
    return cell.lower() not in MISSING and style_of(pa.array([cell])) is None


def _is_words(cells: Sequence[str], count: int) -> bool:
    return not any(map(is_number, map(str.strip, cells))) and sum(_is_word(cell.strip()) for cell in cells) >= count


def _is_header(names: list[str], rows: list[list[str]], known: Sequence[str]) -> bool:
    numbers = list(filter(is_number, names))
    if any(name in (*LABEL_NAMES, *known) for name in names if name and not is_number(name)):
        return True
    if numbers:  # pandas numbers the columns that have no name
        return len(numbers) > 2 and numbers == list(map(str, range(len(numbers))))
    below = [[plain(row[place]).lower() for row in rows if place < len(row)] for place in range(len(names))]
    if any(_is_word(name) and any(map(is_number, cells[:5])) for name, cells in zip(names, below, strict=True)):
        return True
    recurs = any(name and name in cells for name, cells in zip(names, below, strict=True))
    return bool(rows) and not recurs and all(_is_word(name) for name in names if name)


def _wrong_width(name: str, line: int, count: int, width: int) -> InputError:
    return InputError(f"{name} line {line}: {count} values, expected {width} as in the other rows")


def block_of(rows: Sequence[Row], width: int) -> Block:
    columns = [pa.array([cells[place] for _, cells in rows], pa.string()) for place in range(width)]
    return Block(columns, np.array([line for line, _ in rows], int))


def _row_blocks(name: str, rows: Iterable[Row], width: int) -> Iterator[Callable[[], Block]]:
    def block(part: list[Row]) -> Block:
        for line, cells in part:
            if len(cells) < width or any(cells[width:]):
                raise _wrong_width(name, line, len(cells), width)
        return block_of(part, width)

    wanted = (row for row in rows if _has_data(row[1]) and not (row[1][0].startswith("#") and len(row[1]) != width))
    while part := list(itertools.islice(wanted, _BLOCK_ROWS)):
        yield partial(block, part)


# Delimited text


def _split(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader((line.strip(" \r\n") + "\n" for line in lines), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, cells) for cells in reader)


def _delimited(file: File, known: Sequence[str]) -> Table:
    lines = list(itertools.islice(file.text_lines(), _HEAD_ROWS))
    heads = {each: [row for row in _split(lines, each) if _has_data(row[1])] for each in _DELIMITERS}
    widths = {each: Counter(len(cells) for _, cells in reversed(head)).most_common(1) for each, head in heads.items()}
    delimiter = next((each for each, common in widths.items() if common and common[0][0] > 1), ",")
    start, header, width, titles = _layout(str(file), heads[delimiter], known)
    if delimiter == " " or any(f'{delimiter} "' in line for line in lines):  # pyarrow cannot skip such spaces

        def blocks() -> Iterable[Callable[[], Block]]:
            return _row_blocks(str(file), (r for r in _split(file.text_lines(), delimiter) if r[0] >= start), width)
    else:

        def blocks() -> Iterable[Callable[[], Block]]:
            parse = partial(_parse, str(file), delimiter, width)
            return (partial(parse, text, line) for line, text in file.text_blocks(start, spool.BLOCK_BYTES))

    return Table(str(file), header, width, blocks, titles)


def _parse(name: str, delimiter: str, width: int, text: bytes, line: int) -> Block:
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=b'"' in text, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=dict.fromkeys(names, pa.string()),
                null_values=_NULLS,
                strings_can_be_null=True,
            ),
        )
        columns = [column.combine_chunks() for column in table.columns]
        if not pc.any(pc.match_substring_regex(columns[0].fill_null(""), r"^[\s\x{1a}\x{a0}]*(#|```|$)")).as_py():
            return Block(columns, np.arange(line, line + len(table)))
    except pa.ArrowInvalid:
        pass
    # The block has blank rows, comments or rows of another width, which are told apart row by row.
    rows = ((line - 1 + number, cells) for number, cells in _split(io.StringIO(text.decode(), newline=""), delimiter))
    try:
        parts = [block() for block in _row_blocks(name, rows, width)]
    except csv.Error as error:
        raise InputError(f"{name}, after line {line}: {first_line(error)}; is a quote left open?") from None
    empty = block_of([], width)
    columns = [pa.concat_arrays(column) for column in zip(*(part.columns for part in (empty, *parts)), strict=True)]
    return Block(columns, np.concatenate([part.lines for part in (empty, *parts)]))


# Other kinds


def _parquet(file: File) -> Table:
    import pyarrow.parquet

    def blocks() -> Iterator[Callable[[], Block]]:
        with file.open() as stream:
            line = 1
            try:
                for batch in pyarrow.parquet.ParquetFile(stream, pre_buffer=False).iter_batches(use_threads=False):
                    yield partial(Block, list(map(_cells, batch.columns)), np.arange(line, line := line + len(batch)))
            except pa.ArrowException as error:
                raise InputError(f"cannot read {file}: {first_line(error)}") from None

    with file.open() as stream:
        names = pyarrow.parquet.read_schema(stream).names
    return Table(str(file), tuple(plain(name).lower() for name in names), len(names), blocks)


def _cells(column: Any) -> Any:
    if pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:  # lists, structs and bytes, which are then left out as having no values
        return pa.nulls(len(column), pa.string())


def _sheet(file: File) -> list[Row]:
    """The one with the most rows, since others are often covers and notes."""
    import python_calamine

    try:
        with file.open() as stream:
            book = python_calamine.CalamineWorkbook.from_filelike(stream)
        sheet = max(map(book.get_sheet_by_name, book.sheet_names), key=lambda sheet: sheet.height)
        rows = sheet.to_python(skip_empty_area=False)
    except python_calamine.CalamineError as error:
        raise InputError(f"cannot read {file} as a spreadsheet: {first_line(error)}") from None
    if len(book.sheet_names) > 1:
        log.info("of the %d sheets in %s, %r is read, which has the most rows", len(book.sheet_names), file, sheet.name)
    return [(line, list(map(as_cell, cells))) for line, cells in enumerate(rows, 1)]


def as_cell(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return "" if value is None else str(value).removesuffix(".0" * isinstance(value, float))
