"""Two inputs and two outputs, with sample weights: psctl run two_heads.py [SEED]

From the pictures of two digits, it learns whether the first is the larger, and their sum.
"""

import sys

import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from psserver.keras import fit, is_chief

keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
pixels, pixels_test, digit, digit_test = train_test_split(*load_digits(return_X_y=True), random_state=0)


def pairs(pixels, digit, count):
    first, second = np.random.default_rng(0).integers(len(digit), size=(2, count))
    x = {"first": pixels[first] / 16, "second": pixels[second] / 16}
    return x, {"larger": 1.0 * (digit[first] > digit[second]), "sum": (digit[first] + digit[second]) / 18}


inputs = {name: keras.Input((64,), name=name) for name in ("first", "second")}
reader = keras.Sequential([layers.Dense(128, "relu"), layers.Dense(32, "relu")])
both = layers.Dense(64, "relu")(layers.Concatenate()([reader(each) for each in inputs.values()]))
outputs = {"larger": layers.Dense(1, "sigmoid", name="larger")(both), "sum": layers.Dense(1, name="sum")(both)}
model = keras.Model(inputs, outputs)
model.compile(
    keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, 8 * 250)),
    {"larger": "binary_crossentropy", "sum": "mse"},
    metrics={"larger": "accuracy"},
)
x, y = pairs(pixels, digit, 16_000)
fit(model, x, y, batch_size=64, epochs=8, sample_weight=0.5 + y["sum"])  # large sums count more

if is_chief():
    scores = model.evaluate(*pairs(pixels_test, digit_test, 8000), 512, verbose=0, return_dict=True)
    print(f"accuracy {scores['larger_accuracy']:.4f}")
