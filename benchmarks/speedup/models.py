"""The task's Keras models, as `--model` takes them."""

import time
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from benchmarks.speedup.task import BATCH, Task, scores

step_ends: list[float] = []  # of this process's training steps


def _sleep_until(deadline: float) -> float:
    time.sleep(max(0.0, deadline - time.time()))
    return deadline


def _end_step(deadline: float) -> float:
    _sleep_until(deadline)
    step_ends.append(time.monotonic())
    return deadline


def _padded(step: Any, data: Any, seconds: float, sleep: Any) -> Any:
    began = tf.timestamp()
    with tf.control_dependencies([began]):
        logs = step(tf.nest.map_structure(tf.identity, data))
    with tf.control_dependencies(tf.nest.flatten(logs)):
        slept = tf.numpy_function(sleep, [began + seconds], tf.float64)
    with tf.control_dependencies([slept]):
        return tf.nest.map_structure(tf.identity, logs)


@keras.saving.register_keras_serializable("speedup")
class Padded(keras.Sequential):
    """Keras's own step under XLA, and then a sleep to the end of the task's step time."""

    step_seconds = 0.0

    def train_step(self, data: Any) -> Any:
        return _padded(tf.function(super().train_step, jit_compile=True), data, self.step_seconds, _end_step)

    def test_step(self, data: Any) -> Any:
        return _padded(super().test_step, data, self.step_seconds / 3, _sleep_until)


@keras.saving.register_keras_serializable("speedup")
class Sleep(layers.Layer):
    """Pads a step of the step-by-step modes, which take no `train_step`."""

    seconds = 0.0

    def call(self, x: Any, training: bool = False) -> Any:
        if not training:
            return x
        with tf.control_dependencies([tf.numpy_function(_end_step, [tf.timestamp() + self.seconds], tf.float64)]):
            return tf.identity(x)


def _layers(name: str) -> list[Any]:
    def normalised(layer: Any) -> list[Any]:
        return [layer, layers.BatchNormalization(), layers.ReLU()]

    if name == "mlp":
        hidden = [layers.Flatten(), *normalised(layers.Dense(512)), *normalised(layers.Dense(256))]
    else:
        convolutions = [*normalised(layers.Conv2D(8, 3, 2, "same")), *normalised(layers.Conv2D(16, 3, 2, "same"))]
        hidden = [layers.Reshape((28, 28, 1)), *convolutions, layers.Flatten(), *normalised(layers.Dense(640))]
    return [keras.Input((28, 28)), layers.Rescaling(1 / 255), *hidden, layers.Dense(10, "softmax")]


def _compiled(model: Any, task: Task, rate: Any) -> Any:
    optimizer = keras.optimizers.Adam(rate) if task.optimizer == "adam" else keras.optimizers.SGD(rate, 0.9)
    model.compile(optimizer, "sparse_categorical_crossentropy", jit_compile=False)
    return model


def of(task: Task) -> Any:
    model = Padded(_layers(task.model))
    model.step_seconds = task.step_seconds
    return _compiled(model, task, keras.optimizers.schedules.CosineDecay(task.rate, task.steps))


def padded(*_: object) -> Any:
    return of(Task.from_environment())


def sleeping(*_: object) -> Any:
    """Its sleep is the task's step time, less that of the step's own arithmetic."""
    task, sleep = Task.from_environment(), Sleep()
    trial = _compiled(keras.Sequential(_layers(task.model)), task, 0.0)
    step, batch = tf.function(trial.train_step), (tf.zeros((BATCH, 28, 28)), tf.zeros(BATCH))
    times = []
    for _ in range(20):
        began = time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - began)
    sleep.seconds = task.step_seconds - min(times)
    return _compiled(keras.Sequential([*_layers(task.model), sleep]), task, task.rate)


def scores_of(model: Any) -> dict[str, float]:
    infer = tf.function(lambda x: model(x, training=False))
    return scores(lambda x: infer(x).numpy())
