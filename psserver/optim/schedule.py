"""The learning rate at each step: Keras's CosineDecay with linear warm-up, either part optional."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    warmup_steps: int = 0
    decay_steps: int | None = None  # counted from the end of the warm-up; None keeps the rate

    def factor(self, step: int) -> float:
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if self.decay_steps is None:
            return 1.0
        return 0.5 * (1 + math.cos(math.pi * min(1.0, (step - self.warmup_steps) / self.decay_steps)))
