"""How a model is run on the backend that Keras has loaded."""

import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

import keras

from psserver.errors import InputError
from psserver.tensors.layout import Array

NAMES = ("tensorflow", "jax", "torch")

Adjusted = Callable[[Any], AbstractContextManager[None]]  # takes the job's progress, and surrounds `train_step`


class Step(NamedTuple):
    run: Callable[[int, Any], Any]  # takes the job's progress and a batch; gives Keras's logs
    trace: Callable[[Any], object] = lambda _: None  # for such a batch, which builds what is unbuilt and trains nothing


class Backend(Protocol):
    def compiled(self, function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
        """A function of a batch that trains nothing."""

    def view(self, variable: Any) -> Array:
        """Its value, which may share the variable's memory until the next step."""

    def assigner(self, variables: Sequence[Any], *, add: bool) -> Callable[[Sequence[Array]], None]: ...

    def training_step(self, model: Any, adjusted: Adjusted, signature: Sequence[Any] | None) -> Step:
        """The model's own, compiled as under `fit`. It leaves the state in the variables."""

    def epoch_iterator(self, model: Any, **data: Any) -> Any: ...

    def sliced(self, sliceable: Any, indices: Array) -> Any:
        """These rows of one of `fit`'s arrays, as the step takes them."""


def current() -> Backend:
    if (name := keras.backend.backend()) not in NAMES:
        raise InputError(f"Keras's backend is {name}, expected tensorflow, jax or torch")
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
