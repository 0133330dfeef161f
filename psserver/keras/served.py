"""A model that is not being trained: inference and evaluation."""

import math
from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from predictor.inference import BATCH_ROWS
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.errors import InputError
from psserver.keras import definition, inference, roles
from psserver.keras.model import Model
from psserver.tensors.layout import Array

Scores = dict[str, float | None]  # None stands for NaN or Inf, which JSON lacks


class ServedModel(Model):
    @classmethod
    def of(cls, job: Job, data: Dataset) -> Self:
        keras.utils.set_random_seed(job.seed)
        return cls(job.model, *definition.for_job(job, data))

    def __init__(self, name: str, network: Any, data: Dataset) -> None:
        super().__init__(name, network, data)
        self.classes = data.classes
        # A model that does not suit the data fails here, once, rather than on every worker.
        stock_loss = hasattr(keras.losses, definition.loss_name(network))
        if data.classes and self.width < data.outputs and (self.width, data.outputs) != (1, 2):
            raise InputError(f"the model {name} has {self.width} outputs, but the data has {data.outputs} classes")
        if not data.classes and self.width != data.outputs and stock_loss:
            raise InputError(f"the model {name} has {self.width} outputs, but each label has {data.outputs} value(s)")
        with self.user_errors("on the first samples"):
            x, y = self.inputs(data.train.x[:2]), keras.ops.convert_to_tensor(self.targets(data.train.y[:2]))
            if definition.overrides(network, "test_step"):
                network.test_on_batch(x, y)
            else:
                self._loss_and_outputs(keras.ops.convert_to_tensor(x), y)

    def load(self, arrays: Sequence[Array]) -> None:
        super().load(arrays)
        roles.apply_constraints(self.keras)

    def trace(self) -> None:
        self._infer = self.compiled(lambda x: self.keras(x, training=False), labelled=False)
        self._score = self.compiled(self._loss_and_outputs, labelled=True)

    def _loss_and_outputs(self, x: Any, y: Any) -> tuple[Any, Any]:
        outputs = self.keras(x, training=False)
        self.keras.compute_metrics(x, y, outputs)
        return self.loss(x, y, outputs, training=False), outputs

    def conform(self, inputs: Array) -> Array:
        return inference.conformed(inputs, self.input_shape)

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
                    for name, value in self.keras.test_on_batch(x, y, return_dict=True).items():
                        own_scores[name] = own_scores.get(name, 0.0) + value * len(batch) / len(test)
                else:
                    mean, outputs = self._score(x, y)
                loss += float(mean) * len(batch)
                right += int(np.sum(self._chosen(np.asarray(outputs)) == batch.y)) if self.data.classes else 0
            scores = self.keras.get_metrics_result() | {"loss": loss / len(test)} | own_scores
        scores["accuracy"] = right / len(test) if self.data.classes else scores.get("accuracy", math.nan)
        return {f"test_{name}": float(v) if np.isfinite(v) else None for name, v in scores.items() if np.ndim(v) == 0}

    @property
    def threshold(self) -> float:
        """Above this, a single output means the second of two classes."""
        signed = getattr(self.keras.loss, "from_logits", False) or "hinge" in definition.loss_name(self.keras)
        return 0.0 if signed else 0.5

    def _chosen(self, outputs: Array) -> Array:
        outputs = outputs.reshape(len(outputs), -1)
        chosen: Array = outputs.argmax(axis=1) if self.width > 1 else outputs[:, 0] > self.threshold
        return chosen
