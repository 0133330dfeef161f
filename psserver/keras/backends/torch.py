"""PyTorch, which runs the step as it is written."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import torch
from keras.src.backend.torch.trainer import TorchEpochIterator

from psserver.keras.backends import Adjusted, Step, portable
from psserver.keras.backends.portable import add, assign, view
from psserver.tensors.layout import Array

__all__ = ["add", "assign", "compiled", "epoch_iterator", "sliced", "training_step", "view"]


def compiled(function: Callable[..., Any], signature: Sequence[Any]) -> Callable[..., Any]:
    without_gradients: Callable[..., Any] = torch.no_grad()(portable.compiled(function, signature))
    return without_gradients


def training_step(model: Any, adjusted: Adjusted, signature: Sequence[Any] | None, seed: int | None) -> Step:
    built = False

    def build(offsets: Array, batch: Any) -> None:
        nonlocal built
        model._symbolic_build(data_batch=batch)
        model.make_train_function()
        built = True

    def run(offsets: Array, batch: Any) -> Any:
        batch = keras.tree.map_structure(keras.ops.convert_to_tensor, batch, none_is_leaf=False)
        if not built:
            build(offsets, batch)
        if not model.training:  # `evaluate` and `predict` leave it so
            model.train()
        with adjusted(torch.tensor(offsets)):
            return model.train_function([batch])

    return Step(run, lambda offsets, batch, _: build(offsets, batch))


def epoch_iterator(model: Any, **data: Any) -> Any:
    return TorchEpochIterator(**data)


def sliced(sliceable: Any, indices: Array) -> Any:
    return sliceable.convert_to_torch_compatible(sliceable[indices])
