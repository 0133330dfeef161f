"""Which column of a table is the label, where `--label-column` does not say."""

import logging
import re
from typing import NamedTuple

import numpy as np

from psserver.config.job import Job
from psserver.config.models import is_code
from psserver.data.labels import LABEL_NAMES
from psserver.data.tables.scan import Scan
from psserver.data.tables.sources import Table
from psserver.errors import InputError

log = logging.getLogger(__name__)

_LIKELY_NAMES = ("outcome", "y", "response")  # which features have too
_FEW = 20  # values, with which whole numbers look like classes
_FEW_COUNTS = 3  # columns of whole numbers
_SAMPLED = 20_000


def named(table: Table, given: str, flag: str = "--label-column") -> int:
    header, name = table.header, given.strip().lower()
    if header.count(name) == 1:
        return header.index(name)
    if re.fullmatch(r"-?[0-9]+", name) and -table.width <= int(name) < table.width:
        return int(name) % table.width
    known = f"one of {', '.join(header[:8])}, or " if header else ""
    raise InputError(f"{table.name} has no single column {given!r} for {flag}; expected {known}0 to {table.width - 1}")


def title(table: Table, place: int) -> str:
    return repr(table.header[place]) if table.header and table.header[place] else f"column {place}"


class _Look(NamedTuple):
    distinct: int
    is_text: bool
    is_complete: bool
    can_be_classes: bool
    is_lopsided: bool  # nearly all of one value, as a border pixel is

    @property
    def has_few_classes(self) -> bool:
        return self.can_be_classes and (self.is_text or (self.distinct <= _FEW and not self.is_lopsided))


def _look(scan: Scan, place: int) -> _Look:
    found, sample = scan.columns[place], scan.column(place, slice(None, None, max(1, len(scan) // _SAMPLED)))
    values, counts = np.unique(sample[~np.isnan(sample)], return_counts=True)
    discrete = found.kind != "date" and np.array_equal(values, np.rint(values)) and not found.missing
    classes = discrete and 2 <= len(values) <= max(_FEW, len(sample) // 2)
    return _Look(len(values), not found.styles, not found.missing, classes, counts.max(initial=0) > 0.95 * len(sample))


def choose(table: Table, scan: Scan, places: list[int], job: Job) -> int:
    """Among `places`. A label stands first or last, unless its name says otherwise."""
    regression = job.task == "regression"
    names = {table.header[place]: place for place in reversed(places)} if table.header else {}
    if table.header and table.header[places[0]] in LABEL_NAMES:
        return places[0]
    for name in (name for name in LABEL_NAMES if name in names):
        return names[name]
    looks = {place: _look(scan, place) for place in places}
    for place in (names[name] for name in _LIKELY_NAMES if name in names):
        if (regression and place == places[-1]) or looks[place].has_few_classes:
            return place
    chosen, others = (
        _for_regression(scan, looks)
        if regression
        else _for_classes(looks, has_header=bool(table.header), may_regress=job.task is None and is_code(job.model))
    )
    listed = ", ".join(title(table, place) for place in others[:12]) + ", ..." * (len(others) > 12)
    if chosen is None:
        raise InputError(f"{table.name}: the label could be {listed or 'no column'}; name it with --label-column")
    if others:
        log.warning(
            "warning: %s is taken for the label; if it is %s, give --label-column", title(table, chosen), listed
        )
    return chosen


Choice = tuple[int | None, list[int]]  # and the other candidates


def _for_regression(scan: Scan, looks: dict[int, _Look]) -> Choice:
    numbers = [place for place, look in looks.items() if scan.columns[place].kind == "number" and look.is_complete]
    if len(numbers) == 1:
        return numbers[0], []
    if len(numbers) < len(looks):
        return None, numbers
    first, last = numbers[0], numbers[-1]
    return (
        (None, [first, last]) if looks[first].has_few_classes and not looks[last].has_few_classes else (first, [last])
    )


def _for_classes(looks: dict[int, _Look], *, has_header: bool, may_regress: bool) -> Choice:
    first, *inner, last = looks
    candidates = [place for place, look in looks.items() if look.has_few_classes]
    if any(look.is_text or not look.is_complete for place, look in looks.items() if place != first):
        counts = [place for place, look in looks.items() if look.can_be_classes and not look.is_text]
        if has_header and len(counts) > _FEW_COUNTS and all(looks[place].distinct > 2 for place in candidates):
            return None, sorted({*candidates, *counts})  # as likely a regression on one of them
        if len(candidates) == 1:
            return candidates[0], []
        stands_last = last in candidates and first not in candidates
        is_only_text = [place for place, look in looks.items() if look.is_text] == [last]
        if (stands_last and not has_header) or (last in candidates and is_only_text):
            return last, []
        return None, candidates
    # A table of numbers, whose label is first unless its last column stands out from the others.
    like_the_others = sum(looks[place].distinct <= _FEW for place in inner) > len(inner) / 2
    if last not in candidates or (like_the_others and looks[first].can_be_classes):
        return first, []
    if not looks[first].can_be_classes:
        return (first, [last]) if may_regress else (last, [])
    return (
        (first, [last])
        if looks[first].is_text or looks[first].distinct <= looks[last].distinct
        else (None, [first, last])
    )
