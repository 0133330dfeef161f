"""One copy's steps in an epoch, with the callbacks' batch hooks around them."""

import contextlib
import json
import logging
from typing import Any

from psserver.client.epochs import EpochDriver
from psserver.client.fits import ScriptWorker
from psserver.errors import InputError
from psserver.keras.fitting.arguments import Arguments
from psserver.keras.fitting.changes import Changes, keyed
from psserver.keras.fitting.chief import Chief
from psserver.keras.fitting.feeds import Feed
from psserver.keras.fitting.hooks import BatchHooks
from psserver.keras.fitting.state import State
from psserver.keras.fitting.trainer import Trainer

log = logging.getLogger(__name__)

_SLOW_STREAM, _NOTICEABLE_SECONDS = 0.2, 1.0


class Loop:
    def __init__(self, worker: ScriptWorker, trainer: Trainer, changes: Changes, arguments: Arguments) -> None:
        self._worker, self._trainer, self._changes, self._arguments = worker, trainer, changes, arguments
        self._model, self.has_trained, self._has_named_stream = trainer.model, False, False
        self.use_callbacks(None)

    def use_callbacks(self, callbacks: Any | None) -> BatchHooks:
        """Runs the hooks of the chief's `CallbackList` from now on, or else only those that every copy repeats."""
        self.hooks = BatchHooks(self._model, keyed(self._arguments.callbacks), callbacks, self._arguments.batches)
        return self.hooks

    def repeat(self, keys: list[str], state: State) -> None:
        """Has this copy run the batch hooks of these callbacks too, from the chief's state of them."""
        roots = self._changes.roots
        if lacking := [key for key in keys if key not in roots]:
            name = lacking[0].partition(" ")[0]
            raise InputError(f"the chief's {name} changes trainable weights at each batch, so every copy needs it")
        for key in (key for key in keys if key not in self.hooks.repeated):
            roots[key].set_model(self._model)
            roots[key].set_params(self._arguments.params)
            own = [entry for entry in state.changes if entry[0][0] == key]
            self._changes.apply(own, self._worker.attachment, [key])
            self.hooks.repeated.add(key)

    def train(self, driver: EpochDriver, feed: Feed, epoch: int, state: State, chief: Chief | None) -> None:
        """Trains until the epoch has no batch left to merge."""
        hooks, trainer, stopwatch, is_cut = self.hooks, self._trainer, self._worker.session.stopwatch, False
        steering = chief.steering if chief is not None else lambda shared: contextlib.nullcontext()
        for index, _, progress, workers in driver.of_epoch(epoch, feed.prefetch):
            position = index if driver.own is None else progress  # among the batches of all copies
            if chief is None and driver.steering is not None:
                self._follow(json.loads(driver.steering), state)
                driver.steering = None
            is_stopped, shared = self._model.stop_training and position > 0, workers > 1
            with stopwatch.measure("data"):
                batch = None if is_stopped else feed.batch(index, driver.upcoming())
            if batch is None:  # its position is committed all the same, as the lease is whole
                if not is_cut:
                    self._worker.cut(epoch, 0 if is_stopped else feed.length)
                driver.is_timed, is_cut = False, True
                continue
            # Callbacks have heard of a batch that comes back from a lost worker.
            goes_on, is_heard = True, position >= hooks.done and (chief is not None or hooks.repeated)
            if is_heard:
                with steering(shared=shared):
                    goes_on = hooks.before(position, lambda: trainer.logs(may_try=hooks.need_logs), shared=shared)
            if goes_on:
                with stopwatch.measure("compute"):
                    driver.is_timed = trainer.train(batch, position, state.steps + progress, workers)
                self.has_trained = True
                if is_heard:
                    with steering(shared=shared):
                        hooks.after(trainer.replica.logs)
            if chief is not None and shared:
                driver.steering = chief.steered()
            if hooks.repeated or (chief is not None and chief.has_batch_hooks):
                trainer.refresh(state.steps + progress + 1, has_changes=False)
        if chief is not None and chief.is_shared and driver.own is None:
            self._name_slow_stream()

    def _name_slow_stream(self) -> None:
        cause, timings = self._arguments.source.unsplit, self._worker.session.stopwatch.timings()
        if cause and not self._has_named_stream and {"data", "compute"} <= timings.keys():
            waited = timings["data"].total / (timings["data"].total + timings["compute"].total)
            if waited > _SLOW_STREAM and timings["data"].total > _NOTICEABLE_SECONDS:
                self._has_named_stream = True
                log.warning(
                    "warning: steps wait %.0f%% of their time for data, of which every copy reads all, %s",
                    100 * waited,
                    cause,
                )

    def _follow(self, news: dict[str, Any], state: State) -> None:
        """Takes over what the chief's batch hooks have done."""
        self.repeat(news["repeated"], state)
        self._changes.apply(news["changes"], self._worker.attachment, ())
        self._model.stop_training = news["stops"]
        self._trainer.refresh(state.steps + self.hooks.done, has_changes=False)
