"""The reference: a model under plain `model.fit`. Prints its test accuracy."""

import argparse
import math
import sys
import threading

from benchmarks import harness
from psserver.config.job import Job
from psserver.data import load
from psserver.keras import runtime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=harness.FASHION)
    parser.add_argument("--model", default="cnn")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cosine", action="store_true", help="psserver's default schedule, not Keras's constant 0.001")
    parser.add_argument("--count", action="store_true", help="answer each line of input with the samples so far")
    args = parser.parse_args()
    runtime.start("cpu")
    import keras

    from psserver.keras import definition

    data = load.for_job(Job(data=args.data, seed=args.seed))
    keras.utils.set_random_seed(args.seed)
    model, _ = definition.for_job(Job(model=args.model), data)
    steps = args.epochs * math.ceil(len(data.train) / 64)
    schedule = keras.optimizers.schedules.CosineDecay(0.0, steps - steps // 20, 0.0, "cosine", 0.0015, steps // 20)
    if args.cosine:
        model.compile(keras.optimizers.Adam(schedule), model.loss, metrics=["accuracy"])
    callbacks = []
    if args.count:
        batches: list[int] = []
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: batches.append(batch))]
        threading.Thread(target=lambda: [print(64 * len(batches), flush=True) for _ in sys.stdin], daemon=True).start()
    model.fit(data.train.x, data.train.y, 64, args.epochs, verbose=0, callbacks=callbacks)
    print(model.evaluate(data.test.x, data.test.y, 256, verbose=0)[1])


if __name__ == "__main__":
    main()
