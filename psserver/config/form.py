"""How the training data was laid out, so that test data and `psctl predict` files are read the same way."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Form:
    shape: tuple[int, ...]  # of one sample
    columns: tuple[str, ...] = ()  # a table's header, with its label
    label_column: int = 0
    first_index: int = 1  # of a LIBSVM file

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Form":
        return cls(tuple(plain["shape"]), tuple(plain["columns"]), plain["label_column"], plain["first_index"])


def fits(shape: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
    """Whether reshaping keeps each value's meaning: the shapes differ only by ones, or one is flat."""
    given, needed = ([size for size in s if size != 1] for s in (shape, wanted))
    return given == needed or (min(len(given), len(needed)) == 1 and math.prod(given) == math.prod(needed))
