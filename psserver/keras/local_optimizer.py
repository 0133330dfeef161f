"""A worker's own Keras optimizer in rounds: it follows the job's progress, and leaves momentum to the merge."""

import math
from typing import Any

import keras
from keras import ops

from psserver.optim.schedule import Schedule

_SHARED_MOMENTUM = 0.5
_ADAMS = (keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Adamax, keras.optimizers.Lamb)


class _JobRate(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """It ignores the optimizer's own count of steps, which Adam still needs for its bias correction."""

    def __init__(self, own: Any, schedule: Schedule, progress: Any) -> None:
        self.scale = 1.0
        self._own, self._schedule, self._progress = own, schedule, progress

    def __call__(self, _: Any) -> Any:
        own, step, warmup = self._own, ops.convert_to_tensor(self._progress), self._schedule.warmup_steps
        if isinstance(own, keras.optimizers.schedules.LearningRateSchedule):
            own = own(ops.cast(step, "int32"))
        elif callable(own):
            own = own()
        factor = 1.0
        if self._schedule.decay_steps is not None:
            factor = 0.5 + 0.5 * ops.cos(math.pi * ops.clip((step - warmup) / self._schedule.decay_steps, 0, 1))
        if warmup:
            factor *= ops.minimum((step + 1) / warmup, 1)
        return ops.cast(own, "float32") * factor * self.scale


class LocalOptimizer:
    def __init__(self, optimizer: Any, schedule: Schedule, *, keep_momentum: bool) -> None:
        self._optimizer = optimizer
        self.progress = optimizer.add_variable((), name="progress")  # under JAX, only its variables can change
        self._rate = _JobRate(optimizer._learning_rate, schedule, self.progress)  # Keras gives only the value in public
        optimizer._learning_rate = self._rate
        self._alone: dict[str, Any] = {}
        self._shared: dict[str, Any] = {}
        self._shared_scale = 1.0
        if keep_momentum:
            return
        if isinstance(optimizer, _ADAMS) and optimizer.beta_1:
            self._shared = {"beta_1": 0.0}
        elif isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop) and (
            _SHARED_MOMENTUM < optimizer.momentum < 1
        ):
            # Their momentum also lengthens the step, so the rate makes up for it. Weight decay follows the rate.
            self._shared_scale = (1 - _SHARED_MOMENTUM) / (1 - optimizer.momentum)
            decay = optimizer.weight_decay and optimizer.weight_decay / self._shared_scale
            self._shared = {"momentum": _SHARED_MOMENTUM, "weight_decay": decay}
        self._alone = {name: getattr(optimizer, name) for name in self._shared}

    @property
    def has_momentum_to_give(self) -> bool:
        return bool(self._shared)

    def share(self, shared: bool) -> str:
        """What applies from the next trace of the step on, in words."""
        settings = self._shared if shared else self._alone
        for name, value in settings.items():
            setattr(self._optimizer, name, value)
        self._rate.scale = self._shared_scale if shared else 1.0
        scaled = f" at {self._rate.scale:.3g} times the learning rate" if self._rate.scale != 1 else ""
        return "".join(f"{name} is {value:g}{scaled}" for name, value in settings.items() if name != "weight_decay")
