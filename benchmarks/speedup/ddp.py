"""The task under PyTorch's DistributedDataParallel, plain or with PowerSGD. As a module, it is one rank."""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks.harness import ONE_THREAD, star, started
from benchmarks.speedup.cluster import Machines
from benchmarks.speedup.task import BATCH, SAMPLES, Task, data, recorded, scores

_POWERSGD_RANK = 4
_FORWARD = 1 / 3  # of a step; the transfer may overlap all the rest


def train(task: Task, machines: Machines, hook: str) -> dict[str, Any]:
    """`hook` is `plain` or `powersgd`."""

    def measure() -> dict[str, Any]:
        count = len(machines.slowdowns)
        with star(count, machines.megabits) as (_, hosts), contextlib.ExitStack() as stack:
            ranks = []
            for rank, host in enumerate(hosts):
                own = {"GLOO_SOCKET_IFNAME": f"wire{rank + 1}", "TORCH_CPP_LOG_LEVEL": "ERROR"}
                arguments = [*host.ps, sys.executable, "-m", __name__, hosts[0].address, str(rank), str(count), hook]
                environment = os.environ | ONE_THREAD | task.as_environment() | own
                ranks.append(stack.enter_context(started(arguments, env=environment, stdout=subprocess.PIPE)))
            return dict(json.loads(ranks[0].communicate()[0]))

    return recorded(f"ddp-{hook}-{machines.name}-{task.name}", measure)


def _model(name: str) -> Any:
    """That of models.py, with Keras's initializers and BatchNorm settings."""
    from torch import nn

    def normalised(layer: Any) -> list[Any]:
        norm = nn.BatchNorm2d if isinstance(layer, nn.Conv2d) else nn.BatchNorm1d
        return [layer, norm(len(layer.weight), 1e-3, 0.01), nn.ReLU()]

    if name == "mlp":
        stack = [nn.Flatten(), *normalised(nn.Linear(784, 512)), *normalised(nn.Linear(512, 256)), nn.Linear(256, 10)]
    else:
        convolutions = [*normalised(nn.Conv2d(1, 8, 3, 2, 1)), *normalised(nn.Conv2d(8, 16, 3, 2, 1))]
        stack = [*convolutions, nn.Flatten(), *normalised(nn.Linear(784, 640)), nn.Linear(640, 10)]
    for layer in stack:
        if isinstance(layer, nn.Linear | nn.Conv2d):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return nn.Sequential(*stack)


def _rank(task: Task, address: str, rank: int, count: int, hook: str) -> None:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    def inputs(x: Any) -> Any:
        return torch.tensor(x, dtype=torch.float32)[:, None] / 255

    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=count)
    torch.manual_seed(task.seed)
    # PowerSGD gets one bucket: on Gloo, the collectives of two can start in a different order on each rank.
    buckets: dict[str, Any] = {"bucket_cap_mb": 100} if hook == "powersgd" else {}
    model = torch.nn.parallel.DistributedDataParallel(_model(task.model), forward_sync_buffers=False, **buckets)
    x, y = data("train")
    if hook == "powersgd":
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, _POWERSGD_RANK, 2), powerSGD_hook.powerSGD_hook)
    orders = [np.random.default_rng([task.seed, epoch]).permutation(SAMPLES) for epoch in range(int(task.epochs))]
    batches = [order[rank::count][at : at + BATCH] for order in orders for at in range(0, SAMPLES // count, BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), task.rate, eps=1e-7, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    torch.distributed.barrier()
    start, marks = time.monotonic(), []
    for rows in batches:
        began = time.monotonic()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs(x[rows])), torch.tensor(y[rows], dtype=torch.int64))
        time.sleep(max(0.0, began + _FORWARD * task.step_seconds - time.monotonic()))
        loss.backward()
        optimizer.step()
        schedule.step()
        time.sleep(max(0.0, began + task.step_seconds - time.monotonic()))
        marks.append((time.monotonic() - start, loss.item()))
    torch.distributed.barrier()
    if rank == 0:
        with torch.no_grad():
            final = scores(lambda x: model.module.eval()(inputs(x)).softmax(1).numpy())
        print(json.dumps(final | {"seconds": marks[-1][0], "curve": marks}))


if __name__ == "__main__":
    _rank(Task.from_environment(), sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
