"""The PyTorch side. `join` is public. Nothing here imports TensorFlow or Keras."""

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from psserver.config import script
from psserver.config.spec import Source

__all__ = ["join"]

T = TypeVar("T")


class Job(Protocol):
    @property
    def is_chief(self) -> bool:
        """Whether this is the one copy that should write the script's files."""

    def epochs(self, start: int, stop: int | None = None, /) -> Iterable[int]:
        """Gives the epochs of `range(start, stop)` that are still to train."""

    def batches(self, loader: Iterable[T], *, own_data: bool = False) -> Iterable[T]:
        """Gives this copy's share of an epoch. After the last batch, every copy has the same merged model."""


class _Alone:
    is_chief = True

    def epochs(self, start: int, stop: int | None = None, /) -> Iterable[int]:
        return range(start) if stop is None else range(start, stop)

    def batches(self, loader: Iterable[T], *, own_data: bool = False) -> Iterable[T]:
        return loader


def join(model: Any, optimizer: Any, scheduler: Any = None, *, cluster: Source | None = None) -> Job:
    """Shares a training loop with the other copies of this script. Each of the three may be a list.

    The cluster is `cluster`, or else that of `psctl run`. With neither, the loop runs as it is written.
    """
    if cluster is None and script.placement() is None:
        return _Alone()
    from psserver.torch.loop import SharedLoop

    return SharedLoop(model, optimizer, scheduler, cluster)
