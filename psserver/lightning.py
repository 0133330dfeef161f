"""A Lightning strategy that shares `Trainer.fit` with the other copies of the script.

Every copy validates the merged model, and the chief alone logs and saves. Each step at which one of those is due ends a
span, so that the model is merged then.
"""

import contextlib
import math
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from psserver.config import script
from psserver.config.spec import Source
from psserver.errors import InputError
from psserver.torch import frames, spans, totals, values
from psserver.torch.call import Call
from psserver.torch.hyperparameters import Reach
from psserver.torch.loop import worker_for
from psserver.torch.replica import TorchReplica
from psserver.torch.spans import Span

__all__ = ["RoundsStrategy"]

_ENDLESS = 1 << 30  # updates
_PATHS = ("dirpath", "_last_checkpoint_saved")


class RoundsStrategy(strategies.SingleDeviceStrategy):  # type: ignore[misc]
    def __init__(self, *, cluster: Source | None = None) -> None:
        """The cluster is `cluster`, or else that of `psctl run`. With neither, it trains on one device."""
        super().__init__()
        self._cluster, self._is_chief = cluster, not script.rank()
        self._training: _Training | None = None

    @property
    def is_global_zero(self) -> bool:
        return self._is_chief

    @property
    def root_device(self) -> Any:
        """The first device of the Trainer's accelerator. `psctl run` shows each copy only its own GPU."""
        return (
            self.accelerator.get_parallel_devices(self.accelerator.parse_devices(1))[0]
            if self.accelerator
            else super().root_device
        )

    def setup_environment(self) -> None:
        rank_zero_only.rank = int(not self._is_chief)
        super().setup_environment()

    def on_train_start(self) -> None:
        if self._cluster is not None or script.placement() is not None:
            self._training = _Training(self)

    def on_train_end(self) -> None:
        if self._training is not None:
            self._training.end()

    def teardown(self) -> None:
        if self._training is not None:
            self._training.close()
        self._training = None
        super().teardown()


class _Fetched:
    """Gives Lightning's loop one batch."""

    def __init__(self, batch: Any, *, done: bool) -> None:
        self._batch, self.done = batch, done

    def __next__(self) -> tuple[Any, int, int]:
        return self._batch, 0, 0


class _Training:
    """One call of `Trainer.fit`. It takes the place of the loop over an epoch's batches."""

    def __init__(self, strategy: RoundsStrategy) -> None:
        self._strategy, self._module = strategy, strategy.lightning_module
        self._trainer = trainer = self._module.trainer
        self._loop, self._group = trainer.fit_loop.epoch_loop, trainer.accumulate_grad_batches
        self._batches = trainer.num_training_batches
        self._refuse()
        self._updates = math.ceil(self._batches / self._group)
        every, checks = [self._updates], trainer.val_check_batch if trainer.enable_validation else self._batches
        saves = (each._every_n_train_steps for each in trainer.checkpoint_callbacks)
        every += [each for each in saves if each]
        per_epoch = [math.ceil(checks / self._group)] * (checks != self._batches)
        if trainer.check_val_every_n_epoch is None:
            every, per_epoch = every + per_epoch, []
        first = (
            trainer.current_epoch * self._updates
            + self._loop.batch_progress.current.completed % self._batches // self._group
        )
        self._per_update = len(trainer.optimizers)  # what `global_step` gains
        steps = (
            first + math.ceil((trainer.max_steps - trainer.global_step) / self._per_update)
            if trainer.max_steps >= 0
            else _ENDLESS
        )
        epochs = trainer.max_epochs * self._updates if trainer.max_epochs >= 0 else _ENDLESS
        self._spans = spans.cut(first, min(steps, epochs, first + 100_000 * min(every + per_epoch)), every, per_epoch)
        self._is_between = False  # an epoch has run to its end
        self._first, self._first_step = first, trainer.global_step
        worker = worker_for(strategy._cluster, self._module)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        replica = TorchReplica(self._module, trainer.optimizers, schedulers, worker.job.momentum)
        replica.schedules.follows_job, replica.holders = True, self.holders
        replica.reach = Reach(callbacks=list(filter(frames.is_users, trainer.callbacks)))
        replica.schedules.expect_steps(
            [
                each.scheduler
                for each in trainer.lr_scheduler_configs
                if each.interval == "step" and each.frequency == 1 and self._module.automatic_optimization
            ]
        )
        self._loss: Any = None
        replica.take_loss = lambda: None if self._loss is None else float(self._loss)
        self._call = Call(worker, replica, self, range(len(self._spans)), [self._loader()])
        self._numbers, self._logged = self._call.epochs(), first
        self._number = next(self._numbers, None)
        strategy._is_chief, rank_zero_only.rank = worker.is_chief, int(not worker.is_chief)
        self._jump()
        vars(self._loop)["run"] = self._run_epoch
        vars(trainer.fit_loop)["on_iteration_done"] = self._between_epochs

    def _refuse(self) -> None:
        trainer = self._trainer
        averaging = (callbacks.StochasticWeightAveraging, getattr(callbacks, "WeightAveraging", ()))
        refusals = {
            "its training data is no single loader with a length; combine the sets, or give limit_train_batches": (
                len(trainer.fit_loop._combined_loader.flattened) != 1 or not 0 < self._batches < math.inf
            ),
            "training_step reads dataloader_iter; let it take a batch": (
                "Iter" in type(trainer.fit_loop._data_fetcher).__name__
            ),
            "val_check_interval is a time; give a number of batches": getattr(trainer, "_val_check_time_interval", 0),
            "GradientAccumulationScheduler changes an update's length; use accumulate_grad_batches": any(
                isinstance(each, callbacks.GradientAccumulationScheduler) for each in trainer.callbacks
            ),
            "a callback averages the weights outside the module; keep the average in the module": any(
                isinstance(each, averaging) for each in trainer.callbacks
            ),
        }
        if causes := [cause for cause, applies in refusals.items() if applies]:
            raise InputError(f"RoundsStrategy cannot share this fit: {causes[0]}")

    def _loader(self) -> Any:
        return self._trainer.fit_loop._combined_loader.flattened[0]

    # What a copy that has missed an epoch takes from the chief

    def _callbacks(self) -> dict[str, Any]:
        return {
            each.state_key: each
            for each in self._trainer.callbacks
            if not isinstance(each, callbacks.ProgressBar | callbacks.Timer)
        }

    def holders(self) -> dict[str, Any]:
        return {key: each for key, each in self._callbacks().items() if frames.is_users(each)}

    def state(self) -> dict[str, Any]:
        trainer, own = self._trainer, {}
        for key, callback in self._callbacks().items():
            own[key] = {k: v for k, v in values.attributes_of(callback).items() if k not in _PATHS}
        state: dict[str, Any] = {"callbacks": own, "metrics": values.sendable(trainer.callback_metrics)}
        state["counts"] = trainer.current_epoch, trainer.global_step
        best = getattr(trainer.checkpoint_callback, "best_model_path", "")
        if self._call.has_ended and best and self._call.worker.status().has_remote:
            state["best"] = np.fromfile(best, np.uint8)
        return state

    def restore(self, state: Mapping[str, Any]) -> None:
        trainer = self._trainer
        for key, callback in self._callbacks().items():
            values.put_attributes(callback, state["callbacks"].get(key, {}))
        trainer.callback_metrics.update(state["metrics"])
        if self._call.has_ended:
            self._set_epoch(state["counts"][0])
            self._set_global_step(state["counts"][1])
        if "best" in state and not Path((saver := trainer.checkpoint_callback).best_model_path).exists():
            saver.best_model_path = str(Path(tempfile.mkdtemp(prefix="psserver-"), Path(saver.best_model_path).name))
            state["best"].tofile(saver.best_model_path)

    # Lightning's counts

    def _set_epoch(self, epoch: int) -> None:
        progress = self._trainer.fit_loop.epoch_progress
        for tracker in (progress.current, progress.total):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = epoch

    def _set_global_step(self, step: int) -> None:
        loop = self._loop
        automatic, manual = (
            loop.automatic_optimization.optim_progress.optimizer.step,
            loop.manual_optimization.optim_step_progress,
        )
        total = (automatic if self._module.automatic_optimization else manual).total
        total.ready = total.completed = step

    def _set_counts(self, update: int, batch: int) -> None:
        """Sets them as one machine's are after so many updates, and so many batches of the epoch."""
        progress, total = self._loop.batch_progress, self._trainer.current_epoch * self._batches + batch
        for tracker, count in ((progress.current, batch), (progress.total, total)):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = count
        self._set_global_step(self._first_step + (update - self._first) * self._per_update)
        self._loop._batches_that_stepped, progress.is_last_batch = update, batch == self._batches

    def _jump(self) -> None:
        """Has Lightning begin the epoch that the job is in, or end."""
        if self._number is None:
            self._trainer.should_stop, self._trainer.fit_loop.min_epochs, self._loop.min_steps = True, 0, None
        else:
            self._trainer.should_stop = False
            self._set_epoch(self._spans[self._number].start // self._updates)

    def _between_epochs(self) -> None:
        fit_loop = self._trainer.fit_loop
        type(fit_loop).on_iteration_done(fit_loop)
        if self._is_between:
            self._is_between = False
            if self._number is None and not (self._call.worker.is_chief and fit_loop.done):
                self._number = next(self._numbers, None)
                self._jump()
            elif self._number is not None:
                self._jump()

    # An epoch

    def _run_epoch(self, _: Any) -> None:
        trainer, loop, epoch = self._trainer, self._loop, self._trainer.current_epoch
        loop.restarting = False
        loop.reset()
        if trainer.num_training_batches != self._batches:
            raise InputError("the training loader has changed its length; RoundsStrategy needs one length in a fit")
        while self._number is not None and (updates := self._spans[self._number]).start // self._updates == epoch:
            offset, self._number = epoch * self._updates, None
            span = Span(
                self._loader(),
                (updates.start - offset) * self._group,
                min((updates.stop - offset) * self._group, self._batches),
                self._group,
            )
            with self._in_span():
                self._train(span, updates.start)
            end = updates.start + self._call.notes[0]["at"] + 1 if self._call.notes else updates.stop
            self._end_span(end, min((end - offset) * self._group, self._batches))
            if (
                not end % self._updates
                or end == self._spans[-1].stop
                or (trainer.should_stop and self._call.worker.is_chief and trainer.fit_loop._can_stop_early)
            ):
                break
            self._number = next(self._numbers, None)
            trainer.should_stop = self._number is None
        self._is_between = True

    @contextlib.contextmanager
    def _in_span(self) -> Iterator[None]:
        """Holds back what needs the merged model: validation, checkpoints, and the schedulers of epochs."""
        trainer, loop, own = self._trainer, self._loop, self._trainer.callbacks
        update = loop.update_lr_schedulers
        trainer.callbacks = [each for each in own if not isinstance(each, callbacks.Checkpoint)]
        vars(loop)["_should_check_val_fx"] = lambda _: False
        vars(loop)["update_lr_schedulers"] = lambda interval, **more: interval == "step" and update(interval, **more)
        try:
            yield
        finally:
            trainer.callbacks = own
            del vars(loop)["_should_check_val_fx"], vars(loop)["update_lr_schedulers"]

    def _totals(self) -> dict[str, totals.Total]:
        """Lists the sums behind what `self.log` gives for an epoch, and those of the module's own metrics."""
        found: dict[str, totals.Total] = {}
        for name, metric in self._module.named_modules():
            found |= totals.of_metric(name, metric) if totals.is_metric(metric) else {}
        for name, result in self._loop._results.items():
            if result.is_tensor and result.meta.on_epoch and "_epoch_" not in result.meta.fx:
                rule = (
                    totals.MAX
                    if result.meta.is_max_reduction
                    else totals.MIN
                    if result.meta.is_min_reduction
                    else totals.SUM
                )
                states = ("value", "cumulated_batch_size")[: 1 + result.meta.is_mean_reduction]
                found |= {f"{name}.{state}": totals.of_attribute(rule, result, state) for state in states}
        return found

    def _train(self, span: Span, first: int) -> None:
        trainer, loop, every = self._trainer, self._loop, self._trainer.log_every_n_steps
        for step in self._call.steps(span, totals.Totals(self._totals)):
            update = first + step.position
            for place, batch in enumerate(step.batches):
                index = span.first + step.position * self._group + place
                self._set_counts(update, index)
                if every and (due := (update + 1) // every * every) > self._logged:  # perhaps another copy's step
                    loop._batches_that_stepped = due - 1
                fetched = _Fetched(batch, done=index + 1 == self._batches)
                loop.advance(fetched)
                loop.on_advance_end(fetched)
            self._logged = update + 1
            self._loss = next(
                (each._forward_cache for each in loop._results.values() if "loss" in each.meta.name), None
            )
            if trainer.should_stop and trainer.fit_loop._can_stop_early:
                self._call.break_off({})

    def _end_span(self, update: int, batch: int) -> None:
        trainer, loop = self._trainer, self._loop
        trainer.should_stop |= bool(self._call.notes)
        self._set_counts(update, batch)
        for result in loop._results.values():
            result._computed = None
        for saver in trainer.checkpoint_callbacks:
            saver.on_train_batch_end(trainer, self._module, None, None, batch - 1)
        if batch == self._batches:
            loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        loop._batches_that_stepped -= 1
        vars(loop)["update_lr_schedulers"] = lambda *_, **__: None
        try:
            loop.on_advance_end(_Fetched(None, done=batch == self._batches))
        finally:
            del vars(loop)["update_lr_schedulers"]
        scores = trainer.callback_metrics.items()
        self._call.take_scores({name[4:]: value for name, value in scores if name.startswith(("val_", "val/"))})

    def end(self) -> None:
        self._call.end("a callback stopped it" if self._call.epoch + 1 < len(self._spans) else None)

    def close(self) -> None:
        vars(self._loop).pop("run", None)
        vars(self._trainer.fit_loop).pop("on_iteration_done", None)
