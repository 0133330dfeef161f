"""A model that is not being trained: inference and evaluation."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import keras
import numpy as np

from predictor.inference import BATCH_ROWS
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.errors import InputError
from psserver.keras import definition, export, inference, optimizers, roles
from psserver.keras.model import Model
from psserver.keras.step import score_batch
from psserver.optim.optimizers import Optimizer
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

Scores = dict[str, Any]  # a number, or one for each class; None stands for NaN or Inf, which JSON lacks

_CLEARLY_BETTER = 0.25  # in accuracy


class ServedModel(Model):
    @classmethod
    def of(cls, job: Job, data: Dataset) -> Self:
        keras.utils.set_random_seed(job.seed)
        return cls(job.model, *definition.for_job(job, data))

    def adopt_classes(self, classes: tuple[str, ...] | None = None) -> None:
        """Names the outputs as an earlier start did, or else as a model that was trained before means them."""
        self.data = self.data.with_classes(self._own_classes() if classes is None else classes)
        self.classes = self.data.classes

    def _own_classes(self) -> tuple[str, ...]:
        data, classes = self.data, self.data.classes
        if data.are_among(saved := export.classes_in(self.name)) and len(saved) == self.width:
            return saved
        if len(classes) < self.width and classes:
            if data.are_among(numbers := tuple(map(str, range(self.width)))):
                log.info("the model has %d outputs, so each label stays the number that it is", self.width)
                return numbers
            log.warning(
                "warning: the model has %d outputs for %d classes, which take the first: %s; "
                "if its head was trained before, name each class by the number of its output",
                *(self.width, len(classes), ", ".join(f"{name} is {i}" for i, name in enumerate(classes[:5]))),
            )
        elif len(classes) == self.width and (as_text := tuple(sorted(classes))) != classes:
            trial = data.train[:: max(1, len(data.train) // BATCH_ROWS)]
            chosen, names = self._chosen(self.infer(trial.x)), np.array(classes)[trial.y]
            if np.mean(np.array(as_text)[chosen] == names) > np.mean(chosen == trial.y) + _CLEARLY_BETTER:
                log.info("the model knows the classes in Keras's order of folders: %s, ...", ", ".join(as_text[:5]))
                return as_text
        return classes

    def __init__(self, name: str, network: Any, data: Dataset) -> None:
        super().__init__(name, network, data)
        self.classes = data.classes
        # A model that does not suit the data fails here, once, rather than on every worker.
        stock_loss = hasattr(keras.losses, definition.loss_name(network))
        if data.classes and self.width < data.outputs and (self.width, data.outputs) != (1, 2):
            raise InputError(f"the model {name} has {self.width} outputs, but the data has {data.outputs} classes")
        if not (data.classes or data.tags) and self.width != data.outputs and stock_loss:
            raise InputError(f"the model {name} has {self.width} outputs, but each label has {data.outputs} value(s)")
        with self.user_errors("on the first samples"):
            x, y = self.inputs(data.train.x[:2]), keras.ops.convert_to_tensor(self.targets(data.train.y[:2]))
            if definition.overrides(network, "test_step"):
                score_batch(network, (x, y))
            else:
                self._loss_and_outputs(keras.ops.convert_to_tensor(x), y)

    def load(self, arrays: Sequence[Array]) -> None:
        super().load(arrays)
        roles.apply_constraints(self.keras)

    def trace(self) -> None:
        self._predictor: inference.Predictor | None = None
        self._infer = self.compiled(lambda x: self.keras(x, training=False), labelled=False)
        self._score = self.compiled(self._loss_and_outputs, labelled=True)

    def _loss_and_outputs(self, x: Any, y: Any) -> tuple[Any, Any]:
        outputs = self.keras(x, training=False)
        self.keras.compute_metrics(x, y, outputs)
        return self.loss(x, y, outputs, training=False), outputs

    @property
    def predictor(self) -> inference.Predictor:
        """For callers of predict. It is traced when the first one asks."""
        if self._predictor is None:
            dtype = definition.input_dtype(self.data)
            self._predictor = inference.Predictor(
                self.keras, self.data.classes, self.data.schema, dtype, self.threshold
            )
        return self._predictor

    def predict(self, inputs: Sequence[Array]) -> dict[str, Array]:
        return self.predictor.predict(inputs)

    def architecture(self) -> str | None:
        return definition.architecture(self.keras)

    def optimizer(self, job: Job) -> Optimizer | None:
        """Translates the compiled optimizer for the ps, unless the job's flags name another."""
        return optimizers.compiled(self.keras.optimizer, job)

    @property
    def optimizer_class(self) -> str:
        return type(optimizers.unwrapped(self.keras.optimizer)).__name__

    def export(self, path: Path) -> None:
        export.to_keras(self.keras, self.data.classes, self.data.schema, path)

    def weights_in(self, path: Path) -> list[Array]:
        """Reads the weights of a .keras file that holds a model like this one."""
        return export.weights_in(path, self.keras)

    def infer(self, inputs: Array) -> Array:
        return np.asarray(self._infer(self.inputs(inputs)))

    def evaluate(self) -> Scores:
        """The compiled loss and metrics on the test data, and the accuracy where there are classes."""
        test, loss, right, own_scores = self.data.test, 0.0, 0, dict[str, Any]()
        with self.user_errors("on the test data"):
            self.keras.reset_metrics()
            for start in range(0, len(test), BATCH_ROWS):
                batch = test[start : start + BATCH_ROWS]
                x, y = self.inputs(batch.x), self.targets(batch.y)
                if definition.overrides(self.keras, "test_step"):
                    mean, outputs = math.nan, self._infer(x)
                    for name, value in score_batch(self.keras, (x, y)).items():
                        own_scores[name] = own_scores.get(name, 0.0) + value * len(batch) / len(test)
                else:
                    mean, outputs = self._score(x, y)
                loss += float(mean) * len(batch)
                right += int(np.sum(self._chosen(np.asarray(outputs)) == batch.y)) if self.data.classes else 0
            scores = self.keras.get_metrics_result() | {"loss": loss / len(test)} | own_scores
        scores["accuracy"] = (
            right / (len(test) + self.data.unknown) if self.data.classes else scores.get("accuracy", math.nan)
        )
        numbers = {name: np.asarray(value, np.float64) for name, value in scores.items() if np.ndim(value) <= 1}
        return {f"test_{name}": np.where(np.isfinite(v), v, np.array(None)).tolist() for name, v in numbers.items()}

    @property
    def threshold(self) -> float:
        """Above this, a single output means the second of two classes."""
        signed = getattr(self.keras.loss, "from_logits", False) or "hinge" in definition.loss_name(self.keras)
        return 0.0 if signed else 0.5

    def _chosen(self, outputs: Array) -> Array:
        outputs = outputs.reshape(len(outputs), -1)
        chosen: Array = outputs.argmax(axis=1) if self.width > 1 else outputs[:, 0] > self.threshold
        return chosen
