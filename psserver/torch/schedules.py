"""Keeps a loop's schedulers at the job's pace. One that steps only between epochs is left alone."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from psserver.errors import InputError
from psserver.torch.optimizers import Optimizers
from psserver.torch.values import sendable


def _count(scheduler: Any) -> int:
    return int(scheduler.last_epoch) if hasattr(scheduler, "last_epoch") else _count(scheduler._schedulers[0])


def _parts(scheduler: Any) -> list[Any]:
    return [scheduler, *(part for inner in getattr(scheduler, "_schedulers", ()) for part in _parts(inner))]


def state_of(scheduler: Any) -> list[dict[str, Any]]:
    return [sendable({k: v for k, v in vars(part).items() if k != "optimizer"}) for part in _parts(scheduler)]


def restore(scheduler: Any, state: Sequence[dict[str, Any]]) -> None:
    for part, own in zip(_parts(scheduler), state, strict=True):
        kinds = {name: type(vars(part)[name]) for name in own if isinstance(vars(part).get(name), dict)}
        vars(part).update(
            {name: kinds[name](value) if name in kinds else value for name, value in copy.deepcopy(own).items()}
        )


class Schedules:
    def __init__(self, schedulers: Sequence[Any], optimizers: Optimizers) -> None:
        for scheduler in schedulers:
            if not (hasattr(scheduler, "last_epoch") or hasattr(scheduler, "_schedulers")):
                raise InputError(
                    f"join was given a {type(scheduler).__name__}, expected one of torch.optim.lr_scheduler"
                )
        self.all, self._optimizers = schedulers, optimizers
        self.follows_job = False  # the loop has a count of the job's steps, by which it may set a rate itself
        self._batches = 0
        self.steps = [0] * len(schedulers)  # that this copy's loop has made
        self._rates = [0.0] * len(schedulers)  # steps for each batch

    def expect_steps(self, stepped: Sequence[Any]) -> None:
        """Hears that these step with each batch, so that a copy's very first has the job's rate too."""
        self._rates = [
            1.0 if any(each is own for own in stepped) else rate
            for each, rate in zip(self.all, self._rates, strict=True)
        ]

    def begin_epoch(self) -> None:
        self._first = [_count(each) for each in self.all]
        self._states, self._settings = list(map(state_of, self.all)), self._optimizers.settings()
        self._is_first_batch = True

    @property
    def has_stepped(self) -> bool:
        """Whether any has stepped in this epoch."""
        return [_count(each) for each in self.all] != self._first

    def rewind(self) -> None:
        """Brings them and the optimizers' settings back to the epoch's start."""
        self._optimizers.take_settings(self._settings)
        for scheduler, state in zip(self.all, self._states, strict=True):
            restore(scheduler, state)

    def _move(self, steps: Sequence[int], *, goes_back: bool) -> None:
        """Brings each to so many steps into the epoch."""
        targets = [first + own for first, own in zip(self._first, steps, strict=True)]
        if goes_back and any(_count(each) > target for each, target in zip(self.all, targets, strict=True)):
            self.rewind()
        for scheduler, target in zip(self.all, targets, strict=True):
            if (behind := min(target, getattr(scheduler, "total_steps", target)) - _count(scheduler)) > 0:
                with warnings.catch_warnings(action="ignore"):  # that the optimizer has made no step yet
                    for _ in range(behind):
                        scheduler.step()

    def before_batch(self, progress: int) -> None:
        # OneCycleLR raises past its last step, which a batch that comes back from a lost worker would take it to.
        is_over = any(_count(each) >= getattr(each, "total_steps", float("inf")) for each in self.all)
        self._move([int(rate * progress + 1e-6) for rate in self._rates], goes_back=is_over)
        self._counts, self._given = [_count(each) for each in self.all], self._learning_rates()

    def _learning_rates(self) -> list[float]:
        return [float(group["lr"] or 0) for group in self._optimizers.groups()]

    def after_batch(self, *, shared: bool) -> bool:
        """Counts the steps that a batch has made. Returns whether there were any."""
        self._batches, has_stepped = self._batches + 1, False
        for place, (scheduler, before) in enumerate(zip(self.all, self._counts, strict=True)):
            if (made := _count(scheduler) - before) > 0:
                if shared and isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                    raise InputError("ReduceLROnPlateau steps inside an epoch, by one copy's loss; step it after one")
                self.steps[place] += made
                self._rates[place], has_stepped = self.steps[place] / self._batches, True
        is_first, self._is_first_batch = self._is_first_batch, False
        if shared and not (has_stepped or is_first) and self._learning_rates() != self._given:
            has_other = not self.all and any("initial_lr" in group for group in self._optimizers.groups())
            if has_other or not self.follows_job:
                raise InputError(
                    "the loop changes the learning rate inside an epoch, by a count of this copy's batches alone; "
                    "give join a scheduler that steps with each batch, or set the rate by a counter as in `step += 1`"
                )
        return has_stepped

    def end_epoch(self, steps: Sequence[int]) -> None:
        """Leaves each as all copies' steps would have."""
        self._move(steps, goes_back=True)
