"""The ps's copy of the model: inference, evaluation and export."""

import math
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from predictor.inference import BATCH_ROWS
from psserver import limits
from psserver.data.dataset import Dataset
from psserver.data.form import fits
from psserver.errors import InputError
from psserver.job import BUILT_IN_MODELS, Job
from psserver.keras import optimizers
from psserver.keras.model import Model
from psserver.layout import Array
from psserver.store.optimizers import Optimizer


class ServedModel(Model):
    def __init__(self, job: Job, data: Dataset) -> None:
        keras.utils.set_random_seed(job.seed)
        super().__init__(job, data)
        self.classes = data.classes
        # A model that does not suit the data fails here, once, rather than on every worker.
        with self.blamed("on the first samples"):
            x, y = self.inputs(data.train.x[:2]), self.targets(data.train.y[:2])
            outputs = self.keras(x, training=False)
            self.keras.compute_loss(x, tf.convert_to_tensor(y), outputs, training=False)
        width = math.prod(outputs.shape[1:])
        if 1 < width < len(self.classes):
            raise InputError(f"the model {self.name} has {width} outputs, but the data has {len(self.classes)} classes")

    def trace(self) -> None:
        self._infer = tf.function(
            lambda x: self.keras(x, training=False), input_signature=[self.input_spec], autograph=False
        )

    def compiled_optimizer(self, job: Job) -> Optimizer | None:
        """The optimizer that the user compiled with, unless `--optimizer` names another."""
        optimizer = self.keras.optimizer
        if self.name in BUILT_IN_MODELS or optimizer is None:
            return None
        if job.optimizer not in (
            None,
            *{"SGD": ("sgd", "momentum")}.get(kind := type(optimizer).__name__, (kind.lower(),)),
        ):
            return None
        return optimizers.from_keras(optimizer, rate_given=job.learning_rate is not None)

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

    def evaluate(self) -> dict[str, float | None]:
        test = self.data.test
        with self.blamed("on the test data"):
            self.keras.test_function = None  # traced, perhaps, before frozen weights changed
            scores = self.keras.evaluate(self.inputs(test.x), self.targets(test.y), BATCH_ROWS, 0, return_dict=True)
            batches = (test.x[start : start + BATCH_ROWS] for start in range(0, len(test), BATCH_ROWS))
            outputs = np.concatenate([self.infer(batch) for batch in batches]).reshape(len(test), -1)
        if outputs.shape[1] > 1:
            chosen = outputs.argmax(axis=1)
        else:
            logits = getattr(self.keras.loss, "from_logits", False)
            chosen = outputs[:, 0] > 0 if logits else np.rint(outputs[:, 0])
        scores["accuracy"] = np.mean(chosen == test.y)
        return {f"test_{name}": float(v) if np.isfinite(v) else None for name, v in scores.items() if np.ndim(v) == 0}

    def save(self, path: Path) -> None:
        with self.blamed("to save"):
            if self.keras.optimizer is not None and not self.keras.optimizer.built:
                self.keras.optimizer.build(self.keras.trainable_variables)  # or every load warns of its missing slots
            self.keras.save(path)
