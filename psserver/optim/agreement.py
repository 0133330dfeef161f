"""Chooses each tensor's momentum in a merge, by how far the workers' deltas agree.

Momentum makes up for the noise that the mean has cancelled. Where every worker made the same correction it only
overshoots, and a GAN falls apart. AdaScale's gain (Johnson and others, 2020) tells the two apart. It would also slow
a steady descent, in which the workers agree because none has arrived. So the momentum stays whole while the rounds
turn little more than their noise explains. A GAN's turn far more.

A codec's rounding would pass for such noise, so it is taken out of every square.
"""

from collections.abc import Collection, Mapping

import numpy as np

from psserver.tensors.layout import Array

_MEMORY = 0.7  # of the sums, from one round to the next
_TURNS = (2, 4)  # times what noise explains: up to which the momentum is whole, and from which it is the gain's
_STRAIGHT = (0.995, 0.999)  # cosines between a round and the velocity
_LEAST_NOISE = 0.005
_TINY = 1e-300


class Agreement:
    """It compares directions and not lengths, since a slow worker's delta is shorter without being any different."""

    def __init__(self, tensors: int) -> None:
        self._round: list[Array] = []  # the squares of each weighted delta in the open round
        # Squares by tensor: of the deltas' sum, and what that would be if they were parallel, or unrelated.
        self._squares = np.zeros((3, tensors))
        self._dot = self._norms = 0.0  # between a round and the velocity
        self._rounding = np.zeros(tensors)  # its part of the square of the open round's sum
        self._velocity_rounding = np.zeros(tensors)
        self._jumped: set[int] = set()

    def add_delta(self, squares: Array, rounding: Array) -> None:
        """Counts a delta by its tensors' sums of squares after weighting, and by the part of them that is rounding."""
        self._round.append(squares - (rounding := np.nan_to_num(rounding, posinf=0, neginf=0)))
        self._rounding += rounding

    def end_round(self, momenta: Array) -> None:
        self._velocity_rounding = momenta**2 * self._velocity_rounding + self._rounding
        self._round, self._jumped, self._rounding = [], set(), np.zeros_like(self._rounding)

    def note_jump(self, position: int, new: Array, old: Array, velocity: Array) -> None:
        """Has the next merge drop a velocity whose weights were replaced by others far from them."""
        if np.linalg.norm(new - old) > np.linalg.norm(velocity):
            self._jumped.add(position)

    @np.errstate(all="ignore")
    def momenta(
        self,
        most: float,
        ceiling: float,
        sums: Mapping[int, Array],
        velocity: Mapping[int, Array],
        sparse: Collection[int] = (),
    ) -> list[float]:
        """Gives each tensor's momentum, from the weighted sums of the open round's deltas.

        Only rounds that do not turn at all may have more than `most`, and the `sparse` tensors, of which
        each worker moves rows of its own: the mean has shortened those steps, and cancelled nothing.
        """
        squares, dots, speeds = np.zeros((3, self._squares.shape[1]))
        for position, total in sums.items():
            own = velocity[position]
            squares[position], dots[position], speeds[position] = np.vdot(total, total), np.vdot(total, own), own @ own
        squares, speeds = (squares - self._rounding).clip(0), (speeds - self._velocity_rounding).clip(0)
        if len(self._round) > 1:  # one alone agrees with itself
            new = squares, np.sqrt(self._round).sum(0) ** 2, np.sum(self._round, 0)
            self._squares = _MEMORY * self._squares + np.nan_to_num(new, posinf=0)
        if np.isfinite(norms := np.sqrt(squares * speeds).sum()):
            self._dot, self._norms = _MEMORY * self._dot + dots.sum(), _MEMORY * self._norms + norms
        actual, parallel, _ = self._squares
        most = float(np.interp(self._dot / (self._norms + _TINY), _STRAIGHT, (most, ceiling)))
        # A tensor that has no values on this shard gets the figure of all together.
        cancelled = np.where(parallel > 0, 1 - actual / parallel, (parallel - actual).sum() / (parallel.sum() + _TINY))
        momenta = np.maximum(cancelled.clip(0, most), most * np.interp(self._turn(), _TURNS, (1, 0)))
        momenta[list(sparse)] = np.maximum(momenta, cancelled.clip(0, ceiling))[list(sparse)]
        momenta[list(self._jumped)] = 0
        return list(map(float, momenta))

    def _turn(self) -> float:
        """Divides the part of a round that leaves the velocity's direction by the part that is noise."""
        if not self._norms:  # there is no velocity yet, or this shard has no values
            return 0.0
        actual, parallel, unrelated = self._squares.sum(1) + _TINY
        noise = max(0, parallel / actual - 1) / max(parallel / unrelated - 1, _LEAST_NOISE)
        return float((1 - max(0, self._dot / self._norms) ** 2) / (noise + _LEAST_NOISE))
