"""Chooses the length and the codec of a round from the forecast of each worker's speed and link. It has no clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import idl
from predictor.estimate import Estimate

_BITS = {
    idl.Codec.RAW: 32,
    idl.Codec.LOSSLESS: 27,
    idl.Codec.BF16: 16,
    idl.Codec.INT8: 8,
    idl.Codec.INT4: 4.125,
    idl.Codec.INT2: 2.125,
}
_LADDER = (idl.Codec.RAW, idl.Codec.INT4, idl.Codec.INT2)  # the most exact first

_SHORTEST_SECONDS, _FEWEST_STEPS = 0.05, 4
_SHORT_ENOUGH_SECONDS = 0.25  # no codec gives up exactness for a shorter round
_UNTIMED_STEP_SECONDS = 0.1
_LAGS_IN_A_ROUND, _FEWEST_LAGS = 4, 2
_FEW_WORKERS = 4
_OVERHEAD = 0.04  # of a worker's time
_LATENCY = 0.01  # seconds of an exchange that no codec shortens
_ROOM_ALONE = 1.0  # seconds for an exact exchange; one worker's long rounds cost nothing, as it drifts from nobody
_LARGEST_RAW = 32 << 20  # bytes of weights; the ps receives every worker's delta at once
_ALWAYS_RAW = 1 << 16  # bytes of weights, which take no longer than an exchange's latency even at 100 Mbit/s
_OF_AN_EPOCH = 0.01  # for the int4 exchange that all wait for at its end
_UPGRADE_MARGIN = 0.6
_FIRST_PATIENCE = 2  # merges before a more exact codec is tried


@dataclass
class Pace:
    """The forecast for one worker."""

    batch_size: int = 1
    step: Estimate = field(default_factory=Estimate)
    lag: Estimate = field(default_factory=Estimate)  # from the end of its round until it has the merge
    overhead: Estimate = field(default_factory=Estimate)
    seconds_per_bit: Estimate = field(default_factory=Estimate)  # of transfer, for each bit that a value takes

    def observe(self, report: idl.Pace, held_seconds: float) -> None:
        """`held_seconds` is how long its last delta waited at the ps for the others."""
        self.batch_size = report.batch_size
        if report.step_seconds is not None:
            self.step.observe(report.step_seconds)
        if report.exchange_seconds is not None and report.codec in _BITS:
            lag = max(0.0, report.exchange_seconds - held_seconds)
            self.lag.observe(lag)
            self.overhead.observe(report.pause_seconds + report.cpu_seconds / 4)  # that CPU runs beside the step
            self.seconds_per_bit.observe(max(0.0, lag - report.cpu_seconds - _LATENCY) / _BITS[report.codec])

    @property
    def step_seconds(self) -> float:
        return max(self.step.mean, 1e-6) if self.step.count else _UNTIMED_STEP_SECONDS

    @property
    def speed(self) -> float:
        """Samples a second."""
        return self.batch_size / self.step_seconds


class Length(NamedTuple):
    seconds: float
    lag: float
    reason: str


class Planner:
    def __init__(self, codec: int | None, weight_bytes: int, workers: int) -> None:
        """Without a `codec` it chooses one, beginning with what is safe for this many workers."""
        is_small = weight_bytes <= _ALWAYS_RAW
        self.codec = codec or (idl.Codec.RAW if workers == 1 or is_small else idl.Codec.INT2)
        chosen = "as the model is small" if is_small else "until the links are measured"
        self.codec_reason = "as asked" if codec else chosen
        self._chooses, self._weight_bytes = codec is None and not is_small, weight_bytes
        self._merges_with_codec, self._patience = 0, _FIRST_PATIENCE

    def length(self, paces: Sequence[Pace], most_samples: float) -> Length:
        """As short as the links allow, since workers drift apart in a round. None holds over `most_samples`."""
        lag = _typical(paces, [pace.lag.mean for pace in paces])
        seconds, reason = max(self._shortest(paces), (_LAGS_IN_A_ROUND * lag, "to hide the exchange"))
        if (longest := _longest(paces, most_samples)) < seconds:
            seconds, reason = max(longest, _FEWEST_LAGS * lag), "because the job is short, or its epochs are"
        return Length(seconds, lag, reason)

    def _shortest(self, paces: Sequence[Pace]) -> tuple[float, str]:
        step = max(paces, key=lambda pace: pace.speed).step_seconds
        overhead = _typical(paces, [pace.overhead.mean for pace in paces])
        return max(
            (max(_SHORTEST_SECONDS, _FEWEST_STEPS * step), "the shortest that is useful"),
            (overhead / _OVERHEAD, "to keep the cost of copying the weights low"),
        )

    def revise_codec(self, paces: Sequence[Pace], most_samples: float, epoch_samples: float = math.inf) -> None:
        """After each merge: the most exact codec that does not lengthen the round, or the wait that ends an epoch."""
        self._merges_with_codec += 1
        measured = [pace for pace in paces if pace.seconds_per_bit.count]
        if not self._chooses or not measured or self._merges_with_codec < _FIRST_PATIENCE:
            return
        seconds = min(max(self._shortest(paces)[0], _SHORT_ENOUGH_SECONDS), _longest(paces, most_samples))
        per_bit = _typical(measured, [pace.seconds_per_bit.mean for pace in measured])
        room = max(seconds / _LAGS_IN_A_ROUND, _LATENCY if len(paces) > 1 else _ROOM_ALONE)
        int4_room = min(room, max(_OF_AN_EPOCH * epoch_samples / sum(pace.speed for pace in paces), _LATENCY))
        upgrade = _UPGRADE_MARGIN if self._merges_with_codec >= self._patience else -1

        def fits(codec: int) -> bool:
            if codec == idl.Codec.RAW and len(paces) > 1 and self._weight_bytes > _LARGEST_RAW:
                return False
            own_room = int4_room if codec == idl.Codec.INT4 else room
            return _BITS[codec] * per_bit <= own_room * (upgrade if _BITS[codec] > _BITS[self.codec] else 1)

        chosen = next(filter(fits, _LADDER), _LADDER[-1])
        if _BITS[chosen] < _BITS[self.codec]:
            self._patience *= 4  # a change costs a whole download, so it must not swing
        if chosen != self.codec:
            self.codec, self._merges_with_codec = chosen, 0
        self.codec_reason = "as the links have room" if chosen == _LADDER[0] else "the most exact that the links allow"


def _longest(paces: Sequence[Pace], most_samples: float) -> float:
    """The merge's momentum takes as many rounds to act as there are workers, so many workers need more rounds."""
    speeds = [pace.speed for pace in paces]
    return most_samples / sum(speeds) / max(1, sum(speeds) / max(speeds) / _FEW_WORKERS)


def _typical(paces: Sequence[Pace], values: Sequence[float]) -> float:
    """The value that covers the workers who do three quarters of the work, so a weak one cannot hold the rest back."""
    left = 0.75 * sum(pace.speed for pace in paces)
    for value, speed in sorted(zip(values, (pace.speed for pace in paces), strict=True)):
        if (left := left - speed) < 0:
            return value
    return max(values)
