"""A job's Keras model, as the ps and each worker hold it. One thread at a time."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import xxhash

import idl
from psserver import limits, usercode
from psserver.data.dataset import Dataset
from psserver.data.form import fits
from psserver.errors import InputError, PSError, first_line
from psserver.job import BUILT_IN_MODELS, Job
from psserver.keras import builtin
from psserver.layout import Array, Layout, Tensor


class Model:
    def __init__(self, job: Job, data: Dataset) -> None:
        assert job.model is not None
        self.name, self.data = job.model, data
        self.keras = _build(job.model, data)
        self.layout = _layout(self.keras)
        self._weights = list(self.keras.weights)  # not `variables`: seeds and metrics are each process's own
        self._live = [p for p, tensor in enumerate(self.layout) if tensor.role != idl.Role.FROZEN]
        self._frozen = {p: np.array(self._weights[p]) for p in range(len(self.layout)) if p not in set(self._live)}
        self._assign = tf.function(self._assign_live)
        self._read = tf.function(lambda: [tf.identity(weight.value) for weight in self._weights], autograph=False)
        self.input_shape = _input_shape(self.keras, data, job.model)
        self.input_spec = tf.TensorSpec((None, *self.input_shape), _input_dtype(self.keras))
        self.trace()

    def trace(self) -> None:
        """Make the functions that run the model. They capture constants derived from frozen weights."""

    @property
    def parameters(self) -> int:
        return int(self.keras.count_params())

    @property
    def signature(self) -> str:
        """Tells apart models whose weights have the same shapes."""
        parts = [
            f"{type(layer).__name__}:{getattr(getattr(layer, 'activation', None), '__name__', '')}"
            for layer in _all_layers(self.keras)
        ]
        return xxhash.xxh3_64_hexdigest(" ".join([*parts, _loss_name(self.keras)]).encode())

    def difference(self, layout: Layout, signature: str) -> str | None:
        other_layers = None if signature == self.signature else "its layers, activations or loss differ"
        return self.layout.difference(layout) or other_layers

    def read(self) -> list[Array]:
        return [np.array(value) for value in self._read()]

    def load(self, arrays: Sequence[Array]) -> None:
        self._assign([tf.convert_to_tensor(arrays[position]) for position in self._live])
        changed = False
        for position, held in self._frozen.items():
            if arrays[position] is not held and not np.array_equal(arrays[position], held):
                self._weights[position].assign(arrays[position])
                changed = True
            self._frozen[position] = arrays[position]
        if changed:
            for layer in _all_layers(self.keras):
                if isinstance(layer, keras.layers.Normalization):
                    layer.finalize_state()  # it ignores new values until then
            self.trace()

    def _assign_live(self, values: list[Any]) -> None:
        for position, value in zip(self._live, values, strict=True):
            self._weights[position].assign(value)

    def inputs(self, x: Array) -> Array:
        return x.reshape(len(x), *self.input_shape).astype(self.input_spec.dtype.as_numpy_dtype, copy=False)

    def targets(self, labels: Array) -> Array:
        """Labels in the form that the compiled loss takes."""
        name = _loss_name(self.keras)
        if name in ("categorical_crossentropy", "categorical_focal_crossentropy", "categorical_hinge"):
            return np.eye(len(self.data.classes), dtype=np.float32)[labels]
        return labels

    @contextlib.contextmanager
    def blamed(self, doing: str) -> Iterator[None]:
        """A failure in the user's layers or loss becomes one line."""
        try:
            yield
        except (PSError, OSError):
            raise
        except Exception as error:
            raise InputError(f"the model {self.name} failed {doing}: {usercode.explain(error)}") from None


def _build(name: str, data: Dataset) -> Any:
    if name in BUILT_IN_MODELS:
        return builtin.build(name, data)
    if name.lower().endswith(".keras"):
        if not Path(name).is_file():
            raise InputError(f"no model file at {name}")
        try:
            model = keras.saving.load_model(name)
        except Exception as error:
            remedy = "for custom layers, load it in a function and use FILE.py:FUNCTION"
            raise InputError(f"cannot load {name}: {first_line(error)} ({remedy})") from None
    else:
        model = usercode.call(name, data.input_shape, len(data.classes))
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} gave {type(model).__name__}, expected a compiled Keras model")
    if getattr(model, "loss", None) is None and type(model).compute_loss is keras.Model.compute_loss:
        raise InputError(f"{name} has no loss; call compile() on it")
    if type(model).train_step is not keras.Model.train_step:
        raise InputError(f"{name} overrides train_step, which workers cannot honour; override compute_loss instead")
    if not model.built:
        try:
            model(np.zeros((1, *data.input_shape), np.float32))
        except Exception as error:
            raise InputError(
                f"{name} cannot take samples of shape {data.input_shape}: {usercode.explain(error)}"
            ) from None
    for weight in model.trainable_weights:
        if weight.constraint is not None:
            raise InputError(f"{name} has a constraint on {weight.path}, which the ps cannot honour; remove it")
    return model


def _all_layers(model: Any) -> list[Any]:
    return list(model._flatten_layers())  # Keras has no public walk into the layers of a custom layer


def _loss_name(model: Any) -> str:
    loss = model.loss
    function = getattr(loss, "fn", loss)
    return loss if isinstance(loss, str) else str(getattr(function, "__name__", type(function).__name__))


def _layout(model: Any) -> Layout:
    frozen: set[int] = set()
    blends: dict[int, float] = {}
    for layer in _all_layers(model):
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
        name = f"{position}:{weight.path}"[: limits.NAME_CHARACTERS]
        tensors.append(Tensor(name, tuple(weight.shape), weight.dtype, role, blend))
    return Layout(tensors)


def _declared_input(model: Any) -> Any:
    inputs = getattr(model, "inputs", None) or [None]
    if len(inputs) > 1 or len(getattr(model, "outputs", None) or ()) > 1:
        raise InputError(f"the model {model.name} has several inputs or outputs, expected one of each")
    return inputs[0]


def _input_dtype(model: Any) -> str:
    declared = _declared_input(model)
    return "float32" if declared is None else str(declared.dtype)


def _input_shape(model: Any, data: Dataset, name: str) -> tuple[int, ...]:
    declared = _declared_input(model)
    if declared is None or None in declared.shape[1:]:
        return data.input_shape
    shape = tuple(declared.shape[1:])
    if not fits(data.input_shape, shape):
        raise InputError(f"the model {name} takes samples of shape {shape}, but the data has {data.input_shape}")
    return shape
