"""A running mean and deviation of a duration, which passes over one pause but follows a new pace."""

import math

_MEMORY = 20  # observations
_SETTLED = 4
_OUTLIERS_IN_A_NEW_PACE = 2


class Estimate:
    def __init__(self) -> None:
        self.count = 0
        self.mean = 0.0
        self._variance = 0.0
        self._outliers: list[float] = []

    @property
    def deviation(self) -> float:
        # A few observations understate the spread, so begin from a wide guess that fades.
        guess = 0.2 * self.mean / max(1, self.count)
        return math.sqrt(self._variance + guess * guess)

    def observe(self, seconds: float) -> None:
        if not 0 <= seconds < 1e9:  # NaN too: the figure may be a peer's
            return
        error = seconds - self.mean
        if not self._is_outlier(error):
            self._outliers.clear()
            self._add(seconds)
            return
        if self._outliers and (self._outliers[-1] > self.mean) != (error > 0):
            self._add(self._outliers.pop())  # wild both ways is spread, not a new pace
        self._outliers.append(seconds)
        if len(self._outliers) == _OUTLIERS_IN_A_NEW_PACE:
            self.count = 0
            while self._outliers:
                self._add(self._outliers.pop(0))

    def _is_outlier(self, error: float) -> bool:
        return self.count >= _SETTLED and abs(error) > max(4 * self.deviation, 0.25 * self.mean)

    def _add(self, seconds: float) -> None:
        if self.count == 1 and seconds < self.mean / 2:
            self.count = 0  # the first step included tracing the model
        self.count += 1
        share = 1 / min(self.count, _MEMORY)
        error = seconds - self.mean
        self.mean += share * error
        self._variance = (1 - share) * (self._variance + share * error * error)
