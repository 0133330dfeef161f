"""An ordinary Keras script that one line makes a worker. Each copy sees only its own share of the ten digits.

ps-daemon --cluster-spec 127.0.0.1:9090 --model none &
python callback.py 127.0.0.1:9090 --copy 0 & python callback.py 127.0.0.1:9090 --copy 1
"""

import argparse

import keras
from keras import layers
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from psserver.keras import ParameterServer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("spec", help="host:port, or a cluster spec file")
parser.add_argument("--copy", type=int, default=0, help="which copy this is, from 0")
parser.add_argument("--copies", type=int, default=2)
parser.add_argument("--epochs", type=int, default=30)
parser.add_argument("--save", metavar="FILE.keras")
args = parser.parse_args()

x, x_test, y, y_test = train_test_split(*load_digits(return_X_y=True), test_size=0.2, random_state=0)
mine = y * args.copies // 10 == args.copy

model = keras.Sequential(
    [keras.Input((64,)), layers.Rescaling(1 / 16), layers.Dense(128, "relu"), layers.Dense(10, "softmax")]
)
model.compile(keras.optimizers.SGD(0.2), "sparse_categorical_crossentropy")
model.fit(
    x[mine],
    y[mine],
    epochs=args.epochs,
    verbose=0,
    callbacks=[ParameterServer(args.spec, copies=args.copies)],  # the one line
)

right = model.predict(x_test, verbose=0).argmax(axis=1) == y_test
print("trained on the digits", *sorted(set(y[mine])))
print("accuracy on each digit:", *(f"{right[y_test == digit].mean():.2f}" for digit in range(10)))
print(f"accuracy {right.mean():.4f}")
if args.save:
    model.save(args.save)
