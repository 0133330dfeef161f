"""The chief's part in a call of `fit`: it alone runs the callbacks and the validation, on the merged model."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

import idl
from psserver.client.fits import Copy
from psserver.config import usercode
from psserver.keras import optimizers, roles
from psserver.keras.fitting import state
from psserver.keras.fitting.state import State
from psserver.keras.fitting.trainer import Trainer
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

Validate = Callable[[int, Any], dict[str, Any]]  # takes the epoch and the callbacks; gives the scores, or none


class Chief:
    def __init__(self, copy: Copy, trainer: Trainer, callbacks: Any, validate: Validate, epochs: int) -> None:
        """`callbacks` is a `CallbackList`."""
        self._copy, self._trainer, self._model = copy, trainer, trainer.model
        self._callbacks, self._validate, self._epochs = callbacks, validate, epochs
        self._history = callbacks._history or keras.callbacks.History()
        self._stoppers = [c for c in callbacks.callbacks if isinstance(c, keras.callbacks.EarlyStopping)]
        self._begun = self._has_template = False
        self._epoch: int | None = None  # that the callbacks are in
        self._batches = self._steps = 0  # that they have heard of in this epoch, and in the earlier ones
        self._logs: dict[str, Any] = {}

    def begin(self, *, resumes: bool = False) -> None:
        if not self._begun:
            for callback in self._callbacks.callbacks:
                if resumes and isinstance(callback, keras.callbacks.CSVLogger):
                    callback.append = True
            self._begun, self._model.stop_training = True, False
            self._history.epoch = []
            self._callbacks.on_train_begin()

    def resume(self, standing: idl.Standing, epoch: int) -> None:
        """Puts the callbacks at the start of this epoch, if a crash has left them elsewhere."""
        if self._epoch == epoch:
            return
        self.begin(resumes=True)
        saved = State.decode(standing.state or b"")
        saved.restore(self._history, self._callbacks.callbacks)
        self._trainer.learning_rates, self._steps = saved.learning_rates, saved.steps
        if standing.kept:
            for stopper in (each for each in self._stoppers if each.restore_best_weights):
                stopper.best_weights = self._copy.result()[1]
        self._model.stop_training = False
        self._begin_epoch(epoch)

    def _begin_epoch(self, epoch: int) -> None:
        self._epoch, self._batches = epoch, 0
        self._callbacks.on_epoch_begin(epoch)

    def before_batch(self, position: int) -> None:
        """Callbacks hear of every batch of the cluster, in order, so that those that count them count right."""
        self._catch_up(position)
        self._callbacks.on_train_batch_begin(self._batches)

    def after_batch(self) -> None:
        self._callbacks.on_train_batch_end(self._batches, self._trainer.logs)
        self._batches += 1

    def hears_of(self, position: int) -> bool:
        """Not of a batch that comes back from a lost worker."""
        return position >= self._batches

    def _catch_up(self, batches: int) -> None:
        while self._batches < batches and not self._model.stop_training:
            self._callbacks.on_train_batch_begin(self._batches)
            self.after_batch()

    def decide(self, standing: idl.Standing) -> None:
        """Ends the epoch before `standing.epoch`, if there was one, and begins that one or ends the call."""
        model, trainer, epoch = self._model, self._trainer, standing.epoch
        merged, scores = self._copy.exact_weights(), dict[str, Any]()
        trainer.load(merged)
        if standing.trained:
            roles.apply_constraints(model)
            self.resume(standing, epoch - 1)
        else:
            self.begin()
        if not self._has_template:
            self._store_model(is_result=False)
            self._has_template = True
        best = [stopper.best_weights for stopper in self._stoppers]
        if standing.trained:
            self._logs = trainer.epoch_logs(np.frombuffer(standing.metrics or b"", "<f8"))
            trainer.logs = trainer.logs or self._logs
            self._catch_up(standing.batches)
            scores = self._validate(epoch - 1, self._callbacks)
            self._logs |= {f"val_{name}": value for name, value in scores.items()}
            self._steps += self._batches
            self._callbacks.on_epoch_end(epoch - 1, self._logs)
        keep = any(stopper.best_weights is not old for stopper, old in zip(self._stoppers, best, strict=True))
        if ends := bool(model.stop_training) or epoch >= self._epochs:
            self._end()
        saved = self._state(ends=ends)
        if not ends:
            self._begin_epoch(epoch)
        self._publish_changes(merged)
        self._copy.decide(
            idl.Decision(
                epoch=epoch,
                ends=ends,
                state=saved,
                learning_rates=trainer.learning_rates,
                scores={name: float(value) for name, value in scores.items() if np.ndim(value) == 0},
                keep=keep,
            )
        )

    def _end(self) -> None:
        model, self._epoch = self._model, None
        if model.optimizer is not None and keras.ops.convert_to_numpy(optimizers.unwrapped(model.optimizer).iterations):
            model.optimizer.finalize_variable_values(model.trainable_weights)
        self._callbacks.on_train_end(self._logs)
        self._begun = False
        self._store_model(is_result=True)
        self._copy.report()

    def _state(self, *, ends: bool) -> bytes:
        history, counters = self._history, state.counters(self._callbacks.callbacks)
        rates, generators = self._trainer.learning_rates, state.generators() if ends else None
        return State(history.epoch, history.history, counters, rates, self._steps, generators).encode()

    def _publish_changes(self, merged: list[Array]) -> None:
        """Whatever the callbacks have done to the weights holds for all."""
        now = enumerate(self._trainer.weights.read())
        if changed := {position: array for position, array in now if not np.array_equal(array, merged[position])}:
            self._copy.replace(changed)

    def _store_model(self, *, is_result: bool) -> None:
        with tempfile.TemporaryDirectory(prefix="psserver-") as folder:
            try:
                with warnings.catch_warnings(action="ignore"):  # about a file that the script did not ask for
                    self._model.save(path := Path(folder, "model.keras"))
            except Exception as error:  # whatever the user's layers raise
                if not is_result:
                    log.warning("warning: the job will have no model.keras: %s", usercode.explain(error))
                return
            self._copy.store_model(path.read_bytes(), is_result=is_result)
