"""Whole programs, of the kinds that people publish."""

import tempfile

import keras
import numpy as np
from keras import callbacks, layers, ops, optimizers

from psserver.keras import fit
from tests.differential.scripts import LABELS, X, Y, accuracy, classifier, error, line, near, script

POINTS = (np.tile(X[:, :2], (2, 1)) * [0.5, 0.25] + [2, -1]).astype("f")


def mlp(inputs, outputs, width=16):
    return keras.Sequential([keras.Input((inputs,)), layers.Dense(width, "leaky_relu"), layers.Dense(outputs)])


def decaying(rate, steps, **settings):
    return optimizers.Adam(optimizers.schedules.CosineDecay(rate, steps), **settings)


@script(backends=("tensorflow",), repeats=False)
def wgan_with_gradient_penalty():
    import tensorflow as tf

    class WGAN(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.generator = mlp(2, 1), mlp(2, 2)

        def compile(self, for_critic, for_generator):
            super().compile()
            self.for_critic, self.for_generator = for_critic, for_generator

        def train_step(self, real):
            for _ in range(3):
                with tf.GradientTape() as tape:
                    fake = self.generator(tf.random.normal(tf.shape(real)))
                    between = real + tf.random.uniform((tf.shape(real)[0], 1)) * (fake - real)
                    with tf.GradientTape() as inner:
                        inner.watch(between)
                        score = self.critic(between)
                    penalty = (tf.norm(inner.gradient(score, between), axis=1) - 1) ** 2
                    gap = tf.reduce_mean(self.critic(fake) - self.critic(real)) + 0.1 * tf.reduce_mean(penalty)
                self.for_critic.apply(tape.gradient(gap, own := self.critic.trainable_weights), own)
            with tf.GradientTape() as tape:
                cost = -tf.reduce_mean(self.critic(self.generator(tf.random.normal(tf.shape(real)))))
            self.for_generator.apply(tape.gradient(cost, own := self.generator.trainable_weights), own)
            return {"d_loss": gap, "g_loss": cost}

    (model := WGAN()).compile(
        decaying(0.005, 3600, beta_1=0.5, beta_2=0.9), decaying(0.003, 1200, beta_1=0.5, beta_2=0.9)
    )
    history = fit(model, POINTS, batch_size=16, epochs=20, verbose=0).history
    made, counts = model.generator(X[:, 2:]).numpy(), (model.for_critic.iterations, model.for_generator.iterations)
    return {"mean": near(made.mean(0), 0.3), "spread": near(made.std(0), 0.3), "counts": [*map(int, counts), *history]}


@script(backends=("torch",), repeats=False)
def gan_in_torch():
    import torch

    class GAN(keras.Model):
        def __init__(self):
            super().__init__()
            self.critic, self.generator, self.built = mlp(2, 1), mlp(2, 2), True
            self.for_critic, self.for_generator = (decaying(0.005, 600, beta_1=0.5) for _ in range(2))

        def descend(self, player, optimizer, cost):
            self.zero_grad()
            cost.mean().backward()
            with torch.no_grad():
                optimizer.apply([weight.value.grad for weight in player.trainable_weights], player.trainable_weights)
            return cost.mean()

        def train_step(self, real):
            def judged():
                return self.critic(self.generator(torch.randn(real.shape)))

            critic = self.descend(
                self.critic, self.for_critic, ops.softplus(judged()) + ops.softplus(-self.critic(real))
            )
            return {
                "d_loss": critic,
                "g_loss": self.descend(self.generator, self.for_generator, ops.softplus(-judged())),
            }

    (model := GAN()).compile()
    fit(model, POINTS, batch_size=16, epochs=10, verbose=0)
    return {"mean": near(model.generator(X[:, 2:]).mean(0), 0.5), "count": int(model.for_generator.iterations)}


@script(backends=("tensorflow",), repeats=False)
def diffusion_with_an_averaged_network():
    import tensorflow as tf

    class Diffusion(keras.Model):
        def __init__(self):
            super().__init__()
            self.normalizer, self.tracker = layers.Normalization(), keras.metrics.Mean(name="n_loss")
            self.network = keras.Sequential(
                [keras.Input((3,)), layers.Dense(32, "swish"), layers.BatchNormalization(momentum=0.9), layers.Dense(2)]
            )
            self.averaged = keras.models.clone_model(self.network)

        @property
        def metrics(self):
            return [self.tracker]

        def miss(self, network, points, *, training):
            noise, level = tf.random.normal(tf.shape(points)), tf.random.uniform((tf.shape(points)[0], 1))
            mixed = tf.sqrt(1 - level) * self.normalizer(points) + tf.sqrt(level) * noise
            return tf.reduce_mean((network(tf.concat([mixed, level], 1), training=training) - noise) ** 2)

        def train_step(self, points):
            with tf.GradientTape() as tape:
                loss = self.miss(self.network, points, training=True)
            self.optimizer.apply(tape.gradient(loss, own := self.network.trainable_weights), own)
            for weight, average in zip(self.network.weights, self.averaged.weights, strict=True):
                average.assign(0.98 * average + 0.02 * weight)
            self.tracker.update_state(loss)
            return {"n_loss": self.tracker.result()}

        def test_step(self, points):
            self.tracker.update_state(self.miss(self.averaged, points, training=False))
            return {"n_loss": self.tracker.result()}

    (model := Diffusion()).compile(optimizers.AdamW(0.005))
    model.normalizer.adapt(POINTS)
    history = fit(
        model,
        POINTS,
        batch_size=16,
        epochs=8,
        verbose=0,
        validation_data=(np.tile(POINTS, (8, 1)),),
        validation_batch_size=960,
    ).history
    return {name: near(np.mean(values[-3:]), 0.08) for name, values in history.items()}


@script(killed_in=6)
def contrastive_pretraining_and_a_probe():
    class Contrastive(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.view = mlp(4, 8), layers.GaussianNoise(0.2)

        def call(self, x, training=False):
            first, second = (ops.normalize(self.encoder(self.view(x, training=training))) for _ in range(2))
            return ops.matmul(first, ops.transpose(second)) / 0.2

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(ops.sparse_categorical_crossentropy(ops.arange(16), y_pred, from_logits=True))

    (model := Contrastive()).compile(optimizers.Adam(0.01))
    loss = fit(model, X, batch_size=16, epochs=5, verbose=0).history["loss"][-1]
    model.encoder.trainable, before = False, model.encoder.get_weights()
    fit(probe := classifier(model.encoder), X, LABELS, 8, 4, 0)
    is_frozen = all(map(np.array_equal, before, model.encoder.get_weights()))
    return {"loss": near(loss, 0.15), "accuracy": near(accuracy(probe), 0.04), "is frozen": is_frozen}


@script(killed_in=6)
def distillation():
    class Distiller(keras.Model):
        def __init__(self, student, teacher):
            super().__init__()
            self.student, self.teacher = student, teacher

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            return ops.mean(keras.losses.kl_divergence(ops.stop_gradient(self.teacher(x)), y_pred))

    fit(teacher := classifier(layers.Dense(16, "relu")), X, LABELS, 8, 4, 0)
    before = teacher.get_weights()
    (model := Distiller(classifier(), teacher)).compile(optimizers.SGD(0.2), metrics=["sparse_categorical_accuracy"])
    history = fit(model, X, LABELS, 8, 4, 0).history
    figures = {"is same": all(map(np.allclose, before, teacher.get_weights())), "names": sorted(history)}
    return figures | {"accuracy": near(accuracy(model), 0.03)}


@script(killed_in=6)
def lora():
    (model := mlp(4, 1)).compile(optimizers.SGD(0.02), "mse")
    fit(model, X, Y, 8, 4, 0)
    before = model.layers[0].kernel.numpy()
    model.layers[0].enable_lora(2)
    model.layers[1].trainable = False
    model.compile(decaying(0.03, 300), "mse")
    fit(model, X, shifted := Y + X[:, :1], 8, 5, 0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := f"{folder}/tuned.keras")
        loaded = keras.saving.load_model(path)
    return {
        "error": near(error(loaded, X, shifted), 0.04),
        "is same": np.array_equal(before, model.layers[0]._kernel.numpy()),
    }


@script(killed_in=5)
def sweep():
    scores = {}
    for width, rate in ((4, 1e-5), (8, 0.02), (16, 1e-4)):
        keras.backend.clear_session()
        (model := mlp(4, 1, width)).compile(optimizers.SGD(rate), "mse")
        stop = callbacks.EarlyStopping(patience=3, restore_best_weights=True)
        scores[width, rate] = min(fit(model, X, Y, 8, 4, 0, [stop], 0.2).history["val_loss"])
    return {"best": min(scores, key=scores.get), "score": near(min(scores.values()), 0.04)}


@script(killed_in=6)
def k_fold():
    scores, folds = [], np.random.permutation(480).reshape(3, -1)
    for fold, held_out in enumerate(folds):
        rest = np.delete(folds, fold, 0).ravel()
        history = fit(line(), X[rest], Y[rest], 8, 4, 0, validation_data=(X[held_out], Y[held_out]))
        scores.append(history.history["val_loss"][-1])
    return {"scores": near(scores, 0.02)}


@script()
def variational_autoencoder():
    class Sampling(keras.Layer):
        def __init__(self):
            super().__init__()
            self.seeds = keras.random.SeedGenerator(3)

        def call(self, both):
            mean, log_variance = ops.split(both, 2, -1)
            self.add_loss(0.01 * ops.mean(mean**2 + ops.exp(log_variance) - log_variance - 1))
            return mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.seeds)

    (model := keras.Sequential([mlp(2, 4), Sampling(), mlp(2, 2)])).compile(decaying(0.02, 360), "mse")
    return {"loss": near(fit(model, POINTS, POINTS, 16, 6, 0).history["loss"][-1], 0.03)}


@script(killed_in=5)
def self_training():
    """Each stage's data comes from the model of the stage before, so all copies must hold the same one."""
    model, x, labels = classifier(), X[:160], LABELS[:160]
    for _ in range(2):
        fit(model, x, labels, 4, 4, 0)
        guesses = model.predict(X, verbose=0)
        x, labels = X[is_sure := guesses.max(1) > 0.7], guesses.argmax(1)[is_sure]
    return {"accuracy": near(accuracy(model), 0.03)}


@script(killed_in=6)
def saved_and_trained_on():
    fit(model := line(decaying(0.05, 480)), X, Y, 8, 4, 0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := f"{folder}/half.keras")
        model = keras.saving.load_model(path)
    history = fit(model, X, Y, 8, 8, 0, initial_epoch=4)
    return {"losses": near(history.history["loss"], 0.03), "steps": int(model.optimizer.iterations)}
