"""How a model is run on the backend that Keras has loaded."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import keras

from psserver.keras.backends import portable, tensorflow
from psserver.tensors.layout import Array

Step = Callable[[float, Array, Array], Any]  # takes the job's progress and a batch; gives a loss, or None


class Backend(Protocol):
    LOSS_IS_A_RUNNING_MEAN: bool  # since the model's metrics were reset

    def compiled(self, function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
        """A function of a batch that trains nothing."""

    def view(self, variable: Any) -> Array:
        """Its value, which may share the variable's memory until the next step."""

    def assigner(self, variables: Sequence[Any], *, add: bool) -> Callable[[Sequence[Array]], None]: ...

    def training_step(self, model: Any, progress: Sequence[Any], signature: Sequence[Any]) -> Step:
        """Keras's own, with the optimizer as it is now. It first sets the variables in `progress`."""


def current() -> Backend:
    return tensorflow if keras.backend.backend() == "tensorflow" else portable
