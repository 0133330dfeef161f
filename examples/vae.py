"""A variational autoencoder with its own train_step: psctl run vae.py [SEED]"""

import sys

import keras
import tensorflow as tf
from keras import layers, ops
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from psserver.keras import fit, is_chief


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((64,)), layers.Dense(128, "relu"), layers.Dense(2 * 8)])
        self.decoder = keras.Sequential([keras.Input((8,)), layers.Dense(128, "relu"), layers.Dense(64)])
        self.noise, self.mean_loss = keras.random.SeedGenerator(), keras.metrics.Mean("loss")

    def negative_elbo(self, pixels):
        mean, log_variance = ops.split(self.encoder(pixels), 2, axis=1)
        code = mean + ops.exp(log_variance / 2) * keras.random.normal(ops.shape(mean), seed=self.noise)
        error = ops.binary_crossentropy(pixels, self.decoder(code), from_logits=True)
        divergence = (ops.square(mean) + ops.exp(log_variance) - log_variance - 1) / 2
        return ops.mean(ops.sum(error, axis=1) + ops.sum(divergence, axis=1))

    def train_step(self, pixels):
        with tf.GradientTape() as tape:
            loss = self.negative_elbo(pixels)
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.mean_loss.update_state(loss)
        return {"loss": self.mean_loss.result()}


keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
x, x_test = train_test_split((load_digits().data > 7).astype("float32"), random_state=0)
model = VAE()
model.compile(keras.optimizers.Adam(0.003))
fit(model, x, batch_size=32, epochs=30, verbose=2)

if is_chief():
    print(f"loss {float(model.negative_elbo(ops.tile(x_test, (10, 1)))):.4f}")
