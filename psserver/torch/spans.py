"""Cuts a framework's training where it needs the merged model. Each piece is one epoch for the ps."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple


class Span(NamedTuple):
    """The batches of one piece."""

    loader: Any
    first: int = 0  # batch
    stop: int | None = None  # None is the loader's end
    group: int = 1  # the batches that one update accumulates, which one copy must have
    own_data: bool = False


def cut(first: int, stop: int, every: Sequence[int], in_epochs: Sequence[int] = ()) -> list[range]:
    """Splits updates at the multiples of `every`, of which the first is an epoch. `in_epochs` count anew in each."""
    ends = {end for each in every if each for end in range(first - first % each, stop, each)}
    for each, epoch in itertools.product(in_epochs, range(first - first % every[0], stop, every[0])):
        ends.update(range(epoch, epoch + every[0], each))
    return list(
        itertools.starmap(range, itertools.pairwise([first, *sorted(e for e in ends if first < e < stop), stop]))
    )
