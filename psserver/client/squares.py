"""Averages the second moments of Adam and its kin among copies that each have their own data.

A copy that lacks a class has small, steady gradients against it. Its own moments would make those into full steps.
"""

from concurrent.futures import Future

import numpy as np

from psserver.client import slots
from psserver.client.replica import HasSquares
from psserver.client.session import Session
from psserver.store.attachments import SQUARES
from psserver.tensors.layout import Array

_LONGEST_GAP = 200  # steps, in which Adam forgets a fifth
_LEVELS, _ONE = 3, 200  # of a byte: for each doubling, and that of 1


class SharedSquares:
    """It takes three rounds, and never waits: to leave this copy's with the ps, to fetch the others', and to mix."""

    def __init__(self, session: Session, replica: HasSquares) -> None:
        self._session, self._replica = session, replica
        self._steps, self._due = 0, 1
        self._is_sent = False
        self._others: Future[list[Array | None]] | None = None

    def after_round(self, steps: int, owner: int, owners: int) -> None:
        session, self._steps = self._session, self._steps + steps
        if self._others is not None and self._others.done():
            self._mix([each for each in self._others.result() if each is not None])
            self._others = None
        if self._is_sent:
            names = [f"{SQUARES} {other}" for other in range(owners) if other != owner]
            self._others = session.in_background(lambda: [slots.fetch(session, name=name) for name in names])
            self._is_sent = False
        elif self._steps >= self._due and self._others is None and len(own := self._replica.squares()):
            session.in_background(lambda: slots.attach(session, f"{SQUARES} {owner}", _encoded(own)))
            self._is_sent, self._due = True, self._steps + min(self._steps, _LONGEST_GAP)

    def _mix(self, others: list[Array]) -> None:
        total = self._replica.squares()
        if others := [each for each in others if len(each) == len(total)]:
            values = np.exp2((np.arange(256, dtype=np.float32) - _ONE) / _LEVELS)
            for each in others:
                total += values[each]
            self._replica.load_squares(total / (1 + len(others)))


@np.errstate(all="ignore")
def _encoded(squares: Array) -> Array:
    return np.asarray(np.nan_to_num(np.rint(_LEVELS * np.log2(squares) + _ONE).clip(0, 255)), np.uint8)
