"""Models as users write them, for `--model FILE.py:FUNCTION`."""

import keras
import numpy as np
from keras import layers


def _compiled(input_shape, num_classes, middle, optimizer, loss="sparse_categorical_crossentropy"):
    first = [keras.Input(input_shape), layers.Rescaling(1 / 128), layers.Flatten()]
    model = keras.Sequential([*first, *middle, layers.Dense(num_classes, activation="softmax")])
    model.compile(optimizer, loss)
    return model


def small(input_shape, num_classes):
    hidden = layers.Dense(16, activation="tanh", kernel_regularizer=keras.regularizers.L2(0.01))
    return _compiled(input_shape, num_classes, [hidden], keras.optimizers.SGD(0.05, momentum=0.9))


def small_relu(input_shape, num_classes):
    return _compiled(input_shape, num_classes, [layers.Dense(16, activation="relu")], "adam")


def assorted(input_shape, num_classes):
    normalization = layers.Normalization()
    normalization.adapt(np.random.default_rng(0).random((50, int(np.prod(input_shape)))))
    middle = [normalization, layers.Dense(48, trainable=False), layers.BatchNormalization(momentum=0.9)]
    return _compiled(input_shape, num_classes, middle, keras.optimizers.Adam(0.01), "categorical_crossentropy")


def embedding(input_shape, num_classes):
    stack = [keras.Input((64,), dtype="int32"), layers.Embedding(256, 4), layers.Flatten()]
    model = keras.Sequential([*stack, layers.Dense(num_classes, activation="softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def too_narrow(input_shape, num_classes):
    return small(input_shape, 2)


def constrained(input_shape, num_classes):
    return _compiled(input_shape, num_classes, [layers.Dense(4, kernel_constraint="non_neg")], "sgd")


@keras.saving.register_keras_serializable()
class Counter(keras.Layer):
    def build(self, _):
        self.count = self.add_weight((), "zeros", "int32", trainable=False, name="count")

    def call(self, x, training=False):
        if training:
            self.count.assign_add(1)
        return x


def with_more_state(input_shape, num_classes):
    """Its average never moves, so the result is what a first step made of the first weights."""
    middle = [Counter(), layers.Dense(4)]
    return _compiled(input_shape, num_classes, middle, keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=1.0))


def uncompiled(input_shape, num_classes):
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), layers.Dense(num_classes)])


def broken(input_shape, num_classes):
    return 1 / 0


def regressor(input_shape, num_classes):
    hidden = [
        layers.Rescaling(0.01),
        layers.Dense(64, activation="relu", kernel_initializer=keras.initializers.RandomNormal()),
    ]
    model = keras.Sequential([keras.Input(input_shape), layers.Flatten(), *hidden, layers.Dense(num_classes)])
    model.compile(keras.optimizers.RMSprop(0.001), "mse", metrics=["mean_absolute_error"])
    return model


def binary(input_shape, num_classes):
    model = keras.Sequential([keras.Input(input_shape), layers.Rescaling(1 / 128), layers.Flatten(), layers.Dense(1)])
    model.compile(
        "sgd",
        keras.losses.BinaryCrossentropy(from_logits=True),
        metrics=[keras.metrics.AUC(name="auc", from_logits=True)],
    )
    return model


class Gain(layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(shape=(shape[-1],), initializer="ones")

    def call(self, x):
        self.add_loss(0.01 * keras.ops.mean(keras.ops.square(x)))
        return x * self.gain


class _Unsavable(layers.Identity):
    def __init__(self, thing):
        super().__init__()


def unsavable(input_shape, num_classes):
    return _compiled(input_shape, num_classes, [_Unsavable(object())], "sgd")


def own_loss(labels, outputs):
    return keras.ops.sqrt(1 + keras.losses.sparse_categorical_crossentropy(labels, outputs))


def custom(input_shape, num_classes):
    return _compiled(input_shape, num_classes, [Gain()], keras.optimizers.SGD(0.1, global_clipnorm=0.05), own_loss)


def scheduled(input_shape, num_classes):
    rate = keras.optimizers.schedules.PiecewiseConstantDecay([3], [0.01, 0.001])
    middle = [layers.Dense(8, use_bias=False, kernel_constraint="non_neg"), layers.BatchNormalization()]
    return _compiled(input_shape, num_classes, middle, keras.optimizers.Lion(rate))


def half_precision(input_shape, num_classes):
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, amsgrad=True))
    return _compiled(input_shape, num_classes, [layers.Dense(8, dtype="mixed_float16")], optimizer)


def with_xla(input_shape, num_classes):
    model = small(input_shape, num_classes)
    model.compile(keras.optimizers.SGD(0.05, 0.9, gradient_accumulation_steps=2), model.loss, jit_compile=True)
    return model


class OwnSteps(keras.Sequential):
    def train_step(self, data):
        return super().train_step((255 - data[0], data[1]))

    def test_step(self, data):
        x, y = data
        return super().test_step((255 - x, y)) | {"answer": 42.0}


def own_steps(input_shape, num_classes):
    model = OwnSteps([keras.Input(input_shape), *small(input_shape, num_classes).layers])
    model.compile("nadam", "sparse_categorical_crossentropy")
    return model
