"""Text, with TextVectorization and a mask: psctl run text.py [SEED]

It learns which package of Python's standard library a line comes from, so every machine needs the same Python.
"""

import sys
import sysconfig
from pathlib import Path

import keras
import numpy as np
from keras import layers
from sklearn.model_selection import train_test_split

from psserver.keras import fit, is_chief

keras.utils.set_random_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
packages = ["asyncio", "email", "logging", "multiprocessing", "xml"]
labelled = {
    line.strip(): label
    for label, package in enumerate(packages)
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py"))
    for line in path.read_text("utf-8").splitlines()
    if len(line.strip()) > 30
}
lines, labels = np.array(list(labelled), object), np.array(list(labelled.values()))
x, x_test, y, y_test = train_test_split(lines, labels, test_size=0.25, random_state=0)

words = layers.TextVectorization(8000, standardize="lower", split="whitespace", output_sequence_length=16)
words.adapt(x)
model = keras.Sequential(
    [
        keras.Input((), dtype="string"),
        words,
        layers.Embedding(8000, 32, mask_zero=True),
        layers.GlobalAveragePooling1D(),
        layers.Dropout(0.3),
        layers.Dense(len(packages), "softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["accuracy"])
fit(model, x, y, batch_size=64, epochs=5)

if is_chief():
    print(f"accuracy {model.evaluate(x_test, y_test, 512, verbose=0)[1]:.4f}")
