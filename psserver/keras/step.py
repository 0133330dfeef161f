"""Keras's own training step as a worker runs it in rounds: it follows the job's progress, and yields momentum.

The user's optimizer and layers are changed only while the step is traced, so callbacks and exports see them as given.
"""

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from psserver.keras import backends, optimizers
from psserver.keras.roles import all_layers
from psserver.optim import merge
from psserver.optim.schedule import Schedule

log = logging.getLogger(__name__)

_ADAMS = (keras.optimizers.Adam, keras.optimizers.Nadam, keras.optimizers.Adamax, keras.optimizers.Lamb)
_SCHEDULE_FREE = getattr(keras.optimizers, "ScheduleFreeAdamW", ())
_SHARED_NORM_MOMENTUM = 1 - merge.SHARED_BLEND

Settings = dict[str, Any]


class TrainingStep:
    def __init__(
        self,
        model: Any,
        all_optimizers: Sequence[Any],
        schedule: Schedule | None = None,
        *,
        keep_momentum: bool = False,
        signature: Sequence[backends.Spec] | None = None,
    ) -> None:
        """`schedule` multiplies the model's own learning rate. Without a `signature`, batches may have any form."""
        self.optimizers, self.keep_momentum = all_optimizers, keep_momentum
        self.has_gradient: set[int] = set()  # the ids of the variables that a step has given an optimizer
        self.has_run = False
        self._model, self._schedule, self._signature = model, schedule or Schedule(), signature
        self._seed: int | None = None
        self._compiled: dict[str, backends.Step] = {}
        self._by_workers: dict[int, backends.Step] = {}

    def forget(self) -> None:
        """Has the step traced anew. A trace holds the constants that were derived from frozen weights."""
        self._compiled, self._by_workers = {}, {}

    def build(self, batch: Any, workers: int, *, sizes_vary: bool = False) -> None:
        """Builds whatever is unbuilt, and traces the step: if the batches' `sizes_vary`, once for all of them."""
        offsets = np.zeros(len(self.optimizers), np.int32)
        unbuilt = [each for each in self.optimizers if isinstance(each, _SCHEDULE_FREE) and not each.built]
        self.with_workers(workers).trace(offsets, batch, is_relaxed := sizes_vary and not self._logs_each_loss())
        if is_relaxed and self._logs_each_loss():  # which shows only once it is built
            self.forget()
            self.with_workers(workers).trace(offsets, batch, False)
        # On TensorFlow it starts its slots with an op of that trace, which may never run.
        for optimizer in (each for each in unbuilt if each.built):
            for slot, weight in zip(optimizer._momentums, optimizer._trainable_variables, strict=True):
                slot.assign(weight)

    def _logs_each_loss(self) -> bool:
        """Says whether Keras logs a loss for each output. It weighs those by the batch's size in the trace."""
        return bool(getattr(self._model._compile_loss, "metrics", ()))

    def reseed(self, seed: int) -> None:
        """Has the backend's own random ops, whose seeds a trace fixes, draw other numbers than in other workers."""
        self._seed = seed
        if any(step.has_fixed_seeds() for step in self._compiled.values()):
            self.forget()

    def with_workers(self, workers: int) -> backends.Step:
        """Gives the step for while that many train. Numbers that need the same settings share one compilation."""
        if (workers := max(1, min(workers, merge.MANY_WORKERS))) not in self._by_workers:
            changes = [self._changes(optimizer, workers) for optimizer in self.optimizers]
            norms = [
                layer
                for layer in (all_layers(self._model) if workers > 1 else ())
                if isinstance(layer, keras.layers.BatchNormalization) and layer.momentum > _SHARED_NORM_MOMENTUM
            ]
            if (key := f"{changes} {len(norms)}") not in self._compiled:
                adjusted = partial(self._adjusted, changes, norms)
                self._compiled[key] = backends.current().training_step(
                    self._model, adjusted, self._signature, self._seed
                )
                if words := _in_words(changes, norms):
                    log.info(
                        "while %d%s workers train, %s", workers, " or more" * (workers == merge.MANY_WORKERS), words
                    )
            self._by_workers[workers] = self._compiled[key]
        return self._by_workers[workers]

    def _changes(self, optimizer: Any, workers: int) -> tuple[Settings, float]:
        settings, scale = ({}, 1.0) if workers == 1 or self.keep_momentum else _lowered(optimizer, workers)
        if workers > 1 and optimizer.ema_overwrite_frequency:  # `OptimizerState` does it, by the job's steps
            settings["ema_overwrite_frequency"] = None
        return settings, scale

    @contextlib.contextmanager
    def _adjusted(self, changes: list[tuple[Settings, float]], norms: list[Any], offsets: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for place, (optimizer, (settings, scale)) in enumerate(zip(self.optimizers, changes, strict=True)):
                if not optimizers.inner_of(optimizer):
                    apply = partial(self._apply, optimizer, optimizer.apply, offsets[place], scale)
                    stack.enter_context(with_attributes(optimizer, settings | {"apply": apply}))
            for layer in norms:
                stack.enter_context(with_attributes(layer, {"momentum": _SHARED_NORM_MOMENTUM}))
            yield

    def _apply(
        self, optimizer: Any, apply: Any, offset: Any, scale: float, grads: Any, trainable_variables: Any = None
    ) -> Any:
        """Updates with the job's learning rate, and with this worker's own count of steps."""
        given = optimizer._trainable_variables if trainable_variables is None else list(trainable_variables)
        self.has_gradient.update(id(each) for each, gradient in zip(given, grads, strict=False) if gradient is not None)
        counter, own = optimizer._iterations, optimizer._learning_rate  # Keras gives only the rate's value in public
        count = ops.add(counter, 0)
        counter.assign(count - (offset := ops.cast(offset, counter.dtype)))
        with with_attributes(optimizer, {"_learning_rate": partial(self._learning_rate, own, count, scale)}):
            result = apply(grads, None if trainable_variables is None else given)
        counter.assign(counter + offset)
        return result

    def _learning_rate(self, own: Any, count: Any, factor: Any) -> Any:
        step, warmup, decay = ops.cast(count, "float32"), self._schedule.warmup_steps, self._schedule.decay_steps
        if isinstance(own, keras.optimizers.schedules.LearningRateSchedule):
            own = own(count)
        elif callable(own):
            own = own()
        if decay is not None:
            factor *= 0.5 + 0.5 * ops.cos(math.pi * ops.clip((step - warmup) / decay, 0, 1))
        if warmup:
            factor *= ops.minimum((step + 1) / warmup, 1)
        return ops.cast(own, "float32") * factor


def _lowered(optimizer: Any, workers: int) -> tuple[Settings, float]:
    """Takes momentum off an optimizer, since the merge has some. Returns its settings, and a factor for its rate."""
    if isinstance(optimizer, _ADAMS) and optimizer.beta_1 > (most := merge.beta_1(optimizer.beta_1, workers)):
        return {"beta_1": most}, 1.0
    if isinstance(optimizer, keras.optimizers.Muon):  # which is Adam for some weights
        beta_1 = merge.beta_1(optimizer.adam_beta_1, workers)
        return {"momentum": optimizer.momentum**workers, "adam_beta_1": beta_1}, 1.0
    if isinstance(optimizer, keras.optimizers.Lion):  # whose signs are too noisy with none
        return {"beta_1": optimizer.beta_1**workers, "beta_2": optimizer.beta_2**workers}, 1.0
    if isinstance(optimizer, keras.optimizers.SGD | keras.optimizers.RMSprop) and (
        merge.SHARED_MOMENTUM < optimizer.momentum < 1
    ):
        # Their momentum also lengthens the step, so the rate makes up for it. Weight decay follows the rate.
        scale = merge.rate_factor(optimizer.momentum)
        decay = optimizer.weight_decay and optimizer.weight_decay / scale
        return {"momentum": merge.SHARED_MOMENTUM, "weight_decay": decay}, scale
    return {}, 1.0


def _in_words(lowered: list[tuple[Settings, float]], norms: list[Any]) -> str:
    parts = [
        f"the optimizer's {name} is {value:g}{f' at {scale:.3g} times the learning rate' * (scale != 1)}, "
        "since the merge has momentum (--momentum overrides this)"
        for settings, scale in lowered
        for name, value in settings.items()
        if name in ("beta_1", "momentum")
    ]
    if norms:
        parts.append(f"BatchNorm's momentum is {_SHARED_NORM_MOMENTUM}, so that its statistics keep up")
    return "; ".join(parts)


@contextlib.contextmanager
def with_attributes(owner: Any, values: Settings) -> Iterator[None]:
    """Sets attributes for a while, past Keras's own `__setattr__`, which would track them."""
    own = {name: vars(owner)[name] for name in values if name in vars(owner)}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name in values.keys() - own.keys():
            del vars(owner)[name]
        vars(owner).update(own)


def score_batch(model: Any, batch: Any) -> Any:
    """Runs `test_step` on a batch as `evaluate` gives it: tensors, and no None for the parts that it lacks."""

    def as_tensor(part: Any) -> Any:
        return ops.convert_to_tensor(part) if isinstance(part, np.ndarray) and part.dtype.kind in "biuf" else part

    def on_the_batch(*given: Any) -> Any:
        *state, triples = given
        batches = [each[: len(batch)] if isinstance(batch, tuple | list) else each[0] for each in triples]
        return own(*state, batches if isinstance(triples, list) else iter(batches))

    getattr(model, "eval", bool)()  # on PyTorch
    model.make_test_function()
    own, batch = model.test_function, keras.tree.map_structure(as_tensor, batch)
    with with_attributes(model, {"test_function": on_the_batch}):
        return model.test_on_batch(*keras.utils.unpack_x_y_sample_weight(batch), return_dict=True)


def loss_in(logs: Any) -> float | None:
    """Reads a step's loss, which waits for the step to end. A model's own `train_step` may report none."""
    if not isinstance(logs, dict) or logs.get("loss") is None:
        return None
    return float(ops.convert_to_numpy(logs["loss"]).astype("float64").mean())
