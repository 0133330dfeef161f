"""A call's signature, which tells it from another copy's and from that of an edited script."""

import types
import weakref
from collections.abc import Iterable
from typing import Any

import keras

from psserver.client.signature import made_of
from psserver.config.usercode import is_own_file
from psserver.keras import definition, optimizers, roles
from psserver.keras.fitting import graph
from psserver.keras.fitting.changes import Changes
from psserver.keras.fitting.sources import Source, sketch_of_held_out
from psserver.keras.weights import Weights
from psserver.tensors import buffers

_OPTIONS = (
    *("batch_size", "shuffle", "class_weight", "steps_per_epoch", "validation_split", "validation_steps"),
    *("validation_batch_size", "validation_freq"),
)
_NOT_SETTINGS = ("name", "stop_training", "output_names", "_trainable")

# The user's objects of earlier calls, whose steps may have changed them.
_trained = weakref.WeakValueDictionary[int, Any]()


def signature(
    model: Any, given: dict[str, Any], source: Source, held_out: Any, changes: Changes, weights: Weights
) -> dict[str, str]:
    own_data = given["own_data"]
    digests = [buffers.digest(weights.view(position)) for position in range(len(weights.variables))]
    parts = {
        "model": (definition.signature(model), [tensor.describe() for tensor in roles.layout_of(model, model.weights)]),
        "shapes": [tuple(variable.shape) for variable in weights.variables],
        "vocabularies": roles.vocabularies(model),
        "optimizer": [(type(each).__name__, _without_names(_config(each))) for each in optimizers.leaves_of(model)],
        "options": [given["batch_size"]] if own_data else [given[name] for name in _OPTIONS] + [source.batches],
        "own_data": own_data,
        "epochs": (given["initial_epoch"], given["epochs"]),
        "backend": keras.backend.backend(),
        "settings": _settings(changes.reached(["model"])),
        "callbacks": _settings(changes.reached(changes.roots.keys() - {"model", "data"}), with_text=False),
        "first weights": digests,
        "pretrained weights": _pretrained(model, dict(zip(map(id, weights.variables), digests, strict=True))),
    }
    if own_data:  # only the chief's is kept, to tell an edit by
        return made_of(parts, {"data": [*source.sketch, *sketch_of_held_out(held_out)]})
    return made_of(parts, {"training data": source.sketch, "validation data": sketch_of_held_out(held_out)})


def _config(optimizer: Any) -> Any:
    try:
        return optimizer.get_config()
    except NotImplementedError:  # a schedule of the user's need have none
        return None


def _without_names(config: Any) -> Any:
    """Drops the names, which count what else the process has built."""
    if not isinstance(config, dict):
        return config
    return {key: _without_names(value) for key, value in config.items() if key not in ("name", "shared_object_id")}


def _settings(reached: Iterable[tuple[graph.Path, Any]], *, with_text: bool = True) -> list[object]:
    """Lists the numbers and the code that objects hold, such as a rate of dropout or a loss's setting."""
    found: list[object] = []
    for _, owner in reached:
        if isinstance(owner, types.FunctionType) and is_own_file(owner.__code__.co_filename):
            found.append(_instructions(owner.__code__))
        if graph.own_names(type(owner)) is not None and hasattr(owner, "__weakref__"):
            if id(owner) in _trained:
                continue
            _trained[id(owner)] = owner
        if (
            isinstance(owner, keras.callbacks.Callback)
            or not with_text
            or graph.own_names(type(owner)) is not None
            or type(owner).__module__.startswith(("keras.", "builtins", "argparse", "types"))
        ):
            kinds = (int, float, str) if with_text and type(owner).__module__.startswith("keras.") else (int, float)
            held = graph.members(owner).items()
            found.append(
                [(key, value) for key, value in held if key not in _NOT_SETTINGS and _is_setting(value, kinds)]
            )
    return found


def _is_setting(value: object, kinds: tuple[type, ...]) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    return all(isinstance(part, kinds) for part in parts)


def _instructions(code: types.CodeType) -> list[object]:
    constants = [
        _instructions(each)
        if isinstance(each, types.CodeType)
        else sorted(map(repr, each))
        if isinstance(each, frozenset)
        else each
        for each in code.co_consts
    ]
    return [code.co_code.hex(), code.co_names, constants]


def _pretrained(model: Any, digests: dict[int, str]) -> list[str]:
    """Picks the weights of layers that are frozen or have been trained. The others may be new and unseeded."""
    found = []
    for layer in roles.all_layers(model):
        own = [*layer._trainable_variables, *layer._non_trainable_variables]
        biases = [keras.ops.convert_to_numpy(weight) for weight in own if len(weight.shape) == 1]
        if not layer.trainable or any(bias.size and (bias != bias[0]).any() for bias in biases):
            found += [digests[id(weight)] for weight in own if id(weight) in digests]
    return found
