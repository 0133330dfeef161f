"""Pictures through tf.data, with augmentation: psctl run pictures.py [SEED]"""

import sys

import keras
import tensorflow as tf
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from psserver.keras import fit, is_chief

keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
digits = load_digits()
pictures = tf.image.resize(digits.images[..., None] / 16, (16, 16)).numpy()
x, x_test, y, y_test = train_test_split(pictures, digits.target, test_size=0.3, random_state=0)


def shifted(picture, label):
    return tf.image.random_crop(tf.image.resize_with_crop_or_pad(picture, 18, 18), (16, 16, 1)), label


train = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(len(x)).map(shifted).batch(32).prefetch(2)
model = keras.Sequential(
    [
        keras.Input((16, 16, 1)),
        layers.Conv2D(16, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2D(32, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dropout(0.3),
        layers.Dense(10, "softmax"),
    ]
)
rate = keras.optimizers.schedules.CosineDecay(0.003, 20 * len(train))
model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
fit(model, train, epochs=20, shuffle=False)

if is_chief():
    print(f"accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.4f}")
