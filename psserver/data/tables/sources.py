"""Opens a CSV, Parquet or .xlsx file as a header and blocks of columns. The libraries do the parsing."""

import contextlib
import csv
import datetime
import io
import itertools
import re
import urllib.parse
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
import python_calamine

from psserver.data.files import File, reading
from psserver.data.labels import LABEL_NAMES, is_number, plain
from psserver.data.tables.cells import MISSING, is_value
from psserver.errors import InputError
from psserver.tensors.layout import Array

Row = tuple[int, list[str]]  # with its line number

_DELIMITERS = "\t;|,"  # a comma may be a decimal one, so it loses a tie
_HEAD_ROWS = 50
_NULLS = ["", "N/A", "NaN", "nan", "NULL", "null", "?"]


class Block(NamedTuple):
    columns: list[Any]  # of text, or of numbers where the file types them
    lines: Array


class Table(NamedTuple):
    name: str
    header: tuple[str, ...]  # in lower case; empty if there is none
    width: int
    blocks: Callable[[], Iterable[Callable[[], Block]]]  # any thread may then parse one
    notes: Sequence[str] = ()  # on what is not read as data

    def title(self, place: int) -> str:
        return repr(self.header[place]) if self.header and self.header[place] else f"column {place}"

    def titles(self, places: Sequence[int]) -> str:
        return ", ".join(map(self.title, places[:12])) + ", ..." * (len(places) > 12)

    def named(self, given: str, flag: str) -> list[int]:
        """Finds the column that a flag gives by name or by index. A list stands for all of its elements."""
        name, stems = given.strip().lower(), [re.sub(r"\[\d+]$", "", each) for each in self.header]
        if self.header.count(name) == 1 or f"{name}[0]" in self.header:
            return [place for place, each in enumerate(self.header) if name in (each, stems[place])]
        if re.fullmatch(r"-?[0-9]+", name) and -self.width <= int(name) < self.width:
            return [int(name) % self.width]
        known = f"one of {', '.join(self.header[:8])}, or " if self.header else ""
        raise InputError(f"{self.name} has no single column {given!r} for {flag}; give {known}0 to {self.width - 1}")


def of_files(files: Sequence[File], known: Sequence[str], *, is_new: bool = False) -> list[Table]:
    """Opens the parts of one table. A first row with any `known` name in it is a header.

    Folders named KEY=VALUE add a column if the key is known or, in a new table, if the values differ.
    """
    folders = [dict(part.split("=", 1) for part in file.path.parent.parts if "=" in part) for file in files]
    keys = [k for k, v in folders[0].items() if k.lower() in known or (is_new and any(f.get(k) != v for f in folders))]
    parts = [(_opened(file, known), own) for file, own in zip(files, folders, strict=True)]
    for key in keys:
        parts = [(_with_column(table, key.lower(), own.get(key, "")), own) for table, own in parts if table.width]
    if not any(table.width for table, _ in parts):  # Spark writes Parquet files without rows among the others
        raise InputError(f"{files[0]} has no rows")
    return [table for table, _ in parts if table.width]


def _opened(file: File, known: Sequence[str]) -> Table:
    with reading(file, pa.ArrowException, csv.Error, python_calamine.CalamineError):
        return {b"PAR1": _parquet, b"PK\3\4": _workbook}.get(file.read(4), _delimited)(file, known)


def _with_column(table: Table, name: str, quoted: str) -> Table:
    def block(parse: Callable[[], Block]) -> Block:
        columns, lines = parse()
        value = urllib.parse.unquote(quoted).removeprefix("__HIVE_DEFAULT_PARTITION__")
        return Block([*columns, pa.repeat(value, len(lines))], lines)

    header, blocks = (*(table.header or map(str, range(table.width))), name), table.blocks
    wider = table._replace(header=header, width=len(header), blocks=lambda: (partial(block, b) for b in blocks()))
    return table if name in table.header else wider


def _has_data(cells: Sequence[str]) -> bool:
    first = cells[0].strip() if cells else ""
    return bool("".join(cells).strip(" \t\x1a\xa0")) and not (first == "#" or first.startswith(("# ", "##", "```")))


def _head(rows: Iterable[Row], count: int) -> list[Row]:
    return [row for row in itertools.islice(rows, count) if _has_data(row[1])]


def _layout(name: str, head: Sequence[Row], known: Sequence[str]) -> tuple[int, tuple[str, ...], int, list[str]]:
    """Finds the line of the first sample, the header, the number of columns, and the titles above them."""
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
    """Whether a row has no number, words only above numbers or dates, and a gap."""
    pairs = [(cell.strip(), other.strip()) for cell, other in zip(cells, below, strict=False) if cell.strip()]
    return len(pairs) < len(cells) and all(_is_word(cell) and other and not _is_word(other) for cell, other in pairs)


def _is_word(cell: str) -> bool:
    return cell.strip().lower() not in MISSING and not is_value(cell.strip())


def _is_words(cells: Sequence[str], count: int) -> bool:
    return not any(map(is_number, map(str.strip, cells))) and sum(map(_is_word, cells)) >= count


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


def _checked_block(name: str, rows: Iterable[Row], width: int) -> Block:
    """Passes over blank rows and comments, and refuses rows of another width."""
    wanted = [row for row in rows if _has_data(row[1]) and not (row[1][0].startswith("#") and len(row[1]) != width)]
    for line, cells in wanted:
        if len(cells) < width or any(cells[width:]):
            raise InputError(f"{name} line {line}: {len(cells)} values, expected {width} as in the other rows")
    columns = [pa.array([cells[place] for _, cells in wanted], pa.string()) for place in range(width)]
    return Block(columns, np.array([line for line, _ in wanted], int))


def _split(text: bytes, delimiter: str, first_line: int = 1, *, strict: bool = False) -> Iterator[Row]:
    lines = (line.strip(" \r\n") + "\n" for line in io.TextIOWrapper(io.BytesIO(text), "utf-8", newline=""))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    return ((first_line - 1 + reader.line_num, cells) for cells in reader)


def _delimited(file: File, known: Sequence[str]) -> Table:
    text = b"".join(block for _, block in itertools.islice(file.text_blocks(1, 0), 1))
    heads = {each: _head(_split(text, each), _HEAD_ROWS) for each in _DELIMITERS + " "}

    def agreeing(delimiter: str) -> int:
        widths = Counter(len(cells) for _, cells in reversed(heads[delimiter])).most_common(1)
        return sum(rows for width, rows in widths if width > 1)

    delimiter = max(_DELIMITERS, key=agreeing) if any(map(agreeing, _DELIMITERS)) else " " if agreeing(" ") else ","
    start, header, width, notes = _layout(str(file), heads[delimiter], known)
    parse, small = partial(_parse, str(file), delimiter, width), width < 100  # a scan often starts again after one
    return Table(
        str(file), header, width, lambda: (partial(parse, *each) for each in file.text_blocks(start, small)), notes
    )


def _parse(name: str, delimiter: str, width: int, line: int, text: bytes) -> Block:
    as_text, has_quotes = dict.fromkeys(map(str, range(width)), pa.string()), b'"' in text
    block = None
    with contextlib.suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(text),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(text) + 1, column_names=list(as_text)),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=has_quotes, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=as_text, null_values=_NULLS, strings_can_be_null=True, check_utf8=False
            ),
        )
        columns = table.combine_chunks().to_batches()[0].columns
        low, high = pc.min_max(firsts := columns[0].fill_null("")).as_py().values()
        may_be_odd = low < "$" or high >= "`"  # which spares most blocks the regex
        odd = may_be_odd and pc.any(pc.match_substring_regex(firsts, r"^[\s\x{1a}\x{a0}]*(#|```|$)")).as_py()
        if not (odd or delimiter == " " or (has_quotes and f'{delimiter} "'.encode() in text)):
            block = Block(columns, np.arange(line, line + len(table)))
    with reading(f"{name} after line {line}, where a quote may be left open", csv.Error):
        # Blank rows, comments, rows of another width and spaces that pyarrow cannot skip are told apart row by row.
        block = block or _checked_block(name, _split(text, delimiter, line), width)
        if has_quotes and any(b"\n" in c.buffers()[2].to_pybytes() for c in block.columns):
            deque(_split(text, delimiter, strict=True), 0)  # a stray quote would make one cell of many rows
    return block


def _parquet(file: File, known: Sequence[str]) -> Table:
    def batches() -> Iterator[Any]:
        with file.open(seekable=True) as stream, reading(file, pa.ArrowException):
            yield from pyarrow.parquet.ParquetFile(stream, pre_buffer=False).iter_batches(use_threads=False)

    def blocks() -> Iterator[Callable[[], Block]]:
        line = 1
        for batch in batches():
            if list(columns := _flattened(batch.schema.names, batch.columns)) != list(first):
                raise InputError(f"{file} has lists of another length after row {line}; give each column one length")
            yield partial(Block, list(columns.values()), np.arange(line, line := line + len(batch)))

    head = next(batches(), pa.record_batch({}))
    first = _flattened(head.schema.names, head.columns)
    return Table(str(file), tuple(plain(name).lower() for name in first), len(first), blocks)


def _flattened(names: Iterable[str], columns: Iterable[Any]) -> dict[str, Any]:
    """Gives a column for each field of a struct, and for each element of lists that have one length."""
    flat: dict[str, Any] = {}
    for name, column in zip(names, columns, strict=True):
        kind = column.type
        if pa.types.is_struct(kind):
            flat |= _flattened((f"{name}.{field.name}" for field in kind), column.flatten())
        elif "list" in type(kind).__name__.lower() and len(sizes := column.value_lengths().drop_null().unique()) == 1:
            places = range(sizes[0].as_py())
            flat |= _flattened((f"{name}[{at}]" for at in places), (pc.list_element(column, at) for at in places))
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            flat[name] = column
        else:
            try:
                flat[name] = column.cast(pa.string())
            except pa.ArrowException:  # bytes, and lists of several lengths
                flat[name] = pa.nulls(len(column), pa.string())
    return flat


def _workbook(file: File, known: Sequence[str]) -> Table:
    """Reads the visible sheet with the most rows, since others are often covers and notes."""
    book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(file.read()))
    visible = [s.name for s in book.sheets_metadata if s.visible == python_calamine.SheetVisibleEnum.Visible]
    sheet = max(map(book.get_sheet_by_name, visible or book.sheet_names), key=lambda sheet: sheet.height)
    rows = [(line, list(map(as_cell, cells))) for line, cells in enumerate(sheet.to_python(skip_empty_area=False), 1)]
    start, header, width, notes = _layout(str(file), _head(rows, 4 * _HEAD_ROWS), known)
    notes += [f"sheet {sheet.name!r} is read, as the visible one with the most rows"] * (len(book.sheet_names) > 1)
    block = _checked_block(str(file), rows[start - 1 :], width)
    return Table(str(file), header, width, lambda: [lambda: block], notes)


def as_cell(value: object) -> str:
    """Writes a typed value as text. 1.234 gets a further zero, so that it cannot pass for thousands."""
    value = value.total_seconds() / 3600 if isinstance(value, datetime.timedelta) else value
    if isinstance(value, float):
        return (text := str(value)).removesuffix(".0") + "0" * (text[-4:-3] == ".")
    return value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)
