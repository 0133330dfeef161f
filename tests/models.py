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


def uncompiled(input_shape, num_classes):
    return keras.Sequential([keras.Input(input_shape), layers.Flatten(), layers.Dense(num_classes)])


def broken(input_shape, num_classes):
    return 1 / 0
