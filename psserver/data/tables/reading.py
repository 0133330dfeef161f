"""Reads a job's table as samples, and other tables and rows as that one was read."""

import dataclasses
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from psserver.config.input_schema import Column, InputSchema
from psserver.config.job import TABLE_FLAGS, Job, option
from psserver.config.models import is_code
from psserver.data import dataset, labels
from psserver.data.files import File
from psserver.data.samples import Samples
from psserver.data.tables import label, preparation, sources
from psserver.data.tables.columns import MOST_WORDS
from psserver.data.tables.scan import Scan
from psserver.data.tables.sources import Table
from psserver.errors import InputError
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)


def fit(train: Sequence[File], test: Sequence[File], job: Job) -> Samples:
    """Reads a new job's table: chooses its label, and fits its preparation on the rows that are not held out."""
    names = {flag: [name for name in (getattr(job, flag) or "").split(",") if name.strip()] for flag in TABLE_FLAGS}
    names["label_column"] = [job.label_column] if job.label_column else []
    tables = sources.of_files(train, [name.strip().lower() for own in names.values() for name in own], is_new=True)
    for name, note in ((table.name, note) for table in tables for note in table.notes):
        log.info("%s %s", name, note)
    first, everything = tables[0], range(tables[0].width)
    given, dropped, codes = (
        [p for name in names[flag] for p in first.named(name, option(flag))] for flag in TABLE_FLAGS
    )
    if len(given) > 1:
        raise InputError(f"{first.name} has a list of {len(given)} values in {job.label_column!r}, expected one label")
    parts = [(table, _places(table, first.header, everything, first.width)) for table in tables]
    scan = Scan(parts, {place: Column(place, "category", categories=("na",)) for place in codes})
    left_out = dict.fromkeys(dropped, "--drop-columns")
    named = given or [place for place, name in enumerate(first.header) if name in labels.LABEL_NAMES]
    for place in (place for place in everything if place not in (*named, *dropped, *codes)):
        why = preparation.why_left_out(scan, place, first.header[place] if first.header else None)
        if why is not None and (first.width - len(left_out) > 2 or scan.missing[place] == len(scan)):
            left_out[place] = why
    if len(places := [place for place in everything if place not in left_out or place in given]) < 2:
        raise InputError(
            f"{first.name} needs a label and features, with commas, semicolons, tabs or spaces between them"
        )
    for place in (place for place in places[1:] if not named):  # now, or it would pass for a column of classes
        preparation.check(scan, place, _title(first, place))
    own = given[0] if given else label.choose(first, scan, places, job)
    y, words = _labels(scan, own), scan.columns[own].words
    literal = [labels.spelling(word) for word in words if re.fullmatch("0[0-9]+|NA|Na", word)]
    schema = InputSchema((), first.header, own, width=first.width, literal_labels=tuple(literal))
    has_test = job.test_data or (test and have_labels(test, schema))
    rows = slice(None) if has_test else dataset.held_out(len(scan), job.seed)[0]
    columns = []
    for place in (place for place in places if place != own):
        preparation.check(scan, place, _title(first, place))
        if column := preparation.fit(scan, place, rows, centres=not is_code(job.model), is_wanted=place in codes):
            columns.append(column)
        else:
            left_out[place] = "text that is nearly all different"
    if not columns:
        raise InputError(f"{first.name} has no column to learn from beside its label, {first.title(own)}")
    x = preparation.features(scan, columns, [column.position for column in columns])
    schema = dataclasses.replace(schema, shape=x.shape[1:], features=tuple(columns))
    for line in _understood(first, schema, left_out):
        log.info("%s", line)
    return Samples(x.held(), y, schema=schema)


def _title(table: Table, place: int) -> str:
    return f"column {table.title(place).removeprefix('column ')}"


def _understood(table: Table, schema: InputSchema, left_out: Mapping[int, str]) -> Iterator[str]:
    has_na = "na" in schema.literal_labels
    yield f"the label is {table.title(schema.label_column)}{', in which NA is a class' * has_na}"
    kinds = []
    for kind in ("number", "category", "date"):
        if own := [column for column in schema.features if column.kind == kind]:
            names = [table.title(c.position) + f" ({len(c.categories)})" * (kind == "category") for c in own[:12]]
            kinds.append(f"{len(own):,} of kind {kind}: {', '.join(names)}{', ...' * (len(own) > 12)}")
    yield f"{len(schema.features):,} feature column(s); {'; '.join(kinds)}"
    for flag, what in (("marks_missing", "missing values"), ("marks_open", "open dates, such as 9999-12-31,")):
        if marked := [column.position for column in schema.features if getattr(column, flag)]:
            yield f"{what} become the median, and are marked, in {table.titles(marked)}"
    if left_out:
        yield "left out: " + ", ".join(f"{table.title(place)} ({why})" for place, why in sorted(left_out.items())[:40])


def _labels(scan: Scan, place: int) -> Array:
    words, values = scan.columns[place].words, scan.column(place)
    if len(words) >= MOST_WORDS:
        raise InputError(f"{scan.where(0)}: the label has over {MOST_WORDS:,} different words; is it the right column?")
    for other, column in enumerate(scan.columns):  # a spreadsheet's last row
        last, code = next(reversed(column.words.items()), ("", 0))
        if last.casefold() in labels.SUMMARY_ROWS and np.argmax(scan.column(other) == code) == len(scan) - 1:
            raise InputError(f"{scan.where(len(scan) - 1)} has {last!r} once, so it is a summary; remove that row")
    if scan.missing[place]:
        remedy = "fill it in, remove the row, or rename a class that is spelt like a gap"
        raise InputError(f"{scan.where(np.argmax(np.isnan(values)))}: the label is missing; {remedy}")
    if not words:
        preparation.check(scan, place, "the label", "number")
    return np.array(list(words))[values.astype(int)] if words else values


def _places(table: Table, header: Sequence[str], wanted: Sequence[int], width: int, absent: int = -1) -> list[int]:
    """Finds the wanted columns, by name where both tables have a header. The one at `absent` may be so."""
    if table.header and header and table.header != tuple(header):
        for name in (header[place] for place in wanted):
            if table.header.count(name) != 1 or header.count(name) != 1:
                raise InputError(f"{table.name} has no single column {name!r}, which the training data has")
        return [table.header.index(header[place]) for place in wanted]
    if table.width == width or (absent >= 0 and table.width == width - 1):
        return [place - (place > absent and table.width < width) for place in wanted]
    if absent >= 0 and table.width == len(wanted):
        return list(range(len(wanted)))
    raise InputError(f"{table.name} has {table.width} columns, expected {width} as in the training data")


def have_labels(files: Sequence[File], schema: InputSchema) -> bool:
    name = schema.columns and schema.columns[schema.label_column]
    tables = sources.of_files(files, schema.columns)
    return all(name in t.header if t.header and schema.columns else t.width != schema.table_width - 1 for t in tables)


def _read_like(tables: Sequence[Table], schema: InputSchema, *, labelled: bool) -> tuple[Any, Scan]:
    """Returns the features, and the scan, whose last column is the label if that is wanted."""
    columns, literal = schema.table_columns, schema.literal_labels
    own = Column(schema.label_column, "category" if literal else "number", categories=literal)
    wanted, absent = [*columns, *[own] * labelled], -1 if labelled else own.position
    parts = [(t, _places(t, schema.columns, [c.position for c in wanted], schema.table_width, absent)) for t in tables]
    scan = Scan(parts, dict(enumerate(wanted)))
    for place, column in enumerate(columns):
        preparation.check(scan, place, _title(tables[0], parts[0][1][place]), column.kind)
        if scan.missing[place] and not schema.features:
            row = np.argmax(np.isnan(scan.column(place)))
            raise InputError(f"{scan.where(row)}: a value is missing, and this job has no way to fill it in")
    return preparation.features(scan, columns, range(len(columns))).held(), scan


def read(files: Sequence[File], schema: InputSchema) -> Samples:
    x, scan = _read_like(sources.of_files(files, schema.columns), schema, labelled=True)
    return Samples(x, _labels(scan, len(scan.columns) - 1))


def inputs(file: File, schema: InputSchema) -> Any:
    """Reads a file's features. A label column may be there or not."""
    return _read_like(sources.of_files([file], schema.columns), schema, labelled=False)[0]


def of_columns(columns: Sequence[Array] | Array, header: tuple[str, ...], schema: InputSchema) -> Array:
    """Prepares a caller's columns, which without a header stand in the training table's order."""

    def block() -> sources.Block:
        texts = [pa.array(map(sources.as_cell, column.tolist()), pa.string()) for column in columns]
        return sources.Block(texts, 1 + np.arange(len(texts[0])))

    table = Table("the input", header, len(columns), lambda: [block])
    return np.asarray(_read_like([table], schema, labelled=False)[0][:])
