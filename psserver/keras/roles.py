"""A Keras model's weights as a layout, with any backend."""

import json
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import keras
import xxhash

import idl
from psserver import limits
from psserver.keras.variables import Foreign
from psserver.tensors.layout import FLOATS, Layout, Tensor

_LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())  # Keras has no public walk into the layers of a custom layer


def variables_of(model: Any) -> list[Any]:
    """Lists a model's weights, and then the buffers of its PyTorch modules. Seeds and metrics are not shared."""
    modules = {
        id(each): each
        for layer in all_layers(model)
        for each in getattr(layer, "modules", tuple)()
        if hasattr(each, "_buffers")
    }
    buffers = [
        Foreign(name, partial(getattr, module, name))
        for module in modules.values()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    ]
    return [*model.weights, *buffers]


def seeds_of(model: Any) -> list[Any]:
    return [generator.state for generator in seed_generators(model)]


def seed_generators(model: Any) -> list[Any]:
    return [generator for layer in all_layers(model) for generator in layer._seed_generators]


def named_generators(model: Any) -> dict[str, Any]:
    return {f"layer {place}": generator for place, generator in enumerate(seed_generators(model))}


def carried_dtype(variable: Any) -> str:
    """Names the dtype in which the ps holds a variable. A merge in 16 bits would lose its small changes."""
    dtype = str(variable.dtype)
    return "float32" if "float" in dtype and dtype != "float64" else dtype


def layout_of(
    model: Any,
    variables: Sequence[Any] | None = None,
    trained: Collection[int] | None = None,
    *,
    first_is_table: bool = False,
) -> Layout:
    """Describes the model's variables, or these. `trained` has the ids of those with a gradient, if that is known."""
    frozen: set[int] = set()
    blends: dict[int, float] = {}
    for layer in all_layers(model):
        if not layer.trainable or isinstance(layer, keras.layers.Normalization):
            frozen |= {id(weight) for weight in layer.weights}
        elif isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            blends |= dict.fromkeys((id(layer.moving_mean), id(layer.moving_variance)), 1 - layer.momentum)
    trained = {id(weight) for weight in model.trainable_weights} if trained is None else trained
    tensors = []
    for position, weight in enumerate(variables_of(model) if variables is None else variables):
        role, blend, dtype = idl.Role.AVERAGED, blends.get(id(weight), 1.0), carried_dtype(weight)
        if dtype in FLOATS and id(weight) in trained:
            role = idl.Role.TRAINABLE
        elif dtype not in FLOATS or id(weight) in frozen or not blend:
            role = idl.Role.FROZEN
        # Not its path, whose numbers depend on what else the process has built.
        name = f"{position}:{weight.name}"[: limits.NAME_CHARACTERS]
        tensors.append(Tensor(name, tuple(weight.shape), dtype, role, blend, first_is_table and not position))
    return Layout(tensors)


def lookups(model: Any) -> list[Any]:
    """Lists the layers that hold a vocabulary, which is no weight."""
    return [layer for layer in all_layers(model) if isinstance(layer, _LOOKUPS)]


def vocabularies(model: Any) -> str:
    """Digests the model's vocabularies. It gives no text if there is none."""
    words = [[str(word) for word in layer.get_vocabulary()] for layer in lookups(model)]
    return xxhash.xxh3_64_hexdigest(json.dumps(words).encode()) if words else ""


def apply_constraints(model: Any) -> None:
    """Applies the weights' constraints. Each step keeps to them, but the merge's momentum may carry a weight past."""
    for weight in model.trainable_weights:
        if weight.constraint is not None:
            weight.assign(weight.constraint(weight))


def adopt_statistics(model: Any) -> None:
    """Tells each `Normalization` of its new weights, which it would otherwise ignore."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()
