"""Finds the cluster for a call of `fit`, and takes the place of Keras's own loop."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import keras

from psserver.client import fits
from psserver.client.fits import ScriptWorker
from psserver.config import gpus
from psserver.config.spec import Source
from psserver.keras import runtime
from psserver.keras.fitting.call import Call


def fit(
    model: Any, worker: Callable[[], ScriptWorker], /, *arguments: Any, own_data: bool = False, **keywords: Any
) -> Any:
    def shared(model: Any, *arguments: Any, **keywords: Any) -> Any:
        object.__setattr__(model, "__class__", own)
        given = inspect.signature(keras.Model.fit).bind(model, *arguments, **keywords)
        given.apply_defaults()
        given.arguments["epochs"] = min(given.arguments["epochs"], keras.config.max_epochs() or math.inf)
        if given.arguments["epochs"] <= given.arguments["initial_epoch"]:
            return keras.Model.fit(model, *arguments, **keywords)
        return Call(worker(), model, given.arguments | {"own_data": own_data}).run()

    if (own := type(model)).fit is keras.Model.fit:
        return shared(model, *arguments, **keywords)
    # A model's own `fit`, such as KerasHub's, prepares the data and calls Keras's. Only that call is replaced.
    object.__setattr__(
        model, "__class__", type(own.__name__, (own, type("Shared", (keras.Model,), {"fit": shared})), {})
    )
    try:
        return model.fit(*arguments, **keywords)
    finally:
        object.__setattr__(model, "__class__", own)


def worker_for(cluster: Source | None) -> ScriptWorker:
    def device() -> str:
        gpus.warn_if_unused(name := runtime.device_in_use(), keras.backend.backend())
        return name

    return fits.worker_for(cluster, device)
