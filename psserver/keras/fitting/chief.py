"""The chief's part in a call of `fit`: it alone runs the callbacks and the validation, on the merged model."""

import contextlib
import dataclasses
import json
import math
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np

import idl
from psserver.keras import optimizers, roles
from psserver.keras.fitting import graph
from psserver.keras.fitting.changes import Changes, outdates_trace
from psserver.keras.fitting.hooks import BatchHooks, is_users
from psserver.keras.fitting.state import State
from psserver.keras.fitting.tallies import Tally
from psserver.keras.fitting.trainer import Trainer
from psserver.keras.fitting.watch import Watch
from psserver.tensors.layout import Array

Validate = Callable[[int, Any], dict[str, Any]]  # takes the epoch and the callbacks; gives the scores, or none
Fetch = Callable[[str], Array | None]


class Chief:
    def __init__(
        self, trainer: Trainer, changes: Changes, callbacks: Any, hooks: BatchHooks, validate: Validate, epochs: int
    ) -> None:
        """`callbacks` is a `CallbackList`."""
        self._trainer, self._model, self._changes, self._hooks = trainer, trainer.model, changes, hooks
        self._callbacks, self._validate, self._epochs = callbacks, validate, epochs
        self._history = callbacks._history or keras.callbacks.History()
        self.stoppers = [c for c in callbacks.callbacks if isinstance(c, keras.callbacks.EarlyStopping)]
        self._has_users = any(map(is_users, callbacks.callbacks))
        self.state, self.has_batch_hooks = State(), hooks.has_users
        self.epoch: int | None = None  # that the callbacks are in
        self.is_shared = False  # other copies are here or expected, so a change that cannot be sent is an error
        self._is_begun = False
        self._logs: dict[str, Any] = {}
        self._between: tuple[Watch, Watch] | None = None  # of the callbacks' own objects, and of large ones
        self._at_batches: Watch | None = None
        self._own_paths: set[graph.Path] = set()  # that change outside the callbacks too
        self._first_serials: set[str] = set()

    # Between epochs. Each of these gives a decision whose state is yet to be encoded.

    def begin(self, first_epoch: int, seed: int, *, is_alone: bool) -> idl.Decision:
        self.state = State(first_epoch, seed, is_alone)
        with self._watching():
            self._begin_training(resumes=False)
            self.state.first_epoch = self._model._initial_epoch or first_epoch
            return self._go_on(self.state.first_epoch)

    def extend(self, state: State, fetch: Fetch) -> idl.Decision:
        """Goes on after the last epoch of a call that had ended."""
        self._restore(state, fetch)
        self.state.slots_serial = secrets.token_hex(4)
        with self._watching():
            return self._go_on(state.epochs[-1] + 1)

    def end_epoch(self, epoch: int, tallies: list[Tally], batches: int, planned: int) -> idl.Decision:
        """Ends an epoch of which `batches` were merged into the model, and begins the next or ends the call."""
        model, trainer, state, counts = self._model, self._trainer, self.state, self._trainer.replica.state
        updates = [tally.updates for tally in tallies if len(tally.updates) == len(counts.optimizers)]
        state.steps += batches
        counts.follow(state.steps, shared=len(tallies) > 1)
        counts.anchor(np.array(state.counts) + (np.sum(updates, 0) if updates else batches), state.steps)
        roles.apply_constraints(model)
        logs = trainer.epoch_logs(tallies)
        if state.diverged or any(tally.diverged for tally in tallies):
            trainer.poison()
            logs = logs if batches else {name: self._history.history.get(name, [math.nan])[-1] for name in logs}
            logs |= (
                {"loss": math.nan}
                if np.isfinite(logs.get("loss", math.nan)) or (not batches and "loss" in logs)
                else {}
            )
            batches = max(planned, batches, self._hooks.done + 1)
        best = [stopper.best_weights for stopper in self.stoppers]
        with self._watching():
            self._hooks.finish(batches, logs, shared=len(tallies) > 1 or self.is_shared)
            getattr(model, "eval", bool)()  # on PyTorch
            scores = self._validate(epoch, self._callbacks)
            self._logs = logs | {f"val_{name}": value for name, value in scores.items()}
            self._callbacks.on_epoch_end(epoch, self._logs)
            decision = self._go_on(epoch + 1)
        decision.keep = any(stopper.best_weights is not old for stopper, old in zip(self.stoppers, best, strict=True))
        decision.scores = {name: float(value) for name, value in scores.items() if np.ndim(value) == 0}
        return decision

    def _begin_training(self, *, resumes: bool) -> None:
        if not self._is_begun:
            for callback in self._callbacks.callbacks if resumes else ():
                _go_on_writing(callback)
            self._is_begun, self._model.stop_training, self._history.epoch = True, False, []
            self._callbacks.on_train_begin()

    def _go_on(self, epoch: int) -> idl.Decision:
        model = self._model
        is_stopped = bool(model.stop_training and self._history.epoch)
        ends = is_stopped or epoch >= self._epochs
        decision = idl.Decision(epoch=epoch, ends=ends, state=b"", scores={}, keep=False, attachments=[])
        if not decision.ends:
            self._begin_epoch(epoch)
            return decision
        self.epoch, self._is_begun, self.state.was_stopped = None, False, is_stopped
        optimizers.finalize(model)
        self._callbacks.on_train_end(self._logs)
        restored = [s.best_epoch + 1 for s in self.stoppers if s.restore_best_weights and s.best_weights is not None]
        is_averaged = any(optimizer.use_ema for optimizer in self._trainer.replica.step.optimizers)
        decision.result_epoch = restored[-1] if restored else None if is_averaged else epoch
        if is_stopped and epoch < self._epochs:
            decision.cause = (
                f"{'EarlyStopping' if any(s.stopped_epoch for s in self.stoppers) else 'a callback'} stopped it"
            )
        return decision

    def _begin_epoch(self, epoch: int) -> None:
        """Begins its first batch too, so that every copy starts with what a callback sets there."""
        self.epoch, self._at_batches = epoch, None
        self._model.reset_metrics()
        self._callbacks.on_epoch_begin(epoch)
        self._hooks.begin_epoch()
        self._hooks.before(0, dict, shared=self.is_shared)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Records what the callbacks do inside, and what they have done to their own objects since the last time."""
        changes, trainer, slots = self._changes, self._trainer, self._trainer.replica.state
        own, large = self._between or self._watches()
        named = changes.names_in_callbacks() if self._hooks.has_users else ()
        found = [change for change in large.changes() if change.is_in_place and change.path[-1] in named]
        training = changes.watch(trainer.carried, quick=not self._has_users)
        counts, digest = slots.counts(), self._has_users and slots.digest()
        yield
        found += training.changes()
        has_changes = any(outdates_trace(change.path) for change in found)
        changes.record([*found, *own.changes()], must_send=self.is_shared)
        if (slots.counts() != counts).any() or digest != (self._has_users and slots.digest()):
            slots.note_loaded(counts)
            self.state.slots_serial = secrets.token_hex(4)
        trainer.refresh(self.state.steps, has_changes=has_changes)
        self._between, self._first_serials = self._watches(), changes.serials()
        self.state = dataclasses.replace(
            self.state,
            epochs=list(self._history.epoch),
            history=self._history.history,
            counts=trainer.replica.state.counts().tolist(),
            changes=changes.entries(),
            repeated=sorted(self._hooks.repeated),
            has_begun_epoch=True,
            diverged=not all(map(_is_finite, map(trainer.replica.view, range(len(trainer.replica.weights.variables))))),
        )

    def _watches(self) -> tuple[Watch, Watch]:
        changes, carried = self._changes, self._trainer.carried
        large = changes.watch(carried, quick=False) if self._hooks.has_users else Watch((), (), quick=True)
        return changes.watch_callbacks(carried), large

    # After a crash

    def _restore(self, state: State, fetch: Fetch) -> None:
        initial_epoch = self._model._initial_epoch
        self._begin_training(resumes=True)
        self._model._initial_epoch = initial_epoch  # which a backup of this very call may have moved
        self.state, self._history.epoch, self._history.history = state, list(state.epochs), state.history
        self._hooks.repeated = set(state.repeated)
        self._changes.go_back(state.changes)
        self._changes.apply(state.changes, fetch)
        self._model.stop_training, self._between = False, None
        self._trainer.refresh(state.steps, has_changes=bool(state.changes))

    def resume(self, state: State, epoch: int, fetch: Fetch) -> None:
        """Puts the callbacks at the start of this epoch."""
        self._restore(state, fetch)
        self._trainer.replica.state.anchor(state.counts or (), state.steps)
        with self._watching():
            self._begin_epoch(epoch)
        if state.has_begun_epoch:  # they have now done it twice
            self._restore(state, fetch)
            self._between, self._first_serials = self._watches(), self._changes.serials()

    # In an epoch

    @contextlib.contextmanager
    def steering(self, *, shared: bool) -> Iterator[None]:
        """Records what batch hooks change, for `steered` and for a job that resumes."""
        if not self._hooks.has_users:
            yield
            return
        self._at_batches = self._at_batches or self._changes.watch(self._trainer.carried, quick=True)
        self._own_paths |= (own := {change.path for change in self._at_batches.changes()})
        self._changes.forget(own, keep=self._first_serials)
        yield
        found = [change for change in self._at_batches.changes() if change.path not in self._own_paths]
        self._changes.record(found, must_send=shared or self.is_shared, attaches=False)

    def steered(self) -> bytes | None:
        """Tells the other copies what the batch hooks have changed in this epoch, and whether they have stopped it."""
        entries = (
            [entry for entry in self._changes.entries() if entry[1] not in self._first_serials]
            if self._at_batches
            else []
        )
        news = {"changes": entries, "repeated": sorted(self._hooks.repeated), "stops": bool(self._model.stop_training)}
        return json.dumps(news).encode() if any(news.values()) else None


def _go_on_writing(callback: Any) -> None:
    """Lets a callback find its own files, perhaps of an epoch that is to come again."""
    if isinstance(callback, keras.callbacks.CSVLogger):
        callback.append = True
    checkpointer = getattr(callback, "checkpointer", None)
    if isinstance(callback, getattr(keras.callbacks, "OrbaxCheckpoint", ())):
        for name in ("save_checkpointables", "save_checkpointables_async"):
            setattr(checkpointer, name, partial(getattr(checkpointer, name), force=True, overwrite=True))


def _is_finite(values: Array) -> bool:
    return values.dtype.kind != "f" or not values.size or bool(np.isfinite([values.min(), values.max()]).all())
