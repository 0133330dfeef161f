"""Turns labels as stored into the numbers 0..n-1, in sorted order, or else into values to regress on."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from psserver.errors import InputError
from psserver.tensors.layout import Array

_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
LABEL_NAMES = ("label", "labels", "target", "class")  # of a column, the surest first
SUMMARY_ROWS = ("total", "grand total", "sum", "mean", "average")
_REMEDY = "is the label's column the right one? For regression, pass --task regression"


class NotClasses(InputError):
    """The labels are numbers, and make more sense as values."""


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def plain(text: str) -> str:
    """Trims and normalises text, since macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFKC", text).strip()


def spelling(word: str) -> str:
    """Gives one spelling to words that differ by a slip of typing. Codes such as 007, and single letters, stay."""
    if is_number(word) and not re.fullmatch(r"0[0-9]+", word):
        return _value(word)
    return word.casefold().rstrip(".") if word[1:] else word


def _value(word: str) -> str:
    return (
        f"{float(word.replace(',', '.')) + 0:.15g}" if is_number(word) else {"false": "0", "true": "1"}.get(word, word)
    )


def places(words: Iterable[str], names: Sequence[str]) -> Array:
    """Finds each word among the names, or gives -1. Failing that, 7 finds 007 and 1 finds true, if only one fits."""
    exact = {spelling(name.strip()): place for place, name in enumerate(names)}
    alike = Counter(map(_value, exact))
    near = {_value(name): place for name, place in exact.items() if alike[_value(name)] == 1}
    return np.array([exact.get(word, near.get(_value(word), -1)) for word in map(spelling, words)], np.int32)


def _names(labels: Array) -> tuple[list[str], Array]:
    """Names each distinct label, with 1, +1 and 1.0 as the same, and gives each sample's index among those."""
    if labels.ndim > 1:
        if labels.ndim > 2 or not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise NotClasses(f"each label has shape {labels.shape[1:]} and is not one-hot; pass --task regression")
        labels = labels.argmax(axis=1)
    distinct, index = np.unique(labels, return_inverse=True)
    names = [plain(value.decode(errors="replace") if isinstance(value, bytes) else str(value)) for value in distinct]
    return [spelling(name) if is_number(name) else name for name in names], index


def classes_of(source: str, labels: Array) -> tuple[str, ...]:
    names = sorted(set(_names(labels)[0]))
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    if len(names) < 2:
        raise InputError(f"every sample in {source} has the label {names[0]}")
    if odd := [name for name in names if name in ("nan", "inf", "-inf") or (is_number(name) and float(name) % 1)]:
        raise NotClasses(f"{source} has the label {odd[0]}, which is not a class; {_REMEDY}")
    if len(names) > max(20, len(labels) // 2):
        kind = InputError if words else NotClasses
        raise kind(f"{source} has {len(names):,} labels for {len(labels):,} samples; {_REMEDY}")
    spellings: dict[str, str] = {}
    for word in words:
        if any(unicodedata.category(character) == "Cc" for character in word):
            raise InputError(f"{source} has the label {word!r}, which holds a control character")
        if (other := spellings.setdefault(spelling(word), word)) != word:
            raise InputError(f"{source} has the labels {other!r} and {word!r}; use one spelling")
        is_stray = len(words) == 1 < len(numbers) or word.casefold() in SUMMARY_ROWS
        if is_stray and np.count_nonzero(labels == word) == 1:
            raise InputError(f"{source} has the label {word!r} once, which is hardly a class; remove or mend that row")
    return (*sorted(numbers, key=float), *words)


def ranks(labels: Array, classes: tuple[str, ...]) -> Array:
    """Gives each label's place among the classes, or -1."""
    names, index = _names(labels)
    return places(names, classes).take(index)


def values(source: str, labels: Array) -> Array:
    """Gives a row of float32 for each sample."""
    if labels.dtype.kind not in "biuf":
        names, index = _names(labels.reshape(-1))
        if words := [name for name in names if not is_number(name)]:
            raise InputError(f"{source} has the label {words[0]!r}, and regression needs numbers")
        labels = np.array(list(map(float, names)))[index].reshape(labels.shape)
    with np.errstate(over="ignore"):
        rows = labels.astype(np.float32).reshape(len(labels), *(labels.shape[1:] or (1,)))
    if not (finite := np.isfinite(rows).reshape(len(rows), -1).all(axis=1)).all():
        raise InputError(f"the label of sample {finite.argmin()} of {source} is NaN or Inf")
    return rows
