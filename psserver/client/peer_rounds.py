"""The driver's preset for a script that owns its loop and its data, and shares a plain store with other copies."""

from collections.abc import Callable

import numpy as np

import idl
from psserver.client.driver import Driver, Merged
from psserver.client.outgoing import Outgoing
from psserver.client.peers import Peers
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.client.snapshot import Snapshot
from psserver.client.squares import SharedSquares
from psserver.tensors.layout import Array

_MOMENTUM = 0.5  # of copies that keep level; more overshoots, as their optimizers keep their own


class PeerRounds(Driver):
    def __init__(self, session: Session, replica: Replica, peers: Peers, steps: int, planned: int) -> None:
        """A round has so many `steps`. `planned` counts this copy's rounds, and is 0 if that is unknown."""
        super().__init__(session, replica)
        self._peers, self._steps, self._planned = peers, steps, planned
        self._copies, self._place = peers.copies or 1, peers.place_of(session.name)
        self._is_mean = peers.copies is not None
        self._squares, self._velocity = SharedSquares(session, replica), dict[int, Array]()
        self.samples = 0  # that the caller has counted since the last delta

    def ends_round(self, steps: int) -> bool:
        return self._since.count + steps >= self._steps

    def _round_is_over(self) -> bool:
        return self.ends_round(0)

    def _must_wait(self) -> bool:
        """Has level copies wait, since one with data of its own would drift from weights that lack the rest."""
        return self._copies > 1 or self._round_is_over()

    def _with_work(self, outgoing: Outgoing) -> Outgoing:
        samples, self.samples = self.samples or outgoing.steps, 0
        # Deltas made side by side overshoot if summed and crawl if averaged. Those that pull apart must be averaged.
        return outgoing._replace(samples=samples, scale=self._peers.active ** (-1 if self._is_mean else -0.5))

    def _transfer(self, outgoing: Outgoing, on_sent: Callable[[], None]) -> tuple[idl.Receipt, Snapshot | None]:
        """Goes on from the ps's weights also after a refusal, which drops just that delta."""
        receipt = self._session.upload(self._with_momentum(outgoing))
        on_sent()
        self._peers.keep_pace(self._session.name, self._planned)
        return receipt, self._session.download()

    def _with_momentum(self, outgoing: Outgoing) -> Outgoing:
        """Adds block momentum. That is linear, so each copy keeps the velocity of its own deltas."""
        arrays = dict(outgoing.arrays)
        for position in self._layout.trainable if self._copies > 1 and self._peers.active > 1 else ():
            self._velocity[position] = _MOMENTUM * self._velocity.get(position, 0.0) + arrays[position]
            arrays[position] = np.asarray(arrays[position] + _MOMENTUM * self._velocity[position])
        return outgoing._replace(arrays=arrays)

    def _adopt(self, merged: Merged) -> bool:
        super()._adopt(merged)
        if self._copies > 1:
            self._squares.after_round(self._steps, self._place, self._copies)
        return True
