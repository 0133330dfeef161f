"""Keras's tensors and objects as JSON, for another copy of the script. Objects go by name or by config."""

import functools
import json
import sys
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from psserver.client import values
from psserver.client.values import TAG
from psserver.keras.fitting import graph
from psserver.tensors.layout import Array

_CONFIGURED = (
    *(keras.optimizers.Optimizer, keras.optimizers.schedules.LearningRateSchedule),
    *(keras.losses.Loss, keras.metrics.Metric, keras.regularizers.Regularizer, keras.constraints.Constraint),
)


class Encoder(values.Encoder):
    def __init__(self, paths: Mapping[int, graph.Path] | None = None, *, attaches: bool = False) -> None:
        """`paths` has, by id, the objects that every copy has had from the start."""
        super().__init__(attaches=attaches)
        self._paths = paths

    def _object(self, value: Any) -> dict[str, Any]:
        is_loose = isinstance(value, keras.Variable) and self._paths is None  # as a metric's result may be
        if graph.is_tensor(value) or is_loose:
            return self._array(np.asarray(keras.ops.convert_to_numpy(value)), "tensor")
        if self._paths and id(value) in self._paths:
            return {TAG: "reference", "path": self._paths[id(value)]}
        name = [getattr(value, "__module__", None), getattr(value, "__qualname__", "")]
        if isinstance(name[1], str) and _named(*name) is value:
            return {TAG: "name", "name": name}
        if isinstance(value, _CONFIGURED):
            try:
                config = json.loads(json.dumps(keras.saving.serialize_keras_object(value)))
            except (NotImplementedError, TypeError):
                config = None
            if config and "__lambda__" not in str(config):
                return {TAG: "keras", "class": self._object(type(value)), "config": config}
        is_plain = graph.own_names(type(value)) is not None or isinstance(value, graph.PLAIN_OBJECTS)
        if is_plain and hasattr(value, "__dict__") and not isinstance(value, keras.Layer | keras.optimizers.Optimizer):
            return {TAG: "instance", "class": self._object(type(value)), "attributes": self.encode(vars(value))}
        return super()._object(value)


def _named(module: Any, name: Any) -> Any:
    """Finds an object of a module that is loaded already."""
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), sys.modules.get(module))


class Decoder(values.Decoder):
    def __init__(
        self, objects: Mapping[graph.Path, Any] | None = None, fetch: Callable[[str], Array | None] = lambda _: None
    ) -> None:
        super().__init__(fetch)
        self._objects = objects or {}

    def _object(self, tag: str, value: dict[str, Any]) -> Any:
        if tag == "tensor":
            return keras.ops.convert_to_tensor(self._array(value))
        if tag == "keras":
            kind = self.decode(value["class"])
            return keras.saving.deserialize_keras_object(value["config"], {kind.__name__: kind})
        if tag == "instance":
            made = (kind := self.decode(value["class"])).__new__(kind)
            vars(made).update(self.decode(value["attributes"]))
            return made
        return self._objects[tuple(value["path"])] if tag == "reference" else _named(*value["name"])
