"""A Keras model's weights as a layout, with any backend."""

import json
from typing import Any

import keras
import xxhash

import idl
from psserver import limits
from psserver.tensors.layout import Layout, Tensor

_LOOKUPS = (keras.layers.IntegerLookup, keras.layers.StringLookup, keras.layers.TextVectorization)


def all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())  # Keras has no public walk into the layers of a custom layer


def layout_of(model: Any, *, first_is_table: bool = False) -> Layout:
    """Of `weights`, not `variables`: seeds and metrics are each process's own."""
    frozen: set[int] = set()
    blends: dict[int, float] = {}
    for layer in all_layers(model):
        if not layer.trainable or isinstance(layer, keras.layers.Normalization):
            frozen |= {id(weight) for weight in layer.weights}
        elif isinstance(layer, keras.layers.BatchNormalization) and layer.built:
            blends |= dict.fromkeys((id(layer.moving_mean), id(layer.moving_variance)), 1 - layer.momentum)
    trainable = {id(weight) for weight in model.trainable_weights}
    tensors = []
    for position, weight in enumerate(model.weights):
        role, blend = idl.Role.AVERAGED, blends.get(id(weight), 1.0)
        if not weight.dtype.startswith(("float", "bfloat")):
            role = idl.Role.FROZEN
        elif id(weight) in trainable:
            role = idl.Role.TRAINABLE
        elif id(weight) in frozen or not blend:
            role = idl.Role.FROZEN
        # Not its path, whose numbers depend on what else the process has built.
        name = f"{position}:{weight.name}"[: limits.NAME_CHARACTERS]
        tensors.append(Tensor(name, tuple(weight.shape), weight.dtype, role, blend, first_is_table and not position))
    return Layout(tensors)


def lookups(model: Any) -> list[Any]:
    """The layers that hold a vocabulary, which is no weight."""
    return [layer for layer in all_layers(model) if isinstance(layer, _LOOKUPS)]


def vocabularies(model: Any) -> str:
    """A digest of them all; empty if there is none."""
    words = [[str(word) for word in layer.get_vocabulary()] for layer in lookups(model)]
    return xxhash.xxh3_64_hexdigest(json.dumps(words).encode()) if words else ""


def apply_constraints(model: Any) -> None:
    """Each worker's step keeps to them, but the merge's momentum may carry a weight past one."""
    for weight in model.trainable_weights:
        if weight.constraint is not None:
            weight.assign(weight.constraint(weight))


def adopt_statistics(model: Any) -> None:
    """`Normalization` ignores new weights until it is told of them."""
    for layer in all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
