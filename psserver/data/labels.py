"""Labels as stored become the numbers 0..n-1, in sorted order, or else values to regress on."""

import re
import unicodedata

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
    """macOS writes an accent as a character of its own."""
    return unicodedata.normalize("NFKC", text).strip()


def spelling(word: str) -> str:
    """One for words that differ by a slip of typing. Single letters differ by case too, as in handwriting."""
    if is_number(word):
        return f"{float(word.replace(',', '.')) + 0:.15g}"
    return word.casefold().rstrip(".") if word[1:] else word


def _names(labels: Array) -> tuple[list[str], Array]:
    """One spelling for each distinct label, so that 1, +1 and 1.0 are the same; and each sample's index."""
    if labels.ndim > 1:
        if labels.ndim > 2 or not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
            raise NotClasses(f"each label has shape {labels.shape[1:]} and is not one-hot; pass --task regression")
        labels = labels.argmax(axis=1)
    distinct, index = np.unique(labels, return_inverse=True)
    names = [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in distinct]
    names = [unicodedata.normalize("NFKC", name) for name in names]
    return [spelling(name) if is_number(name) else name for name in names], index


def classes_of(source: str, labels: Array) -> tuple[str, ...]:
    names = sorted(set(_names(labels)[0]))
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    words = [name for name in names if not _NUMBER.fullmatch(name)]
    if len(names) < 2:
        raise InputError(f"every sample in {source} has the label {names[0]}")
    for name in (*(n for n in numbers if not float(n).is_integer()), *{"nan", "inf", "-inf"}.intersection(words)):
        raise NotClasses(f"{source} has the label {name}, which is not a class; {_REMEDY}")
    if len(names) > max(20, len(labels) // 2):
        kind = InputError if words else NotClasses
        raise kind(f"{source} has {len(names):,} labels for {len(labels):,} samples; {_REMEDY}")
    spellings: dict[str, str] = {}
    for word in words:
        if any(unicodedata.category(character) == "Cc" for character in word):
            raise InputError(f"{source} has the label {word!r}, which holds a control character")
        if (other := spellings.setdefault(spelling(word), word)) != word:
            raise InputError(f"{source} has the labels {other!r} and {word!r}; use one spelling")
        odd = len(words) == 1 < len(numbers) or word.casefold() in SUMMARY_ROWS
        if odd and np.count_nonzero(labels == word) == 1:
            raise InputError(f"{source} has the label {word!r} once, which is hardly a class; remove or mend that row")
    return (*sorted(numbers, key=float), *words)


def ranks(labels: Array, classes: tuple[str, ...]) -> Array:
    """-1 for a label that is none of the classes."""
    names, index = _names(labels)
    rank = {spelling(name): position for position, name in enumerate(classes)}
    ranked: Array = np.array([rank.get(spelling(name), -1) for name in names], np.int32)[index]
    return ranked


def values(source: str, labels: Array) -> Array:
    """A row of float32 for each sample."""
    if labels.dtype.kind not in "biuf":
        names, index = _names(labels.reshape(-1))
        for name in (name for name in names if not _NUMBER.fullmatch(name)):
            raise InputError(f"{source} has the label {name!r}, and regression needs numbers")
        labels = np.array(list(map(float, names)))[index].reshape(labels.shape)
    with np.errstate(over="ignore"):
        rows = labels.astype(np.float32).reshape(len(labels), *(labels.shape[1:] or (1,)))
    for row in np.flatnonzero(~np.isfinite(rows).reshape(len(rows), -1).all(axis=1)):
        raise InputError(f"the label of sample {row} of {source} is NaN or Inf")
    return rows
