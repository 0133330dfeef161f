"""A PyTorch loop in which a helper, the ps and the chief each die once, in mid-epoch. It prints each epoch's sum."""

import os
import sys
from pathlib import Path

import psutil
import torch

import psserver
from psserver.torch import join


def first_time(name):
    is_new = not Path(name).exists()
    Path(name).touch()
    return is_new


model, sums, best = torch.nn.Linear(1, 1), [], None
job = join(model, optimizer := torch.optim.SGD(model.parameters(), 0.05))
for epoch in job.epochs(8):
    total = 0
    for place, rows in enumerate(job.batches(torch.utils.data.DataLoader(range(240), 4, shuffle=True))):
        optimizer.zero_grad()
        (model(torch.ones(1)) - 3).square().backward()
        optimizer.step()
        total += int(rows.sum())
        if place == 3 and psserver.rank() and first_time("helper"):
            os.kill(os.getpid(), 9)
        if place == 3 and job.is_chief and epoch == 3 and first_time("ps"):
            next(
                each for each in psutil.Process().parent().children() if "psserver.server.command" in each.cmdline()
            ).kill()
        if place == 3 and job.is_chief and epoch >= 5 and first_time("chief"):
            os.kill(os.getpid(), 9)
        if place == 3 and epoch == 6 and Path("raise").exists():
            raise KeyError("in mid-epoch")
    sums.append(total)
print(sums, {"tensorflow", "keras"} & sys.modules.keys())
