"""Every layer that holds something beside its trainable weights."""

from functools import partial

import keras
import numpy as np
from keras import layers, optimizers

from psserver.keras import fit
from tests.differential.scripts import LABELS, X, Y, accuracy, classifier, error, line, near, script, usual


def regression(*stack, rate=0.02, shape=(4,), dtype=None):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *stack])
    model.compile(optimizers.Adam(optimizers.schedules.CosineDecay(rate, 300)), "mse")
    return model


@script(core=("alone",))
def batch_normalization():
    model = classifier(norm := layers.BatchNormalization(momentum=0.9), layers.Dense(8, "relu"), layers.Dropout(0.1))
    fit(model, 3 * X + 10, LABELS, 16, 6, 0, validation_split=0.1)
    statistics = {"mean": near(norm.moving_mean, 0.7), "variance": near(norm.moving_variance, 3)}
    return statistics | {"accuracy": near(accuracy(model, 3 * X + 10), 0.05), "momentum": norm.momentum}


@script()
def spectral_normalization():
    model = regression(
        layers.SpectralNormalization(layers.Dense(4, kernel_initializer="orthogonal")), layers.Dense(1), rate=0.05
    )
    figures = {"loss": near(fit(model, X, Y, 8, 5, 0).history["loss"][-1], 0.05)}
    if keras.backend.backend() == "jax":  # where `model.fit` drops the normalised kernel after each step
        return figures
    return figures | {"error": near(error(model), 0.05), "norm": near(np.linalg.norm(model.get_weights()[0], 2), 0.1)}


@script()
def adapted_layers():
    bins, scale = layers.Discretization(num_bins=4, output_mode="one_hot"), layers.Normalization()
    scale.adapt(x := 50 * X + 100)
    bins.adapt(x)
    given = keras.Input((4,))
    model = keras.Model(given, layers.Dense(1)(layers.Concatenate()([scale(given), layers.Flatten()(bins(given))])))
    model.compile(optimizers.SGD(0.02), "mse")
    fit(model, x, Y, 8, 5, 0)
    return {"error": near(error(model, x), 0.03), "mean": near(scale.mean, 1e-3)}


@script(backends=("tensorflow",))
def vocabularies():
    import tensorflow as tf

    words, numbers = tf.constant(np.array(["no", "yes"])[LABELS]), 10 * LABELS + 3
    inputs = [keras.Input((1,), dtype=dtype) for dtype in ("string", "string", "int64")]
    lookups = [
        kind(output_mode="multi_hot") for kind in (layers.TextVectorization, layers.StringLookup, layers.IntegerLookup)
    ]
    for lookup, column in zip(lookups, columns := [words, words, numbers], strict=True):
        lookup.adapt(column)
    joined = layers.Concatenate()(
        [layers.Flatten()(keras.ops.cast(f(x), "float32")) for f, x in zip(lookups, inputs, strict=True)]
    )
    model = keras.Model(inputs, layers.Dense(1)(joined))
    model.compile(optimizers.SGD(0.05), "mse")
    return {"loss": near(fit(model, [each[:, None] for each in columns], LABELS, 8, 4, 0).history["loss"][-1], 1e-3)}


@script()
def constraints_and_penalties():
    dense = layers.Dense(
        1, kernel_constraint="non_neg", kernel_regularizer="l2", activity_regularizer=keras.regularizers.L2(1e-3)
    )
    fit(model := regression(dense, rate=0.05), X, Y, 8, 5, 0)
    return {"kernel": near(dense.kernel, 0.15), "is kept": bool(model.get_weights()[0].min() >= 0)}


@script()
def noise_layers():
    noisy = [layers.GaussianNoise(0.5), layers.GaussianDropout(0.1), layers.Dropout(0.2, seed=1)]
    loss = fit(model := regression(*noisy, layers.Dense(1), rate=0.05), X, Y, 8, 5, 0).history["loss"][-1]
    return {"error": near(error(model), 0.25), "loss": near(loss, 0.5)}


@script()
def embedding():
    rows = np.arange(480)[:, None] % 40
    model = regression(layers.Embedding(40, 1), layers.Flatten(), rate=0.1, shape=(1,), dtype="int32")
    fit(model, rows, y := np.sin(rows).astype("f"), 8, 5, 0)
    return {"error": near(error(model, rows, y), 0.01)}


def recurrent(make, shape=(2, 2)):
    model = regression(make(), layers.Flatten(), layers.Dense(1), rate=0.04, shape=shape)
    fit(model, x := X.reshape(-1, *shape), Y, 8, 5, 0)
    return {"error": near(error(model, x), 0.1)}


script("simple_rnn")(partial(recurrent, lambda: layers.Bidirectional(layers.SimpleRNN(8))))
script("lstm_and_gru")(
    partial(recurrent, lambda: keras.Sequential([layers.LSTM(8, return_sequences=True), layers.GRU(8)]))
)
script("cell")(partial(recurrent, lambda: layers.RNN(layers.GRUCell(8, dropout=0.01))))
script("time_distributed")(partial(recurrent, lambda: layers.TimeDistributed(layers.Dense(4))))
for rank, kind in enumerate((layers.ConvLSTM1D, layers.ConvLSTM2D, layers.ConvLSTM3D), 1):
    script(f"conv_lstm_{rank}d")(partial(recurrent, partial(kind, 8, 1), (2, *[1] * rank, 2)))


@script(core=("shared",), refusal="stateful")
def stateful_rnn():
    model = keras.Sequential([keras.Input((2, 2), batch_size=8), layers.SimpleRNN(8, stateful=True), layers.Dense(1)])
    model.compile(optimizers.Adam(0.02), "mse")
    return {"loss": near(fit(model, X.reshape(-1, 2, 2), Y, 8, 4, 0, shuffle=False).history["loss"][-1], 0.1)}


@script(backends=("torch",), core=("shared",))
def torch_module():
    import torch

    module = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    model = regression(layers.TorchModuleWrapper(module, output_shape=(None, 1)), rate=0.05)
    history = fit(model, x := 3 * X + 10, Y, 16, 10, 0, validation_split=0.2).history
    figures = {"batches": int(module[0].num_batches_tracked), "val_loss": near(history["val_loss"][-1], 0.15)}
    return figures | {"error": near(error(model, x), 0.15), "mean": near(module[0].running_mean, 0.7)}


@script(backends=("jax",))
def jax_layer():
    def call(params, state, inputs, training):
        mean = 0.9 * state["mean"] + 0.1 * inputs.mean(0) if training else state["mean"]
        return (inputs - mean) @ params["kernel"], {"mean": mean}

    own = layers.JaxLayer(call, params={"kernel": np.zeros((4, 1), "f")}, state={"mean": np.zeros(4, "f")})
    fit(model := regression(own, rate=0.05), X + 5, Y, 16, 10, 0)
    return {"error": near(error(model, X + 5), 0.1), "mean": near(own.state["mean"], 0.25)}


@script(backends=("jax",))
def flax_layer():
    from flax import linen

    class Centred(linen.Module):
        @linen.compact
        def __call__(self, inputs, training):
            return linen.Dense(1)(linen.BatchNorm(not training, momentum=0.9)(inputs))

    own = layers.FlaxLayer(Centred())
    fit(model := regression(own, rate=0.05), X + 5, Y, 16, 10, 0)
    return {"error": near(error(model, X + 5), 0.1)}


@script(backends=("torch",), refusal="the metric count keeps rows outside its variables")
def metric_with_python_state():
    class Count(keras.metrics.Metric):
        rows = 0

        def reset_state(self):
            self.rows = 0

        def update_state(self, true, predicted, sample_weight=None):
            self.rows += len(true)

        def result(self):
            return self.rows

    model = line(metrics=[Count(name="count")])
    return usual(model, fit(model, X, Y, 8, 4, 0))
