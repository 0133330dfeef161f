"""One call of `fit` in one copy: it does what the ps says is due, until the call is over."""

import json
import logging
import sys
from pathlib import Path
from typing import Any

import keras
import xxhash
from keras.src.trainers.data_adapters import array_slicing

import idl
from psserver.client.fits import Copy, EpochRounds
from psserver.errors import PSError
from psserver.keras import backends, definition, optimizers, roles, step
from psserver.keras.fitting.chief import Chief
from psserver.keras.fitting.feeds import Feed, batch_size_of
from psserver.keras.fitting.state import State
from psserver.keras.fitting.trainer import Trainer

log = logging.getLogger(__name__)

_TO_FEED = ("batch_size", "steps_per_epoch", "shuffle", "class_weight")


class Call:
    def __init__(self, copy: Copy, model: Any, given: dict[str, Any]) -> None:
        """`given` has every argument of `model.fit`."""
        model._assert_compile_called("fit")
        data, self._held_out = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
        if given["validation_split"] and self._held_out is None:
            data, self._held_out = array_slicing.train_validation_split(data, given["validation_split"])
        self._copy, self._model, self._given = copy, model, given
        self._feed = Feed(model, given["initial_epoch"], *data, **{name: given[name] for name in _TO_FEED})
        self._trainer = Trainer(model, self._feed.first, copy.job.workers, keep_momentum=copy.job.momentum is not None)
        callbacks = given["callbacks"]
        self._own = callbacks.callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else callbacks
        self._own = keras.tree.flatten(self._own) if self._own else []
        self._chief: Chief | None = None
        self._rounds: EpochRounds | None = None

    def run(self) -> Any:
        """Gives the `History`."""
        copy, began = self._copy, False
        index = copy.enter(self._trainer.layout, self._signature())
        try:
            while (standing := copy.standing()).phase != idl.Phase.OVER:
                try:
                    began |= self._take_part(standing, began=began)
                except PSError:
                    if copy.standing().phase != idl.Phase.OVER:  # otherwise the others have gone on without this copy
                        raise
            if copy.is_chief and self._chief is None:
                log.warning("call %d of fit has been trained already; taking its weights and history", index + 1)
            return self._take_result()
        finally:
            self._feed.close()
            vars(self._model).pop("_eval_epoch_iterator", None)

    def _signature(self) -> dict[str, str]:
        model, given, feed = self._model, self._given, self._feed
        configs = [(type(each).__name__, _without_names(each.get_config())) for each in optimizers.all_of(model)]
        parts = {
            "model": (definition.signature(model), [tensor.describe() for tensor in self._trainer.layout]),
            "vocabularies": roles.vocabularies(model),
            "optimizer": configs,
            "data": (feed.digest, feed.batches),
            "epochs": (given["initial_epoch"], given["epochs"]),
            "backend": keras.backend.backend(),
        }
        return {name: xxhash.xxh3_64_hexdigest(json.dumps(part, default=repr).encode()) for name, part in parts.items()}

    def _take_part(self, standing: idl.Standing, *, began: bool) -> bool:
        """Whether this copy has begun the call."""
        if not standing.is_chief:
            self._chief = None
        elif self._chief is None:
            self._chief = Chief(self._copy, self._trainer, self._callback_list(), self._validate, self._given["epochs"])
        if standing.phase == idl.Phase.OPEN:
            if self._rounds is None:
                self._rounds = EpochRounds(self._copy, self._trainer)
                if not began:  # the one that began keeps its seeds, so that alone it trains as `model.fit` does
                    step.reseed(self._model)
            if self._chief is not None:
                self._chief.resume(standing, standing.epoch)
            self._train(self._rounds, standing)
        elif self._chief is not None and standing.phase == idl.Phase.CLOSED:
            self._chief.decide(standing)
        elif self._chief is not None:
            self._chief.begin()
            self._copy.begin(self._beginning(), self._trainer.weights.read())
            return True
        return False

    def _callback_list(self) -> Any:
        given = self._given
        if isinstance(given["callbacks"], keras.callbacks.CallbackList):
            return given["callbacks"]
        return keras.callbacks.CallbackList(
            list(self._own), add_history=True, add_progbar=given["verbose"] != 0, model=self._model, **self._params()
        )

    def _params(self) -> dict[str, Any]:
        return {"verbose": self._given["verbose"], "epochs": self._given["epochs"], "steps": self._feed.batches}

    def _beginning(self) -> idl.Beginning:
        feed, given = self._feed, self._given
        x = keras.utils.unpack_x_y_sample_weight(feed.first)[0]
        declared = (getattr(self._model, "inputs", None) or [x])[0]
        shape = [None] if keras.tree.is_nested(x) else list(declared.shape[1:])
        whole_passes = feed.samples and feed.batches and not given["steps_per_epoch"]
        return idl.Beginning(
            script=Path(sys.argv[0]).name or "script",
            optimizer=", ".join(sorted({type(each).__name__ for each in optimizers.all_of(self._model)})),
            first_epoch=min(self._model._initial_epoch or given["initial_epoch"], given["epochs"] - 1),
            epochs=given["epochs"],
            batches=feed.batches or 0,
            batch_size=(feed.samples or 0) / (feed.batches or 1) if whole_passes else batch_size_of(feed.first),
            sample_shape=None if None in shape else shape,  # type: ignore[arg-type]
        )

    def _train(self, rounds: EpochRounds, standing: idl.Standing) -> None:
        """Until the epoch has no batch left to merge."""
        feed, trainer, chief, stopwatch = self._feed, self._trainer, self._chief, self._copy.session.stopwatch
        feed.open(epoch := standing.epoch)
        trainer.begin_epoch()
        earlier, cut = (epoch - self._given["initial_epoch"]) * (feed.batches or standing.batches), False
        for position, _, progress, workers in rounds.of_epoch(epoch):
            stopped = chief is not None and self._model.stop_training
            with stopwatch.measure("data"):
                batch = None if stopped else feed.batch(position, rounds.upcoming())
            if batch is None:  # its position is committed all the same, as the lease is whole
                if not cut:
                    self._copy.cut(epoch, 0 if stopped else feed.length)
                rounds.is_timed, cut = False, True
                continue
            listener = chief if chief is not None and chief.hears_of(position) else None
            if listener is not None:
                listener.before_batch(position)
            with stopwatch.measure("compute"):
                rounds.is_timed = trainer.train(batch, earlier + progress, workers)
            if listener is not None:
                listener.after_batch()

    def _validate(self, epoch: int, callbacks: Any) -> dict[str, Any]:
        model, given = self._model, self._given
        if self._held_out is None or not model._should_eval(epoch, given["validation_freq"]):
            return {}
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self._held_out)
        size, steps = given["validation_batch_size"] or given["batch_size"], given["validation_steps"]
        data = {"x": x, "y": y, "sample_weight": weights, "batch_size": size}
        if getattr(model, "_eval_epoch_iterator", None) is None:
            model._eval_epoch_iterator = backends.current().epoch_iterator(model, steps_per_epoch=steps, **data)
        return dict(
            model.evaluate(**data, steps=steps, callbacks=callbacks, return_dict=True, _use_cached_eval_dataset=True)
        )

    def _take_result(self) -> Any:
        model, (data, weights) = self._model, self._copy.result()
        model.set_weights(weights)
        roles.adopt_statistics(model)
        if self._chief is None:
            model.history = keras.callbacks.History()
            model.history.set_model(model)
            model.history.set_params(self._params())
        if data:
            saved = State.decode(data)
            if self._chief is None:
                saved.restore(model.history, self._own)
                self._trainer.learning_rates = saved.learning_rates
            self._trainer.end(saved.steps)
        return model.history


def _without_names(config: Any) -> Any:
    """They count what else the process has built."""
    if not isinstance(config, dict):
        return config
    return {key: _without_names(value) for key, value in config.items() if key not in ("name", "shared_object_id")}
