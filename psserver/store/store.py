"""A coordinator and a shard as one store.

The caller runs `initialize`, `upload` and `checkpoint` one at a time: that is the one writer.
Arithmetic goes through `run`, which may use another thread; decisions stay on the caller's.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import idl
from idl.plain import from_plain, to_plain
from psserver.errors import InputError, PSError
from psserver.layout import Array, Layout
from psserver.store.checkpoint import Checkpoint
from psserver.store.coordinator import Coordinator
from psserver.store.sessions import Session
from psserver.store.shard import Published, Shard
from psserver.store.update import Update

T = TypeVar("T")


class Run(Protocol):
    def __call__(self, work: Callable[[], T], /) -> T: ...


def inline(work: Callable[[], T], /) -> T:
    return work()


class Store:
    def __init__(self, coordinator: Coordinator, run: Run = inline) -> None:
        self.coordinator = coordinator
        self._run = run
        self._weights: Published | None = None
        self._shard: Shard | None = None

    @property
    def initialized(self) -> bool:
        return self._weights is not None

    @property
    def weights(self) -> Published:
        if self._weights is None:
            raise PSError("the ps has no weights yet; a client must call initialize", idl.ErrorCode.NOT_READY)
        return self._weights

    def initialize(self, layout: Layout, arrays: Sequence[Array]) -> bool:
        """True for the first caller, whose arrays the store now owns."""
        if self._weights is not None:
            if difference := layout.difference_by_name(self._weights.layout):
                raise InputError(f"the ps already holds different weights: {difference}")
            return False
        weights = Published.first(layout, self.coordinator.version, arrays)
        self._shard = self._run(lambda: Shard(self.coordinator.rules.optimizer, weights))
        self._weights = weights
        return True

    def upload(self, session: Session, update: Update) -> idl.Receipt:
        coordinator, shard = self.coordinator, self._shard
        assert shard is not None
        if (receipt := coordinator.screen(session, update)) is not None:
            return receipt
        if update.kind == idl.Kind.PARAMETERS:
            if coordinator.step_is_open:
                self._close_step(shard)  # those gradients were promised a place
            coordinator.admit(session, update)
            self._publish(self.weights.successor(update.arrays, replaced=True))
        else:
            coordinator.admit(session, update)
            self._run(lambda: shard.gather(update))
            if coordinator.step_is_full:
                self._close_step(shard)
        assert session.receipt is not None
        return session.receipt

    def _close_step(self, shard: Shard) -> None:
        weights, rate = self.weights, self.coordinator.learning_rate
        self._publish(self._run(lambda: shard.apply(weights, rate)))

    def _publish(self, weights: Published) -> None:
        self._weights = weights
        self.coordinator.commit(weights.version)

    def checkpoint(self, job: dict[str, Any]) -> Checkpoint:
        """A state that later uploads cannot change, so it can be written while training goes on."""
        weights, shard = self.weights, self._shard
        assert shard is not None
        state = {
            "job": job,
            "generation": weights.version.generation,
            "layout": to_plain(weights.layout.message()),
            "counts": list(shard.counts),
            "coordinator": self.coordinator.save(),
        }
        slots = self._run(lambda: [slot.copy() for tensor in shard.slots for slot in tensor])
        return Checkpoint(state, [*weights.arrays, *slots])

    def restore(self, checkpoint: Checkpoint) -> None:
        """The caller has checked that the checkpoint is of this job."""
        layout = layout_of(checkpoint)
        self.coordinator.restore(checkpoint.state["coordinator"])
        self.initialize(layout, checkpoint.arrays[: len(layout)])
        assert self._shard is not None
        self._shard.counts = list(checkpoint.state["counts"])
        slots = (slot for tensor in self._shard.slots for slot in tensor)
        for slot, saved in zip(slots, checkpoint.arrays[len(layout) :], strict=True):
            slot[:] = saved


def layout_of(checkpoint: Checkpoint) -> Layout:
    return Layout.of(from_plain(idl.Tensor, tensor) for tensor in checkpoint.state["layout"])


def progress_of(checkpoint: Checkpoint) -> tuple[int, int]:
    """Its steps, and its applied samples of the job's data."""
    saved = checkpoint.state["coordinator"]
    return saved["step"], saved["cursor"] - sum(stop - start for start, stop in saved["unapplied"])
