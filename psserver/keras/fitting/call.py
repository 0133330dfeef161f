"""One call of `fit` in one copy: it does what the ps says is due, until the call is over."""

import logging
import time
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import global_state

import idl
from psserver.client import randomness
from psserver.client.epochs import EpochDriver
from psserver.client.fits import ScriptWorker
from psserver.client.randomness import Generators
from psserver.client.signature import Verdict
from psserver.errors import InputError, PSError
from psserver.keras import roles
from psserver.keras.fitting import files, identity
from psserver.keras.fitting.arguments import Arguments
from psserver.keras.fitting.changes import Changes
from psserver.keras.fitting.chief import Chief
from psserver.keras.fitting.feeds import Feed
from psserver.keras.fitting.hooks import is_users
from psserver.keras.fitting.loop import Loop
from psserver.keras.fitting.numbers import Number
from psserver.keras.fitting.state import State
from psserver.keras.fitting.tallies import Tally
from psserver.keras.fitting.trainer import Trainer
from psserver.keras.fitting.validation import Validation
from psserver.store.attachments import OPTIMIZER
from psserver.tensors.layout import Array, Layout

log = logging.getLogger(__name__)


class Call:
    def __init__(self, worker: ScriptWorker, model: Any, given: dict[str, Any]) -> None:
        """`given` has every argument of `model.fit`."""
        self._worker, self._model, self._placed, self._began_at = worker, model, worker.placed, time.time()
        self._arguments = arguments = Arguments(model, given, worker.owners() if given["own_data"] else 0)
        self._source, model.stop_training, workers = arguments.source, False, worker.job.workers
        if workers > 1:
            arguments.refuse_sharing()
        parts = (*roles.all_layers(model), model._compile_loss, model._compile_metrics)
        self._peeks = keras.backend.backend() != "tensorflow" and not all(each is None or each.built for each in parts)
        self._trainer = trainer = Trainer(model, given["x"], self._source, workers, worker.job.momentum)
        if not any(map(is_users, arguments.callbacks)):
            trainer.refresh(0, has_changes=False)  # now, while the other copies trace theirs
        self._changes = Changes(model, [given[name] for name in ("x", "y", "sample_weight")], arguments.callbacks)
        self._changes.has_own_data, self._source.watch = given["own_data"], self._changes.watch_data
        self._signature = identity.signature(
            model, given, self._source, arguments.held_out, self._changes, trainer.replica.weights
        )
        self._first_counts = trainer.replica.state.counts()
        self._chief: Chief | None = None
        self._loop = Loop(worker, trainer, self._changes, arguments)
        self._files = files.ModelFiles(worker, model)
        self._validation = Validation(worker, trainer, arguments, self._changes)
        self._own = worker.own_data(arguments.own_batches, self._source.sketch) if given["own_data"] else None
        self._feed: Feed | None = None
        self._driver: EpochDriver | None = None
        self._is_compared = self._has_own_seeds = self._has_ended = self._has_remote = False
        self._slots_serial, self._last_epoch = "", -1
        self._decision: idl.Decision  # the first, until the ps has it
        self._layout: Layout  # the driver's

    def run(self) -> Any:
        """Takes part until the call is over. Returns the `History`."""
        self._worker.enter()
        try:
            while not self._is_over(status := self._worker.status()):
                try:
                    self._take_part(status)
                except (PSError, LookupError):
                    now = self._worker.status()
                    if (now.phase, now.epoch) == (status.phase, status.epoch) or status.is_chief:
                        raise  # otherwise the others have gone on without this copy
            if not self._has_ended:
                if status.is_chief and self._chief is None:
                    log.warning(
                        "call %d of fit has been trained already; taking its weights and history",
                        self._worker.call.index + 1,
                    )
                self._take_result()
            return self._model.history
        finally:
            self._trainer.replica.state.remember()
            if self._feed is not None:
                self._feed.close()
            if self._driver is not None:
                self._driver.let_go()
            self._validation.close()
            vars(self._model).pop("_eval_epoch_iterator", None)

    def _is_over(self, status: idl.FitStatus) -> bool:
        self._is_compared = self._is_compared or self._worker.check_copy(self._signature, status)
        self._has_remote = status.has_remote
        return status.phase == idl.Phase.OVER and self._is_compared

    def _take_part(self, status: idl.FitStatus) -> None:
        """Does the next thing that the ps asks for."""
        if not status.is_chief and self._chief is not None:
            self._chief = None
            self._loop.use_callbacks(None)
        if status.is_chief and (status.phase == idl.Phase.NEW or not status.is_checked):
            self._settle_job(status)
        elif self._is_compared and status.phase == idl.Phase.OPEN:
            self._train(status, self._enter_epoch(status, status.epoch))
        elif status.is_chief and status.phase == idl.Phase.CLOSED:
            self._end_epoch(status)

    # The chief

    def _as_chief(self) -> Chief:
        if self._chief is None:
            arguments, callbacks = self._arguments, self._arguments.callback_list()
            hooks = self._loop.use_callbacks(callbacks)
            self._chief = Chief(
                self._trainer, self._changes, callbacks, hooks, self._validation.score, arguments.epochs
            )
        self._chief.is_shared = self._worker.is_shared
        return self._chief

    def _settle_job(self, status: idl.FitStatus) -> None:
        """Begins the call, unless the ps has it from an earlier launch and it is still this script's."""
        worker, verdict = self._worker, Verdict.ANEW if status.signature is None else self._judge(status)
        if verdict is Verdict.ADOPT:
            worker.adopt(self._signature, self._arguments.config(self._arguments.first_epoch))
        elif verdict is Verdict.EXTEND:
            state = self._load_result()
            chief = self._as_chief()
            decision = chief.extend(state, worker.result_attachment)
            for stopper in (each for each in chief.stoppers if each.restore_best_weights):
                stopper.best_weights, decision.keep = self._model.get_weights(), True
            self._decide(decision, None, continues=True)
        elif self._chief is not None and self._chief.epoch is not None and not self._loop.has_trained:
            self._decide(self._decision, None)  # the ps has started again, before it had the call
        else:
            chief = self._as_chief()
            # Alone and seeded, it gives `model.fit`'s weights to rounding.
            is_seeded = self._placed or global_state.get_global_attribute("global_random_seed") is not None
            seed = randomness.seed_from_states()
            self._has_own_seeds = True
            self._decision = chief.begin(
                self._arguments.first_epoch, seed, is_alone=bool(is_seeded) and not chief.is_shared
            )
            self._decide(self._decision, None)
        self._is_compared = True

    def _judge(self, status: idl.FitStatus) -> Verdict:
        def can_extend() -> bool:
            state = State.decode(self._worker.result(self._trainer.replica.weights.views())[0])
            return bool(state.epochs) and not state.was_stopped and state.epochs[-1] + 1 < self._arguments.epochs

        return Verdict.ADOPT if self._is_compared else self._worker.judge(self._signature, status, can_extend)

    def _end_epoch(self, status: idl.FitStatus) -> None:
        epoch, first = status.epoch - 1, State.decode(status.state).first_epoch if status.state else status.epoch
        if epoch < first:  # format 2 may have a call that has opened no epoch
            self._decide(self._as_chief().begin(first, 0, is_alone=False), None, continues=True)
            return
        state, driver, chief = self._enter_epoch(status, epoch), self._driver, self._as_chief()
        assert driver is not None and self._feed is not None
        if driver.is_new:
            driver.slots.catch_up()
            driver.is_new = False
        if not self._has_own_seeds:
            self._reseed(state, status)
        if is_last := status.epoch >= self._arguments.epochs:
            self._worker.send_slots_ahead(self._trainer.replica.slots())
        merged = driver.merged_weights(exactly=is_last)
        driver.load(self._worker.without_edits(status.epoch, merged))
        self._validation.is_shared = state.shares_validation and self._validation.prepare(state.seed)
        self._feed.finish(epoch - state.first_epoch, is_last=is_last)
        tallies = [Tally.decode(bytes(record), self._model) for record in status.tallies or ()]
        decision = chief.end_epoch(epoch, tallies, status.batches, self._arguments.batches or 0)
        is_same_layout = decision.ends or not self._trainer.layout().difference(Layout.of(status.layout or ()))
        self._decide(decision, merged if is_same_layout else None, continues=True)

    def _decide(self, decision: idl.Decision, merged: list[Array] | None, *, continues: bool = False) -> None:
        """Gives the ps a decision, and the weights: those that differ from `merged`, or else all in a new run."""
        worker, chief, replica, driver = self._worker, self._chief, self._trainer.replica, self._driver
        assert chief is not None
        state, attachments = chief.state, self._changes.attachments()
        if merged is None and continues and not state.slots_serial:
            state.slots_serial = "new run"
        if (
            decision.ends
            and self._arguments.callbacks
            and (self._has_remote or not (self._placed and self._placed.is_local))
        ):
            state.files, written = files.written_since(self._began_at, self._places())
            attachments |= written
        worker.attach(attachments)
        is_news, self._slots_serial = state.slots_serial != self._slots_serial, state.slots_serial
        decision.attachments, slots = list(attachments), None
        if is_news or decision.ends or (merged is None and continues):
            if (slots := replica.state.pack(even_if_new=is_news)) is not None:
                worker.attach_slots(slots)
                decision.attachments.append(OPTIMIZER)
        elif driver is not None and driver.slots.is_due() and replica.state.own_counts().any():
            driver.slots.send()
        state.generators = self._generators().states()
        state.shares_validation = chief.is_shared and not decision.ends and self._validation.can_share(decision.epoch)
        decision.state, decision.diverged = state.encode(), state.diverged
        if merged is not None and not state.diverged and driver is not None:
            driver.publish(merged, decision, with_view=decision.ends and decision.epoch < self._arguments.epochs)
        if decision.ends:
            if merged is not None and driver is not None:  # saving needs their memory
                merged.clear()
                driver.let_go()
            self._files.before_end(slots)
            worker.report()
        if merged is None:
            weights = [
                np.nan_to_num(array, posinf=0, neginf=0) if state.diverged else array
                for array in replica.weights.views()
            ]
            config = self._arguments.config(state.first_epoch)
            worker.begin(self._signature, config, decision, self._trainer.layout(), weights, continues=continues)
            self._driver = None
        else:
            worker.decide(decision)
        self._has_ended = decision.ends
        self._files.after_decision()

    def _places(self) -> list[Path]:
        own = self._changes.reached(self._changes.roots.keys() - {"model", "data"})
        return files.named_places([*own, *((("callback",), each) for each in self._arguments.callbacks)])

    # Every copy

    def _decode(self, data: bytes | memoryview | None) -> State:
        state = State.decode(data)
        state.counts = state.counts or (self._first_counts + state.steps).tolist()  # format 2 has none
        return state

    def _feed_of(self, state: State) -> Feed:
        if self._feed is None:
            source, restore = self._source, self._changes.keep_data() if self._source.has_state else None
            seed = state.seed if self._own is None else randomness.derive(state.seed, self._own.owner)
            self._feed = Feed(source, lambda: source.stream(seed, is_alone=state.is_alone), restore)
            if state.is_alone and self._peeks and source.can_peek:
                self._feed.peek()
        return self._feed

    def _enter_epoch(self, status: idl.FitStatus, epoch: int) -> State:
        """Brings the data, the model's settings and the optimizers to the start of an epoch."""
        worker, trainer, state = self._worker, self._trainer, self._decode(status.state)
        self._has_ended = False
        if not status.is_chief:
            self._arguments.refuse_sharing()
        self._feed_of(state).reach(epoch - state.first_epoch)
        if status.is_chief and (chief := self._as_chief()).epoch != epoch:
            chief.resume(state, epoch, worker.attachment)
            if not self._has_own_seeds:
                self._generators().restore(state.generators)
            if status.kept and (stoppers := [each for each in chief.stoppers if each.restore_best_weights]):
                kept = worker.result()[1]
                for stopper in stoppers:
                    stopper.best_weights = [kept[position] for position in range(len(self._model.weights))]
        elif status.is_chief:  # the state's changes are its own, and its batch hooks may have made later ones
            trainer.refresh(state.steps, has_changes=False)
        else:
            if epoch <= self._last_epoch:
                self._changes.go_back(state.changes)
            has_changes = self._changes.apply(state.changes, worker.attachment, state.repeated)
            trainer.refresh(state.steps, has_changes=has_changes)
            self._loop.hooks.begin_epoch()
            self._loop.repeat(state.repeated, state)
            self._model.stop_training = False
        layout, self._last_epoch = Layout.of(status.layout or ()), epoch
        if self._driver is None or layout.difference(self._layout):
            if [tensor.shape for tensor in layout] != [
                tuple(each.shape) for each in trainer.replica.weights.variables[: len(layout)]
            ]:
                raise InputError(f"the job in {worker.job.out} has weights of other shapes; use --restart")
            worker.session.expect(layout)
            self._driver, self._layout = EpochDriver(worker, trainer.replica, trainer), layout
            self._driver.own = self._own
            self._driver.is_new = not (self._loop.has_trained or self._has_own_seeds)
        if status.phase == idl.Phase.OPEN:
            trainer.replica.state.anchor(state.counts or (), state.steps)
        if state.slots_serial != self._slots_serial:
            self._driver.slots.load()
            self._slots_serial = state.slots_serial
        return state

    def _generators(self) -> Generators:
        return self._source.generators(self._changes.generators("model"))

    def _reseed(self, state: State, status: idl.FitStatus) -> None:
        """Has this copy draw other numbers than the others, and than it did before it started again."""
        key = state.seed, self._placed.number if self._placed else self._worker.session.id, status.epoch, status.applied
        self._source.generators(self._changes.generators("model"), to_differ=True).seed(*key)
        self._trainer.replica.step.reseed(randomness.derive(*key))
        self._has_own_seeds = True

    def _train(self, status: idl.FitStatus, state: State) -> None:
        assert self._driver is not None
        (feed := self._feed_of(state)).open(status.epoch - state.first_epoch)
        if not self._has_own_seeds:
            self._reseed(state, status)
        # The trace of a test step must hold what the chief's batch hooks have set by the end of the first epoch.
        may_trace = state.shares_validation and not (self._chief and self._chief.has_batch_hooks)
        is_prepared = may_trace and self._validation.prepare(state.seed)
        self._loop.train(self._driver, feed, status.epoch, state, self._chief)
        if is_prepared and self._chief is None:
            self._driver.load(self._driver.merged_weights(exactly=status.epoch + 1 >= self._arguments.epochs))
            roles.apply_constraints(self._model)
            self._validation.help(status.epoch)

    def _load_result(self) -> State:
        replica = self._trainer.replica
        data, weights = self._worker.result(replica.weights.views())
        state, kept = self._decode(data), replica.weights.variables
        numbers = {p: replica.view(p) for p, variable in enumerate(kept) if isinstance(variable, Number)}
        has_changes = self._changes.apply(state.changes, self._worker.result_attachment)
        replica.write(numbers | {position: array for position, array in weights.items() if position < len(kept)})
        self._trainer.refresh(state.steps, has_changes=has_changes)
        replica.state.anchor(state.counts or (), state.steps)
        # The moving average has become the weights, and a next call goes on from it.
        is_stale = not self._loop.has_trained or state.slots_serial != self._slots_serial or replica.must_finish
        if is_stale and (slots := self._worker.result_attachment(OPTIMIZER)) is not None and len(slots):
            replica.load_slots(slots)
        self._slots_serial = state.slots_serial
        return state

    def _take_result(self) -> None:
        """Leaves this copy as the chief was when the call ended."""
        model, worker, source = self._model, self._worker, self._source
        if source.has_state or source.is_one_shot:  # the next call may read on
            ended = self._decode(worker.result(self._trainer.replica.weights.views())[0])
            if ended.epochs:
                self._feed_of(ended).finish(ended.epochs[-1] - ended.first_epoch, is_last=True)
        state = self._load_result()
        if state.diverged:
            self._trainer.poison()
        model.history = history = self._arguments.history()
        history.epoch, history.history = state.epochs, state.history
        getattr(model, "eval", bool)()  # on PyTorch
        self._generators().restore(state.generators)  # so that what the script draws next is the same in every copy
        if state.files:
            files.receive(state.files, self._places(), worker.result_attachment)
