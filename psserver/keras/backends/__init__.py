"""How a model is run on the backend that Keras has loaded."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, cast

import keras

from psserver.errors import InputError
from psserver.tensors.layout import Array

NAMES = ("tensorflow", "jax", "torch")

Adjusted = Callable[[Any], AbstractContextManager[None]]  # takes the optimizers' offsets, and surrounds `train_step`


class Spec(NamedTuple):
    """A part of a batch of any size."""

    shape: tuple[int, ...]  # of one sample
    dtype: str
    is_sparse: bool = False


class Step(NamedTuple):
    run: Callable[[Array, Any], Any]  # takes the optimizers' offsets and a batch; gives Keras's logs
    # It builds what is unbuilt, and trains nothing. It is also told whether batches differ in size.
    trace: Callable[[Array, Any, bool], object] = lambda *_: None
    has_fixed_seeds: Callable[[], bool] = lambda: False


class Backend(Protocol):
    def compiled(self, function: Callable[..., Any], signature: Sequence[Spec]) -> Callable[..., Any]:
        """Compiles a function of a batch that trains nothing."""

    def view(self, variable: Any) -> Array:
        """Gives a variable's value, which may share its memory until the next step."""

    def assign(self, variable: Any, array: Array) -> None: ...

    def add(self, variable: Any, change: Array) -> None: ...

    def training_step(self, model: Any, adjusted: Adjusted, signature: Sequence[Spec] | None, seed: int | None) -> Step:
        """Compiles the model's own step as `fit` does. It leaves the state in the variables."""

    def epoch_iterator(self, model: Any, **data: Any) -> Any: ...

    def sliced(self, sliceable: Any, indices: Array) -> Any:
        """Takes these rows of one of `fit`'s arrays, in the form that the step needs."""


@functools.cache
def current() -> Backend:
    if (name := keras.backend.backend()) not in NAMES:
        raise InputError(f"Keras's backend is {name}, expected tensorflow, jax or torch")
    return cast(Backend, importlib.import_module(f"{__name__}.{name}"))
