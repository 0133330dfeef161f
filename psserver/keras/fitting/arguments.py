"""The arguments of one call of `fit`, taken as `model.fit` takes them."""

import math
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays

import idl
from psserver.errors import InputError
from psserver.keras import backends, definition, optimizers
from psserver.keras.fitting import graph, sources
from psserver.keras.fitting.feeds import batch_size_of


class Arguments:
    def __init__(self, model: Any, given: dict[str, Any], owners: int) -> None:
        """`owners` is the number of copies if each has its own data, and otherwise 0."""
        model._assert_compile_called("fit")
        _refuse_other_loops(model)
        self._model, self._given, self.first_epoch, self.epochs = model, given, given["initial_epoch"], given["epochs"]
        data, self.held_out = (given["x"], given["y"], given["sample_weight"]), given["validation_data"]
        if given["validation_split"] and self.held_out is None:
            data, self.held_out = array_slicing.train_validation_split(data, given["validation_split"])
        limits = [each for each in (given["steps_per_epoch"], keras.config.max_steps_per_epoch()) if each]
        steps, group = min(limits, default=None), model.steps_per_execution
        options = {name: given[name] for name in ("batch_size", "shuffle", "class_weight")}
        options["steps_per_epoch"] = steps and math.ceil(steps / group) * group  # as Keras runs whole groups
        own = given["callbacks"]
        own = own.callbacks if isinstance(own, keras.callbacks.CallbackList) else own
        self.callbacks: list[Any] = keras.tree.flatten(own) if own else []
        self.source = sources.source_of(model, _as_the_backend_holds(data, self.callbacks), options)
        if self.source.sample is None:
            raise InputError("fit was given no data to train on")
        self.batches: int | None = options["steps_per_epoch"] or self.source.batches  # in an epoch
        self.params = {"verbose": given["verbose"], "epochs": self.epochs, "steps": steps or self.batches}
        self._owners, self.own_batches = owners, 0
        if owners:  # the ps adds up the copies' batches
            self.own_batches, self.batches, self.params["steps"] = self.batches or self.source.count(), None, None

    def refuse_sharing(self) -> None:
        """Refuses a model that only one copy at a time can train."""
        definition.refuse_stateful(self._model, "the model")

    def config(self, first_epoch: int) -> idl.FitConfig:
        """Tells the ps what it needs to know of them."""
        source, batches = self.source, self.batches
        x = keras.utils.unpack_x_y_sample_weight(source.sample)[0]
        declared = (getattr(self._model, "inputs", None) or [x])[0]
        shape = [None] if keras.tree.is_nested(x) else list(declared.shape[1:])
        is_whole = source.samples and batches == source.batches
        return idl.FitConfig(
            script=Path(sys.argv[0]).name or "script",
            optimizer=", ".join(sorted({type(each).__name__ for each in optimizers.leaves_of(self._model)})),
            first_epoch=first_epoch,
            epochs=self.epochs,
            batches=batches or 0,
            owners=self._owners,
            batch_size=(source.samples or 0) / (batches or 1) if is_whole else batch_size_of(source.sample),
            sample_shape=None if None in shape else shape,  # type: ignore[arg-type]
        )

    def callback_list(self) -> Any:
        if isinstance(given := self._given["callbacks"], keras.callbacks.CallbackList):
            return given
        has_bar = self._given["verbose"] != 0
        return keras.callbacks.CallbackList(
            list(self.callbacks), add_history=True, add_progbar=has_bar, model=self._model, **self.params
        )

    def history(self) -> Any:
        """Gives the `History` of a copy that has run no callbacks."""
        own = (each for each in self.callbacks if isinstance(each, keras.callbacks.History))
        history = next(own, None) or keras.callbacks.History()
        history.set_model(self._model)
        history.set_params(self.params)
        return history

    def validates(self, epoch: int) -> bool:
        return self.held_out is not None and bool(self._model._should_eval(epoch, self._given["validation_freq"]))

    def held_out_source(self) -> sources.Source | None:
        """Opens the validation data, if all of its batches are scored and each can be found by its position."""
        data, given = keras.utils.unpack_x_y_sample_weight(self.held_out), self._given
        if self._owners or given["validation_steps"] or keras.config.max_steps_per_epoch() or sources.may_move(data[0]):
            return None
        options = {"shuffle": False, "class_weight": None, "steps_per_epoch": None}
        size = given["validation_batch_size"] or given["batch_size"]
        source = sources.source_of(self._model, data, options | {"batch_size": size})
        return source if source.batches and not source.has_state and source.sketch and all(source.sketch) else None

    def evaluate(self, callbacks: Any) -> dict[str, Any]:
        """Scores the model on this machine alone."""
        model, given = self._model, self._given
        x, y, weights = keras.utils.unpack_x_y_sample_weight(self.held_out)
        size, steps = given["validation_batch_size"] or given["batch_size"], given["validation_steps"]
        data = {"x": x, "y": y, "sample_weight": weights, "batch_size": size}
        if getattr(model, "_eval_epoch_iterator", None) is None:
            pace = {"steps_per_epoch": steps, "steps_per_execution": model.steps_per_execution}
            model._eval_epoch_iterator = backends.current().epoch_iterator(model, **pace, **data)
        return dict(
            model.evaluate(**data, steps=steps, callbacks=callbacks, return_dict=True, _use_cached_eval_dataset=True)
        )


def _as_the_backend_holds(data: Any, callbacks: list[Any]) -> Any:
    """Copies the arrays that a callback reaches. TensorFlow's `model.fit` copies all, so no write to one counts."""
    reached = graph.walk(dict(enumerate(callbacks))) if keras.backend.backend() == "tensorflow" else ()
    held = [each for _, owner in reached for each in graph.members(owner).values() if type(each) is np.ndarray]

    def frozen(part: Any) -> Any:
        return part.copy() if type(part) is np.ndarray and any(np.may_share_memory(part, h) for h in held) else part

    return keras.tree.map_structure(frozen, data) if held and can_convert_arrays(data) else data


def _refuse_other_loops(model: Any) -> None:
    strategy = getattr(model, "_distribute_strategy", None) or keras.distribution.distribution()
    if strategy is not None:
        raise InputError(
            f"the model is spread over devices by {type(strategy).__name__}, but each copy trains on one; "
            "build it without that, and give psctl run a worker for each GPU"
        )
    if keras.backend.backend() != "torch" and definition.overrides(model, "make_train_function"):
        raise InputError("the model overrides make_train_function, which fit does not call; move that into train_step")
