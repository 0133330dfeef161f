"""The time that a step stands still for a round, with 25 million weights: `round_cost torch|jax`.

It uses the accelerator if there is one. As `round_cost.py script NAME`, this is the script itself.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import IMPORTABLE, command

_WIDTH, _LAYERS, _EPOCHS = 2048, 6, 2


def train(name: str, steps: int) -> None:
    x = np.random.default_rng(0).random((64 * steps, _WIDTH), np.float32)
    if name == "jax":
        import keras

        from psserver.keras import fit

        model = keras.Sequential([keras.Input((_WIDTH,)), *(keras.layers.Dense(_WIDTH) for _ in range(_LAYERS))])
        model.compile(keras.optimizers.Adam(1e-5), "mse")
        fit(model, x, x, 64, _EPOCHS, 0)
        return
    import torch

    from psserver.torch import join

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torch.nn.Sequential(*(torch.nn.Linear(_WIDTH, _WIDTH) for _ in range(_LAYERS))).to(device)
    job = join(model, optimizer := torch.optim.Adam(model.parameters(), 1e-5))
    for _ in job.epochs(_EPOCHS):
        for batch in job.batches(torch.tensor(x).split(64)):
            optimizer.zero_grad()
            (loss := (model(batch.to(device)) - batch.to(device)).square().mean()).backward()
            optimizer.step()
            loss.item()


def measure(name: str, steps: int) -> None:
    with tempfile.TemporaryDirectory() as out:
        script = command("psctl", "run", "--workers=1", f"--out={out}", __file__, "script", name, steps)
        subprocess.run(script, env=os.environ | IMPORTABLE | {"KERAS_BACKEND": "jax"}, check=True)
        summary = json.loads(Path(out, "summary.json").read_text())
    (worker,), rounds = summary["workers"], summary["version"]["step"]
    step, waited = worker["stopwatch"]["compute"]["p50"], worker["stopwatch"]["wait"]["total"] / rounds
    print(f"{name} on {worker['device']}: a step {1e3 * step:.0f} ms, and {1e3 * waited:.0f} ms of waiting for a round")


if __name__ == "__main__":
    if sys.argv[1] == "script":
        train(sys.argv[2], int(sys.argv[3]))
    else:
        measure(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1000)
