"""From a `--model` value to a compiled Keras model, with the checks that it can be trained here."""

import contextlib
import dataclasses
import secrets
from pathlib import Path
from typing import Any

import keras
import numpy as np
import xxhash

from psserver.client import randomness
from psserver.config import usercode
from psserver.config.job import Job
from psserver.config.models import BUILT_IN_MODELS
from psserver.data.dataset import Dataset
from psserver.errors import InputError, first_line
from psserver.keras import builtin, roles

_REGRESSION_LOSSES = ("mean_", "huber", "log_cosh", "poisson")


def for_job(job: Job, data: Dataset) -> tuple[Any, Dataset]:
    """The model, and the data as its loss needs it: whole numbers may be classes, or values to regress on."""
    if job.model in BUILT_IN_MODELS:
        return builtin.build(job.model, data), data

    def build() -> Any:
        return from_file(job.model, data.input_shape, data.outputs, input_dtype(data))

    model = build()
    refuse_stateful(model, job.model)
    if not job.in_rounds:
        _check_for_steps(job, model, data)
    try:
        keras.saving.serialize_keras_object(model)
    except Exception as error:  # now, rather than when the job has been trained
        raise InputError(f"Keras cannot save {job.model}: {usercode.explain(error)}") from None
    if not data.classes and loss_name(model).startswith("sparse_categorical"):
        data = _as_tags(job, data)
    elif job.task is None and data.classes_are_numbers and _regresses(model, data):
        data = data.for_regression(job.data)
    else:
        return model, data
    keras.utils.set_random_seed(job.seed)  # the same first weights as if this had been known
    return build(), data


def refuse_stateful(model: Any, name: str) -> None:
    if layers := [layer.name for layer in roles.all_layers(model) if getattr(layer, "stateful", False)]:
        raise InputError(
            f"{name} has the stateful layer {layers[0]}, but workers get their batches in any order; "
            "give it whole sequences with stateful=False, or train it with model.fit"
        )


def picture_shape(job: Job, data: Dataset) -> tuple[int, ...] | None:
    """The model's own, where it differs from that at which the pictures were read and no flag has set that."""
    if job.model in BUILT_IN_MODELS or not data.schema.pixel_bits or job.image_size is not None:
        return None
    declared = (getattr(_made(job.model, data.input_shape, data.outputs), "inputs", None) or [None])[0]
    shape = () if declared is None else tuple(declared.shape[1:])
    if len(shape) not in (2, 3) or shape[2:] not in ((), (1,), (3,)):
        return None
    shape = tuple(own or read for own, read in zip((*shape, 1)[:3], data.input_shape, strict=True))
    return None if shape == data.input_shape else shape


def _as_tags(job: Job, data: Dataset) -> Dataset:
    """Under a loss for classes, a label of several whole numbers has a class for each step or pixel."""
    labels = data.train.y
    if labels[0].size > 1 and np.array_equal(labels, np.rint(labels)):
        return dataclasses.replace(data, tags=int(labels.max()) + 1)
    if not data.why_no_classes:
        raise InputError(f"{job.model} has a loss for classes, but --task is regression")
    raise InputError(f"{job.model} has a loss for classes, but {data.why_no_classes.partition('; ')[0]}")


def input_dtype(data: Dataset) -> str:
    """For a model that declares none: as stored, where float32 could not hold it."""
    stored = data.train.x.dtype
    return str(stored.name) if stored.kind == "i" and stored.itemsize >= 4 else "float32"


def for_worker(job: Job, data: Dataset) -> tuple[Any, Dataset]:
    """The weights come from the ps, and the random numbers are this worker's own, whatever seed the file sets."""
    model, data = for_job(job, data)
    if job.model in BUILT_IN_MODELS and data.schema.target:
        model.compile("adam", model.loss, loss_weights=[1 / builtin.loss_unit(job.model, data)])
    keras.utils.set_random_seed(secrets.randbits(31))
    randomness.Generators(roles.named_generators(model)).seed(secrets.randbits(31))
    return model, data


def _regresses(model: Any, data: Dataset) -> bool:
    last = model.layers[-1] if model.layers else None
    if loss_name(model).startswith(_REGRESSION_LOSSES):
        return not isinstance(last, keras.layers.Softmax) and _activation(last) not in ("softmax", "sigmoid")
    return getattr(last, "units", None) == 1 and len(data.classes) > 2


def _made(name: str, input_shape: tuple[int, ...], outputs: int) -> Any:
    return load(name) if name.lower().endswith(".keras") else usercode.call(name, input_shape, outputs)


def from_file(name: str, input_shape: tuple[int, ...], outputs: int, dtype: str = "float32") -> Any:
    model = _made(name, input_shape, outputs)
    if not isinstance(model, keras.Model):
        raise InputError(f"{name} gave {type(model).__name__}, expected a compiled Keras model")
    own_steps = overrides(model, "train_step") and overrides(model, "test_step")
    if getattr(model, "loss", None) is None and not (own_steps or overrides(model, "compute_loss")):
        raise InputError(f"{name} has no loss; call compile() on it with one, or give it train_step and test_step")
    if not model.built:
        try:
            model(np.zeros((1, *input_shape), dtype))
        except Exception as error:
            raise usercode.failure(f"{name} cannot take samples of shape {input_shape}", error) from None
    if max(len(getattr(model, side, None) or ()) for side in ("inputs", "outputs")) > 1:
        raise InputError(f"{name} has several inputs or outputs, expected one of each")
    return model


def overrides(model: Any, method: str) -> bool:
    return getattr(type(model), method) is not getattr(keras.Model, method)


def _check_for_steps(job: Job, model: Any, data: Dataset) -> None:
    name = job.model
    if overrides(model, "train_step"):
        raise InputError(f"{name} overrides train_step, which only --mode rounds can honour")
    for weight in model.trainable_weights:
        if weight.constraint is not None:
            raise InputError(f"{name} has a constraint on {weight.path}, which only --mode rounds can honour")
    if job.local_steps == 1:
        for weight in _changed_by_a_call(model, data):
            raise InputError(f"{name} changes {weight.path} as it is called, which only --mode rounds can honour")


def _changed_by_a_call(model: Any, data: Dataset) -> list[Any]:
    """The trainable weights that a layer assigns to. A gradient does not carry that."""
    shape = (getattr(model, "inputs", None) or [None])[0]
    shape = data.input_shape if shape is None or None in shape.shape[1:] else shape.shape[1:]
    with keras.StatelessScope() as scope, contextlib.suppress(Exception):  # `Model` reports a failing call
        model(np.asarray(data.train.x[:2], input_dtype(data)).reshape(-1, *shape), training=True)
    return [weight for weight in model.trainable_weights if scope.get_current_value(weight) is not None]


def load(path: str, *, compiled: bool = True) -> Any:
    if not Path(path).is_file():
        raise InputError(f"no model file at {path}")
    try:
        return keras.saving.load_model(path, compile=compiled)
    except Exception as error:
        remedy = "for custom layers, load it in a function and use --model FILE.py:FUNCTION"
        raise InputError(f"cannot load {path}: {first_line(error)} ({remedy})") from None


def loss_name(model: Any) -> str:
    """The same for "mse", its function and its class."""
    loss = getattr(model, "loss", None)
    loss = loss[0] if isinstance(loss, list | tuple) and len(loss) == 1 else loss
    if isinstance(loss, str):
        try:
            loss = keras.losses.get(loss)
        except ValueError:
            raise InputError(f"Keras knows no loss {loss!r}") from None
    function = getattr(loss, "fn", loss)
    return str(getattr(function, "__name__", type(function).__name__))


def signature(model: Any) -> str:
    """Tells apart models whose weights have the same shapes."""
    parts = [f"{type(layer).__name__}:{_activation(layer)}" for layer in roles.all_layers(model)]
    return xxhash.xxh3_64_hexdigest(" ".join([*parts, loss_name(model)]).encode())


def _activation(layer: Any) -> str:
    return str(getattr(getattr(layer, "activation", None), "__name__", ""))


def architecture(model: Any) -> str | None:
    """The model without its weights, as JSON, if Keras's own parts are all that it needs. It holds no code."""
    parts = roles.all_layers(model)
    if any(type(p) is keras.layers.Lambda or not type(p).__module__.startswith("keras.") for p in parts):
        return None
    try:
        text: str = model.to_json()
    except Exception:  # whatever a user's loss or metric raises
        return None
    return None if '"__lambda__"' in text else text


def from_architecture(text: str | None) -> Any:
    """None if there is none, if it names a loss or metric of the user's own, or if it may lack a vocabulary."""
    try:
        model = keras.models.model_from_json(text) if text else None
    except (TypeError, ValueError):
        return None
    return None if model is None or roles.lookups(model) else model
