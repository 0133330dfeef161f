"""Models that a guess about their inputs or labels would spoil. Each trains well under plain `model.fit`."""

import keras
from keras import layers, ops

keras.utils.set_random_seed(1)


def _of(input_shape, stack, loss, rate=0.05, dtype=None, **options):
    model = keras.Sequential([keras.Input(input_shape, dtype=dtype), *stack])
    model.compile(keras.optimizers.Adam(rate), loss, **options)
    return model


class Squared(keras.losses.Loss):
    def call(self, labels, outputs):
        return ops.mean(ops.square(labels - outputs), axis=-1)


def loss_class(input_shape, _):
    return _of(input_shape, [layers.Dense(1, "sigmoid")], Squared())


def dot_loss(labels, outputs):
    return -ops.sum(labels * ops.log(outputs + 1e-7), axis=1)


def one_hot_loss(input_shape, classes):
    return _of(input_shape, [layers.Dense(classes, "softmax")], dot_loss, metrics=[keras.metrics.F1Score()])


def spectral(input_shape, _):
    return _of(input_shape, [layers.SpectralNormalization(layers.Dense(4), name="bounded"), layers.Dense(1)], "mse")


def stateful(input_shape, classes):
    stack = [layers.Reshape((-1, 1)), layers.GRU(4, stateful=True, name="memory"), layers.Dense(classes, "softmax")]
    model = keras.Sequential([keras.Input(batch_shape=(8, *input_shape)), *stack])
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def dropout(input_shape, classes):
    return _of(input_shape, [layers.Dropout(0.5), layers.Dense(classes, "softmax")], "sparse_categorical_crossentropy")


IDS = list(range(900_000_001, 900_000_009))


def ids(input_shape, classes):
    (lookup := layers.IntegerLookup(output_mode="multi_hot")).adapt([[each] for each in IDS])
    stack = [lookup, layers.Dense(classes, "softmax")]
    return _of(input_shape, stack, "sparse_categorical_crossentropy", dtype="int64")


def tagger(input_shape, tags):
    stack = [layers.Embedding(9, 8, mask_zero=True), layers.Dense(tags, "softmax")]
    return _of(input_shape, stack, "sparse_categorical_crossentropy", dtype="int32", metrics=["accuracy"])
