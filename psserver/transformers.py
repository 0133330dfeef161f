"""A Hugging Face `Trainer` that shares its training with the other copies of the script.

The chief alone logs, evaluates and saves. Each step at which it evaluates or saves ends a span, so that it has the
merged model then.
"""

import dataclasses
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers.trainer_callback import DefaultFlowCallback

from psserver.config import script
from psserver.config.spec import Source
from psserver.errors import InputError
from psserver.torch import frames, spans, totals, values
from psserver.torch.call import Call
from psserver.torch.loop import worker_for
from psserver.torch.replica import TorchReplica
from psserver.torch.spans import Span

__all__ = ["Trainer"]

_OWN_STATE = ("is_local_process_zero", "is_world_process_zero", "stateful_callbacks")


class _Endless:
    """A stream of no known length, which `max_steps` reads on from its start."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[Any]:
        while (first := next(batches := iter(self._loader), None)) is not None:
            yield from itertools.chain([first], batches)


class _NoStep(Exception):
    """Other copies have made all of an epoch's steps. The plain `Trainer` would take that for the end of its data."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    control: Any

    def __init__(self, *arguments: Any, cluster: Source | None = None, **keywords: Any) -> None:
        """The cluster is `cluster`, or else that of `psctl run`. With neither, this is the plain `Trainer`."""
        self._cluster = cluster
        self._shared: _Training | None = None
        self._is_chief = not script.rank()
        super().__init__(*arguments, **keywords)

    def is_world_process_zero(self) -> bool:
        return self._is_chief

    def is_local_process_zero(self) -> bool:
        return self._is_chief

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        if self._is_chief:
            super().save_model(*arguments, **keywords)

    def train(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            output = super().train(*arguments, **keywords)
            if self._shared is not None:
                self._shared.end()
                output.metrics["train_loss"] = self._shared.mean_loss()
                output = output._replace(global_step=self.state.global_step, training_loss=self._shared.mean_loss())
            return output
        finally:
            self._shared = None

    def _run_epoch(self, **given: Any) -> None:
        if self._cluster is None and script.placement() is None:
            super()._run_epoch(**given)
            return
        self._shared = self._shared or _Training(self, given)
        if self._shared.enter(given["epoch"]):
            # It goes on until `get_batch_samples` ends the epoch.
            updates = 2 * given["num_update_steps_per_epoch"] + 1
            try:
                super()._run_epoch(**given | {"num_update_steps_per_epoch": updates, "resume_from_checkpoint": None})
            except _NoStep:
                self.control = self.callback_handler.on_epoch_end(self.args, self.state, self.control)
                self._shared.after_step()
        self.control.should_training_stop = self._shared.is_over

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> Any:
        if self._shared is not None:
            batches = self._shared.next_batches()
            epoch_iterator, num_batches = iter(batches), len(batches)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        if self._shared is None:
            super()._maybe_log_save_evaluate(*arguments, **keywords)
        else:
            self._shared.after_step(*arguments[1:2])


class _Training:
    """One call of `train`."""

    def __init__(self, trainer: Trainer, given: Mapping[str, Any]) -> None:
        args, state, loader = trainer.args, trainer.state, given["train_dataloader"]
        if args.world_size > 1 or args.n_gpu > 1 or args.auto_find_batch_size or trainer.is_deepspeed_enabled:
            raise InputError(
                "each copy trains on one device with one batch size; give psctl run a worker for each GPU, "
                "with no torchrun, DeepSpeed or auto_find_batch_size"
            )
        self._trainer, self._given, self._updates = trainer, given, given["num_update_steps_per_epoch"]
        loader = getattr(loader, "base_dataloader", loader)
        self._loader = loader if transformers.trainer_utils.has_length(loader) else _Endless(loader)
        every = [state.eval_steps] * (args.eval_strategy == "steps") + [state.save_steps] * (
            args.save_strategy == "steps"
        )
        self._spans = spans.cut(state.global_step, state.max_steps, [self._updates, *every])
        worker = worker_for(trainer._cluster, trainer.model)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        schedulers = [each for each in [trainer.lr_scheduler] if hasattr(each, "last_epoch")]
        replica = TorchReplica(trainer.model, [optimizer], schedulers, worker.job.momentum)
        replica.take_loss, replica.schedules.follows_job = self._recent_loss, True
        replica.schedules.expect_steps(
            [each for each in schedulers if "metrics" not in inspect.signature(each.step).parameters]
        )
        self._first_step = self._heard = state.global_step
        self._loss_sum: Any = 0.0  # of all copies' steps
        self._losses: list[Any] = []  # of this copy's steps since the last line of the log
        self._last_loss, self._norm, self._wants_stop = None, None, False
        self._call = Call(worker, replica, self, range(len(self._spans)), [loader, trainer.eval_dataset])
        self._numbers = self._call.epochs()
        self._number: int | None = None
        self._steps: Iterator[list[Any]] = iter(())
        self._is_in_span = self._has_step = self.is_over = False

    def state(self) -> dict[str, Any]:
        own = {k: v for k, v in dataclasses.asdict(self._trainer.state).items() if k not in _OWN_STATE}
        stateful = {name: values.attributes_of(each) for name, each in self._callbacks().items()}
        return {"state": values.sendable(own), "callbacks": stateful, "loss": float(self._loss_sum)}

    def restore(self, state: Mapping[str, Any]) -> None:
        trainer, self._loss_sum = self._trainer, state["loss"]
        values.put_attributes(trainer.state, state["state"])
        if not (self._call.worker.is_chief or self._call.has_ended):
            trainer.state.best_model_checkpoint = None  # which is on the chief's disk
        trainer._globalstep_last_logged = self._heard = trainer.state.global_step
        for name, callback in self._callbacks().items():
            values.put_attributes(callback, state["callbacks"].get(name, {}))

    def holders(self) -> dict[str, Any]:
        return {name: each for name, each in self._callbacks().items() if frames.is_users(each)}

    def _callbacks(self) -> dict[str, Any]:
        """Lists those that decide something. The others hold a bar or a connection."""
        own = (each for each in self._trainer.callback_handler.callbacks)
        is_ours = ("transformers.integrations", "transformers.utils")
        return {
            type(each).__name__: each
            for each in own
            if not type(each).__module__.startswith(is_ours) and type(each).__name__ != "ProgressCallback"
        }

    def mean_loss(self) -> float:
        return float(self._loss_sum) / max(1, self._trainer.state.global_step - self._first_step)

    def _recent_loss(self) -> float | None:
        return None if self._last_loss is None else float(self._last_loss)

    def _advance(self) -> None:
        self._number = None if self._wants_stop else next(self._numbers, None)
        self.is_over, trainer = self._number is None, self._trainer
        trainer._is_chief = trainer.state.is_world_process_zero = trainer.state.is_local_process_zero = (
            self._call.worker.is_chief
        )

    def _is_in(self, epoch: int) -> bool:
        return self._number is not None and self._spans[self._number].start // self._updates == epoch

    def enter(self, epoch: int) -> bool:
        """Returns whether this copy has a part in an epoch of the data."""
        if self._number is None:
            self._advance()
        if self._number is not None and self._spans[self._number].start // self._updates < epoch:
            raise self._call.out_of_step()
        self._steps, self._has_step = self._of_epoch(epoch), False
        return self._is_in(epoch)

    def next_batches(self) -> list[Any]:
        if not ((batches := next(self._steps, [])) or self._has_step):
            raise _NoStep
        self._has_step = True
        self._trainer.control.should_epoch_stop = not batches
        return batches

    def _of_epoch(self, epoch: int) -> Iterator[list[Any]]:
        trainer, group = self._trainer, self._trainer.args.gradient_accumulation_steps
        while self._is_in(epoch):
            assert self._number is not None
            steps, offset = self._spans[self._number], epoch * self._updates
            stop = min((steps.stop - offset) * group, self._given["steps_in_epoch"])
            span = Span(self._loader, (steps.start - offset) * group, stop, group)
            self._heard, self._is_in_span = max(self._heard, steps.start), True
            own = totals.Totals(lambda: {"loss": totals.of_attribute(totals.SUM, self, "_loss_sum")})
            for step in self._call.steps(span, own):
                self._catch_up(steps.start + step.position)
                trainer.state.global_step = steps.start + step.position
                yield step.batches
                self._heard = max(self._heard, trainer.state.global_step)
                if self._wants_stop:
                    self._call.break_off({})
            end = steps.start + self._call.notes[0]["at"] + 1 if self._call.notes else steps.stop
            self._catch_up(end)
            self._is_in_span, self._wants_stop = False, bool(self._call.notes)
            trainer.state.global_step, trainer.state.epoch = end, end / self._updates
            DefaultFlowCallback().on_step_end(trainer.args, trainer.state, trainer.control)
            self.after_step()
            if not end % self._updates or end == trainer.state.max_steps or self._wants_stop:
                self._number, self.is_over = None, self._wants_stop  # the end of the epoch is the Trainer's own
                return
            self._advance()

    def _catch_up(self, step: int) -> None:
        """Tells the callbacks of the steps that other copies have made."""
        trainer = self._trainer
        while self._heard < step:
            trainer.state.global_step = self._heard = self._heard + 1
            with self._call.replica.hyperparameters.of_other_steps():
                trainer.control = trainer.callback_handler.on_step_end(trainer.args, trainer.state, trainer.control)
            self.after_step()

    def after_step(self, norm: Any = None) -> None:
        """Logs, evaluates and saves what is due."""
        trainer, control, state = self._trainer, self._trainer.control, self._trainer.state
        if norm is not None or float(trainer._tr_loss):
            self._last_loss, self._norm = trainer._tr_loss.clone(), norm
            self._loss_sum, self._losses = self._loss_sum + self._last_loss, [*self._losses, self._last_loss]
        state.epoch = state.global_step / self._updates
        if self._is_in_span:
            assert self._number is not None
            if state.global_step >= self._spans[self._number].stop:  # that is done on the merged model
                control.should_log = control.should_evaluate = control.should_save = False
                control.should_training_stop &= state.global_step < state.max_steps
            self._wants_stop |= control.should_training_stop
        if self._call.worker.is_chief:
            logs = control.should_log and state.global_step > trainer._globalstep_last_logged
            if logs:
                mean = sum(self._losses) / len(self._losses) if self._losses else self._last_loss or self.mean_loss()
                trainer._tr_loss.fill_(float(mean) * (state.global_step - trainer._globalstep_last_logged))
                self._losses = []
            given, evaluates = self._given, control.should_evaluate
            rest = [given[name] for name in ("model", "trial", "epoch", "ignore_keys_for_eval", "start_time")]
            transformers.Trainer._maybe_log_save_evaluate(trainer, trainer._tr_loss, self._norm, *rest)
            if evaluates:
                scores = state.log_history[-1].items()
                self._call.take_scores(
                    {k[5:]: v for k, v in scores if k.startswith("eval_") and "_per_" not in k and k != "eval_runtime"}
                )
        trainer._tr_loss.zero_()
        trainer._total_loss_scalar = float(self._loss_sum) if not self._is_in_span else trainer._total_loss_scalar
        control.should_log = control.should_evaluate = control.should_save = False
        if self._is_in_span:
            control.should_training_stop = False
        elif self._call.worker.is_chief and state.global_step < state.max_steps:
            self._wants_stop |= control.should_training_stop
        self.is_over |= self._wants_stop and not self._is_in_span

    def end(self) -> None:
        state = self._trainer.state
        self._call.end("a callback stopped it" if state.global_step < state.max_steps else None)
