"""Adds 1 to a weight after each epoch. The chief and the ps each die once, between that edit and its decision.

Its argument is the framework. It prints the weight as each epoch ended, and last the result.
"""

import os
import sys
from pathlib import Path

import psutil

from psserver.client.fits import ScriptWorker


def decide(worker, decision, own=ScriptWorker.decide):
    if decision.epoch in (2, 3, 4) and not (mark := Path(f"died before {decision.epoch}")).exists():
        mark.touch()
        if decision.epoch != 3:
            os.kill(os.getpid(), 9)
        siblings = psutil.Process().parent().children()
        next(each for each in siblings if "psserver.server.command" in each.cmdline()).kill()
    own(worker, decision)


def with_keras():
    import keras
    import numpy as np

    from psserver.keras import fit

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    bias, x = model.layers[0].bias, np.zeros(8)
    edit = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: bias.assign_add([1]))
    history = fit(model, x, x, 2, 4, 0, [edit], validation_data=(x, x))
    return [*np.sqrt(history.history["val_loss"]).tolist(), float(bias[0])]


def with_torch():
    import torch

    from psserver.torch import join

    model, seen = torch.nn.Linear(1, 1), []
    model.bias.data.zero_()
    job = join(model, optimizer := torch.optim.SGD(model.parameters(), 0.0))
    for _ in job.epochs(4):
        for _ in job.batches(range(4)):
            optimizer.step()
        seen.append(model.bias.item())
        model.bias.data += 1
    return [*seen, model.bias.item()]


ScriptWorker.decide = decide
print({"keras": with_keras, "torch": with_torch}[sys.argv[1]]())
