"""Four copies of unequal size and speed, over which Fashion-MNIST's classes are spread by Dirichlet(0.3).

It compares their accuracy with one machine's on all the data. As `own_data.py SEED`, this is the script itself.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

import psserver
from benchmarks.harness import IMPORTABLE, ONE_THREAD, command
from benchmarks.speedup.task import BATCH, data
from psserver.torch import join

_COPIES, _EPOCHS, _SLEEPS = 4, 4, (0.0, 0.002, 0.004, 0.008)


def train(seed: int) -> None:
    (x, y), (x_test, y_test) = ([torch.tensor(each) for each in data(part)] for part in ("train", "t10k"))
    draws = np.random.default_rng(seed)
    shares = draws.dirichlet([0.3] * _COPIES, 10).cumsum(1)
    owners = (draws.random(len(y))[:, None] > shares[y]).sum(1)
    rows = np.flatnonzero((owners == psserver.rank()) | (psserver.world_size() == 1))
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.Adam(model.parameters(), 0.003, fused=True)
    job = join(model, optimizer, scheduler := torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _EPOCHS * 940))
    for _ in job.epochs(_EPOCHS):
        for batch in job.batches(DataLoader(rows, BATCH, shuffle=True), own_data=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x[batch] / 255), y[batch].long()).backward()
            optimizer.step()
            scheduler.step()
            time.sleep(_SLEEPS[psserver.rank()])
    print(np.bincount(owners).tolist(), (model(x_test / 255).argmax(1) == y_test).float().mean().item())


def _accuracy(launcher: list[str], seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"cwd": folder, "env": os.environ | ONE_THREAD | IMPORTABLE, "text": True}
        output = subprocess.check_output([*launcher, __file__, str(seed)], **options)
    print(output.strip(), flush=True)
    return float(output.split()[-1])


if __name__ == "__main__":
    if sys.argv[1:]:
        train(int(sys.argv[1]))
    else:
        for label, way in (
            ("own data", command("psctl", "run", "--workers", _COPIES)),
            ("pooled", [sys.executable, "-P"]),
        ):
            print(f"{label}: {statistics.mean(_accuracy(way, seed) for seed in range(3)):.4f}", flush=True)
