"""A model that is not being trained: inference and evaluation."""

import math
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from predictor.inference import BATCH_ROWS
from psserver import limits
from psserver.config.form import fits
from psserver.config.job import Job
from psserver.data.dataset import Dataset
from psserver.errors import InputError
from psserver.keras import definition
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
        # A model that does not suit the data fails here, once, rather than on every worker.
        stock_loss = hasattr(keras.losses, definition.loss_name(network))
        if data.classes and self.width < data.outputs and (self.width, data.outputs) != (1, 2):
            raise InputError(f"the model {name} has {self.width} outputs, but the data has {data.outputs} classes")
        if not data.classes and self.width != data.outputs and stock_loss:
            raise InputError(f"the model {name} has {self.width} outputs, but each label has {data.outputs} value(s)")
        with self.user_errors("on the first samples"):
            self._loss_and_outputs(self.inputs(data.train.x[:2]), tf.constant(self.targets(data.train.y[:2])))

    def trace(self) -> None:
        self._infer = self.compiled(lambda x: self.keras(x, training=False), labelled=False)
        self._score = self.compiled(self._loss_and_outputs, labelled=True)

    def _loss_and_outputs(self, x: Any, y: Any) -> tuple[Any, Any]:
        outputs = self.keras(x, training=False)
        self.keras.compute_metrics(x, y, outputs)
        return self.loss(x, y, outputs, training=False), outputs

    def conform(self, inputs: Array) -> Array:
        """A caller's samples as a batch for the model. This runs no op, so any thread may call it."""
        if not (inputs.ndim and fits(inputs.shape[1:], self.input_shape)):
            if not fits(inputs.shape, self.input_shape):
                raise InputError(f"the input has shape {inputs.shape}, expected samples of shape {self.input_shape}")
            inputs = inputs[None]
        if not 0 < len(inputs) <= limits.PREDICT_ROWS:
            raise InputError(f"the input has {len(inputs):,} samples, expected 1 to {limits.PREDICT_ROWS:,}")
        if inputs.dtype.kind == "f" and not (math.isfinite(inputs.min()) and math.isfinite(inputs.max())):
            raise InputError("the input holds NaN or Inf")
        return inputs.reshape(len(inputs), *self.input_shape)

    def infer(self, inputs: Array) -> Array:
        return np.asarray(self._infer(self.inputs(inputs)))

    def evaluate(self) -> Scores:
        """The compiled loss and metrics on the test data, and the accuracy where there are classes."""
        test, loss, right = self.data.test, 0.0, 0
        with self.user_errors("on the test data"):
            self.keras.reset_metrics()
            for start in range(0, len(test), BATCH_ROWS):
                batch = test[start : start + BATCH_ROWS]
                mean, outputs = self._score(self.inputs(batch.x), self.targets(batch.y))
                loss += float(mean) * len(batch)
                right += int(np.sum(self._chosen(np.asarray(outputs)) == batch.y)) if self.data.classes else 0
            scores = self.keras.get_metrics_result() | {"loss": loss / len(test)}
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
