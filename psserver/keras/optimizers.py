"""Between a Keras optimizer and the ps's own. A setting that the ps cannot honour is an error."""

from typing import Any

import keras

from psserver.errors import InputError
from psserver.store.optimizers import Optimizer

_UNSUPPORTED = (
    *("amsgrad", "use_ema", "gradient_accumulation_steps", "loss_scale_factor"),
    *("clipnorm", "global_clipnorm", "clipvalue"),
)


def from_keras(optimizer: Any, *, rate_given: bool) -> Optimizer:
    kinds = keras.optimizers
    name = {kinds.SGD: "sgd", kinds.Adam: "adam", kinds.AdamW: "adamw", kinds.Adagrad: "adagrad"}.get(type(optimizer))
    if name is None:
        raise InputError(
            f"the model is compiled with {type(optimizer).__name__}, and the ps has SGD, Adam, AdamW and Adagrad; "
            "compile with one of those, or pass --optimizer"
        )
    config = optimizer.get_config()
    excluded = any(getattr(optimizer, f"_exclude_from_weight_decay{part}", None) for part in ("", "_pattern"))
    for setting in [*(s for s in _UNSUPPORTED if config.get(s)), *["exclude_from_weight_decay"] * excluded]:
        raise InputError(f"the ps cannot honour the optimizer's {setting}; remove it from the model")
    rate = config["learning_rate"]
    if not isinstance(rate, float) and not rate_given:
        raise InputError("the ps cannot honour the optimizer's schedule; pass --learning-rate and --schedule")
    momentum = float(config.get("momentum", config.get("beta_1", 0.0)))
    return Optimizer(
        name="momentum" if name == "sgd" and momentum else name,
        learning_rate=float(f"{rate:.7g}") if isinstance(rate, float) else 0.0,  # Keras keeps it as float32
        momentum=momentum,
        nesterov=config.get("nesterov", False),
        beta2=config.get("beta_2", Optimizer.beta2),
        epsilon=config.get("epsilon", Optimizer.epsilon),
        weight_decay=config.get("weight_decay") or 0.0,
        initial_accumulator=config.get("initial_accumulator_value", Optimizer.initial_accumulator),
    )


def to_keras(o: Optimizer) -> Any:
    kinds, decay = keras.optimizers, o.weight_decay or None
    if o.name in ("sgd", "momentum"):
        return kinds.SGD(o.learning_rate, o.momentum, o.nesterov, weight_decay=decay)
    if o.name == "adagrad":
        return kinds.Adagrad(o.learning_rate, o.initial_accumulator, o.epsilon, weight_decay=decay)
    return kinds.Adam(o.learning_rate, o.momentum, o.beta2, o.epsilon, weight_decay=decay)
