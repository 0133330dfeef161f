"""Fine-tuning in two stages, with early stopping: psctl run fine_tuning.py [SEED]

The base learns the digits 0 to 4. A new head then learns 5 to 9, first on the frozen base and then with it.
"""

import sys

import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from psserver.keras import fit, is_chief

keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
pixels, digit = load_digits(return_X_y=True)
x, x_test, y, y_test = train_test_split(pixels[digit >= 5], digit[digit >= 5] - 5, test_size=0.4, random_state=0)
base = keras.Sequential([keras.Input((64,)), layers.Rescaling(1 / 16), layers.Dense(256, "relu")])


def train(model, x, y, rate):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    stop = keras.callbacks.EarlyStopping(min_delta=0.002, patience=3, restore_best_weights=True)
    fit(model, x, y, batch_size=16, epochs=40, validation_split=0.2, callbacks=[stop], verbose=2)


train(keras.Sequential([base, layers.Dense(5, "softmax")]), pixels[digit < 5], digit[digit < 5], 0.003)

model = keras.Sequential([base, layers.Dropout(0.2), layers.Dense(5, "softmax")])
base.trainable = False
train(model, x, y, 0.01)
base.trainable = True
train(model, x, y, 0.001)

if is_chief():
    print(f"accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.4f}")
