"""Keras's own training step as a worker runs it in rounds: it follows the job's progress, and yields momentum.

The user's optimizer and layers are changed only while the step is traced, so callbacks and exports see them as given.
"""

import contextlib
import importlib
import logging
import math
import secrets
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from psserver.keras import backends, optimizers
from psserver.keras.roles import all_layers
from psserver.optim import merge
from psserver.optim.schedule import Schedule

log = logging.getLogger(__name__)

_ADAMS = (keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Adamax, keras.optimizers.Lamb)
_MANY_WORKERS = 4  # from which on Adam keeps no momentum
_SHARED_MOMENTUM = 0.5
_SHARED_NORM_MOMENTUM = 1 - merge.SHARED_BLEND

Settings = dict[str, Any]


class TrainingStep:
    def __init__(
        self,
        model: Any,
        schedule: Schedule | None = None,
        *,
        keep_momentum: bool = False,
        signature: Sequence[Any] | None = None,
    ) -> None:
        """`schedule` multiplies the model's own learning rate. Without a `signature`, batches may have any form."""
        self._schedule, self._keep_momentum = schedule or Schedule(), keep_momentum
        self._compile = partial(backends.current().training_step, model, signature=signature)
        self._optimizers = optimizers.all_of(model)
        self._norms = [
            layer
            for layer in all_layers(model)
            if isinstance(layer, keras.layers.BatchNormalization) and layer.momentum > _SHARED_NORM_MOMENTUM
        ]
        self._compiled: dict[str, backends.Step] = {}
        self._by_workers: dict[int, backends.Step] = {}

    def forget(self) -> None:
        """A traced step holds constants that were derived from frozen weights."""
        self._compiled, self._by_workers = {}, {}

    def among(self, workers: int) -> backends.Step:
        """The step while that many train. Numbers that need the same settings share one compilation."""
        if (workers := max(1, min(workers, _MANY_WORKERS))) not in self._by_workers:
            keeps = workers == 1 or self._keep_momentum
            lowered = [({}, 1.0) if keeps else _lowered(each, workers) for each in self._optimizers]
            norms = self._norms if workers > 1 else []
            if (words := _in_words(lowered, norms)) not in self._compiled:
                self._compiled[words] = self._compile(partial(self._adjusted, lowered, norms))
                if words:
                    log.info("while %d%s workers train, %s", workers, " or more" * (workers == _MANY_WORKERS), words)
            self._by_workers[workers] = self._compiled[words]
        return self._by_workers[workers]

    @contextlib.contextmanager
    def _adjusted(self, lowered: list[tuple[Settings, float]], norms: list[Any], progress: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for optimizer, (settings, scale) in zip(self._optimizers, lowered, strict=True):
                # Setting `iterations` instead would switch off Adam's bias correction for a worker that joins late.
                updates = progress // (optimizer.gradient_accumulation_steps or 1)
                own = optimizer._learning_rate  # Keras gives only the value in public
                rate = partial(self._learning_rate, own, updates, scale)
                stack.enter_context(_with_attributes(optimizer, settings | {"_learning_rate": rate}))
            for layer in norms:
                stack.enter_context(_with_attributes(layer, {"momentum": _SHARED_NORM_MOMENTUM}))
            yield

    def _learning_rate(self, own: Any, progress: Any, factor: Any) -> Any:
        step, warmup, decay = ops.cast(progress, "float32"), self._schedule.warmup_steps, self._schedule.decay_steps
        if isinstance(own, keras.optimizers.schedules.LearningRateSchedule):
            own = own(ops.cast(progress, "int32"))
        elif callable(own):
            own = own()
        if decay is not None:
            factor *= 0.5 + 0.5 * ops.cos(math.pi * ops.clip((step - warmup) / decay, 0, 1))
        if warmup:
            factor *= ops.minimum((step + 1) / warmup, 1)
        return ops.cast(own, "float32") * factor


def _lowered(optimizer: Any, workers: int) -> tuple[Settings, float]:
    """What takes momentum off this optimizer, since the merge has some, and the factor for its learning rate."""
    if isinstance(optimizer, _ADAMS) and optimizer.beta_1 > (most := 1 - workers / _MANY_WORKERS):
        return {"beta_1": most}, 1.0
    if isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop) and (
        _SHARED_MOMENTUM < optimizer.momentum < 1
    ):
        # Their momentum also lengthens the step, so the rate makes up for it. Weight decay follows the rate.
        scale = (1 - _SHARED_MOMENTUM) / (1 - optimizer.momentum)
        decay = optimizer.weight_decay and optimizer.weight_decay / scale
        return {"momentum": _SHARED_MOMENTUM, "weight_decay": decay}, scale
    return {}, 1.0


def _in_words(lowered: list[tuple[Settings, float]], norms: list[Any]) -> str:
    parts = [
        f"the optimizer's {name} is {value:g}{f' at {scale:.3g} times the learning rate' * (scale != 1)}, "
        "since the merge has momentum (--momentum overrides this)"
        for settings, scale in lowered
        for name, value in settings.items()
        if name != "weight_decay"
    ]
    if norms:
        parts.append(f"BatchNorm's momentum is {_SHARED_NORM_MOMENTUM}, so that its statistics keep up")
    return "; ".join(parts)


@contextlib.contextmanager
def _with_attributes(owner: Any, values: Settings) -> Iterator[None]:
    """Past Keras's own `__setattr__`, which would track them."""
    own = {name: vars(owner)[name] for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(own)


def loss_in(logs: Any) -> float | None:
    """It waits for the step to end. A model's own `train_step` may report none."""
    if not isinstance(logs, dict) or logs.get("loss") is None:
        return None
    return float(ops.convert_to_numpy(logs["loss"]).mean())


def reseed(model: Any) -> None:
    """Makes dropout differ between workers, and between one's lives, even where the user's code sets a seed."""
    for variable in model.non_trainable_variables:
        if variable.name == "seed_generator_state":
            variable.assign([secrets.randbits(31), 0])
    if keras.backend.backend() == "torch":  # there, a layer that names no seed draws from PyTorch's own generator
        importlib.import_module("torch").seed()
