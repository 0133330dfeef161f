"""A worker's copy of a PyTorch model in rounds. The user's own loop makes the steps."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules.batchnorm import _NormBase

from psserver.optim import merge
from psserver.optim.carry import Rule
from psserver.tensors.layout import Array
from psserver.torch import iterates
from psserver.torch.bounds import Bounds
from psserver.torch.freezing import Freezing
from psserver.torch.hyperparameters import Hyperparameters, Reach, Record
from psserver.torch.optimizers import Optimizers
from psserver.torch.probe import Probe
from psserver.torch.schedules import Schedules
from psserver.torch.shadows import AverageWatch, Holders
from psserver.torch.tensors import Tensors


class TorchReplica(Tensors):
    must_finish, most_momentum = False, 1.0

    def __init__(
        self, model: Any, optimizers: Sequence[Any], schedulers: Sequence[Any], momentum: float | None
    ) -> None:
        """`momentum` is `--momentum`."""
        self.optimizers = Optimizers(optimizers, momentum)
        self.schedules = Schedules(schedulers, self.optimizers)
        super().__init__(model, optimizers)
        self.take_loss: Callable[[], float | None] = lambda: None
        self.reach = Reach()
        self.holders: Holders | None = None  # of what may follow the weights at this copy's own pace
        self.hyperparameters: Hyperparameters
        self.freezing: Freezing
        self._averages: AverageWatch | None = None
        self._probe, self.bounds = Probe(self), Bounds(self)
        self._after_batch: Callable[[], None]
        self._norms: dict[Any, float | None] = {}  # with their own momentum
        self._is_shared, self._position = False, 0

    @contextlib.contextmanager
    def epoch(self, *, is_shared: bool) -> Iterator[None]:
        norms = (each for each in self.model.modules() if isinstance(each, _NormBase) and each.momentum != 0)
        self._norms = {each: each.momentum for each in norms if (each.momentum or 0) < merge.SHARED_BLEND}
        self.schedules.begin_epoch()
        self.bounds.begin_epoch(is_shared=is_shared)
        self.hyperparameters = Hyperparameters(self.optimizers.groups(), self.model, self.reach, is_shared=is_shared)
        known = {id(each) for each in self._parameters() if each.is_floating_point()}
        parameters = {place.name: place.tensor for place in self.places if id(place.tensor) in known}
        self.freezing = Freezing(parameters, is_shared=is_shared)
        self._averages = AverageWatch(self.holders, self.model) if is_shared and self.holders else None
        try:
            with self.optimizers.sharing(self.bounds.after_step), contextlib.closing(self.freezing):
                yield
        finally:
            self._share_norms(is_shared=False)

    def _share_norms(self, *, is_shared: bool) -> None:
        """Has BatchNorm's statistics keep up with the merged weights."""
        for norm, own in self._norms.items() if is_shared != self._is_shared else ():
            norm.momentum = merge.SHARED_BLEND if is_shared else own
        self._is_shared = is_shared

    def before_batch(self, position: int, progress: int, workers: int) -> None:
        self.optimizers.workers, self._position = workers, position
        self._share_norms(is_shared=workers > 1)
        self.hyperparameters.apply(position, with_groups=not self.schedules.has_stepped)
        self.schedules.before_batch(progress)
        self.hyperparameters.before_batch()
        self._after_batch = self._probe.before_batch()

    def after_batch(self) -> None:
        self.touch()
        has_stepped = self.schedules.after_batch(shared=self._is_shared)
        self.hyperparameters.after_batch(self._position, with_groups=not has_stepped)
        self.freezing.after_batch(self._position)
        if self._averages is not None:
            self._averages.after_batch()
        self.bounds.after_batch()
        self._after_batch()

    def end_epoch(self, steps: Sequence[int], records: Sequence[Record]) -> None:
        """Leaves the hyperparameters and the schedulers as all copies' steps would have."""
        numbers = self.hyperparameters
        numbers.record = {}
        numbers.hear(records)
        if with_groups := numbers.sets_groups():  # as a warm-up does before a scheduler takes over
            self.schedules.rewind()
        numbers.apply(math.inf, with_groups=with_groups)
        self.schedules.end_epoch(steps)

    def write(self, arrays: Mapping[int, Array]) -> None:
        self._move_iterates(arrays, lambda position: arrays[position] - self.view(position))
        super().write(arrays)

    def add(self, changes: Mapping[int, Array]) -> None:
        self._move_iterates(changes, changes.__getitem__)
        super().add(changes)

    def _move_iterates(self, positions: Iterable[int], change: Callable[[int], Array]) -> None:
        for optimizer in filter(iterates.names, self.optimizers.all):
            for position in positions:
                for slot in iterates.of(optimizer, self.places[position].tensor):
                    slot.data += torch.tensor(change(position)).to(slot)

    def rules(self, positions: Sequence[int]) -> dict[int, Rule | None]:
        return self._probe.rules(positions)

    def slots(self) -> Array | None:
        return self.optimizers.pack()

    def load_slots(self, data: Array) -> None:
        self.optimizers.unpack(data)

    def drop_momentum(self) -> None:
        for optimizer in self.optimizers.all:
            names = {"exp_avg", "momentum_buffer"}.difference(iterates.names(optimizer))
            for slot in (own.get(name) for own in iterates.slots_by_weight(optimizer).values() for name in names):
                if isinstance(slot, torch.Tensor):
                    slot.zero_()

    def squares(self) -> Array:
        parts = [
            (slot.detach().float().cpu() / share).numpy().ravel() for slot, share in self.optimizers.second_moments()
        ]
        return np.concatenate([np.zeros(0, np.float32), *parts])

    def load_squares(self, squares: Array) -> None:
        for slot, share in self.optimizers.second_moments():
            own, squares = np.split(squares, [slot.numel()])
            slot.copy_(torch.from_numpy(own * share).view_as(slot))

    def finish(self) -> None:
        pass
