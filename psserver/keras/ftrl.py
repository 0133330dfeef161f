"""FTRL computes each weight afresh from its linear term, so it would undo a merge unless that term follows."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from psserver.keras import variables


class LinearTerms:
    """Leaves to `model.fit`'s ways a worker that trains alone, and a first step, which drops the first weights."""

    def __init__(self, optimizers: Sequence[Any], *, has_trained: bool) -> None:
        self._optimizers = [each for each in optimizers if isinstance(each, keras.optimizers.Ftrl)]
        self._has_weights, self._is_moved, self._was_shared, self._is_behind = False, has_trained, False, False

    def note_weights(self, differ: Callable[[], bool]) -> None:
        self._is_moved |= bool(self._optimizers) and self._has_weights and differ()
        self._has_weights = True

    def note_missed_training(self) -> None:
        """Hears that the terms are another worker's or new, and so may be older than the weights."""
        self._is_behind = True

    def before_step(self, *, shared: bool) -> None:
        if self._is_behind or (self._is_moved and (shared or self._was_shared)):
            for optimizer in self._optimizers:
                _follow_weights(optimizer)
        self._is_moved, self._was_shared, self._is_behind = False, shared, False


def _follow_weights(optimizer: Any) -> None:
    """Shifts each term by what its solution lacks of the weight. Under L1, a small shift leaves a solution at 0."""
    if not (optimizer.built and (rate := float(optimizer.learning_rate))):
        return
    l1, l2 = optimizer.l1_regularization_strength, optimizer.l2_regularization_strength
    for slots in zip(optimizer._trainable_variables, optimizer._accumulators, optimizer._linears, strict=True):
        if slots[-1] is not None:
            weight, squares, linear = map(variables.view, slots)
            quadratic = (squares**-optimizer.learning_rate_power + optimizer.beta) / rate + 2 * l2
            variables.assign(slots[-1], np.asarray(np.clip(linear, -l1, l1) - weight * quadratic))
