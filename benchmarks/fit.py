"""The reference: the built-in CNN under plain `model.fit`. Prints its rate and accuracy as JSON."""

import argparse
import json
import math
import time

from benchmarks import harness
from psserver.data import load
from psserver.job import Job
from psserver.keras import runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=harness.FASHION)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cosine", action="store_true", help="psserver's default schedule, not Keras's constant 0.001")
    args = parser.parse_args()
    runtime.start("cpu")
    import keras

    from psserver.keras import builtin

    data = load.for_job(Job(data=args.data, seed=args.seed))
    keras.utils.set_random_seed(args.seed)
    model, steps = builtin.build("cnn", data), args.epochs * math.ceil(len(data.train) / 64)
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - steps // 20, 0.0, "cosine", 0.0015, steps // 20)
    model.compile(keras.optimizers.Adam(schedule if args.cosine else 0.001), model.loss, metrics=["accuracy"])
    # From the first update to the last, as a job's train_seconds is: tracing is left out of both.
    ends: list[float] = []
    clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: ends.append(time.perf_counter()))
    model.fit(data.train.x, data.train.y, 64, args.epochs, verbose=0, callbacks=[clock])
    _, accuracy = model.evaluate(data.test.x, data.test.y, 256, verbose=0)
    rate = args.epochs * len(data.train) / (ends[-1] - ends[0])
    print(json.dumps({"test_accuracy": accuracy, "samples_per_second": rate}))


if __name__ == "__main__":
    main()
