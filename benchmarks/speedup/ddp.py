"""The task as a PyTorch loop: under DDP, plain or with PowerSGD, under Accelerate's LocalSGD, and in rounds.

As a module, it is one rank or one copy.
"""

import contextlib
import json
import os
import subprocess
import sys
import time
from typing import Any

import numpy as np

from benchmarks.harness import ONE_THREAD, star, started
from benchmarks.speedup import cluster
from benchmarks.speedup.cluster import Machines
from benchmarks.speedup.task import BATCH, SAMPLES, Task, data, recorded, scores

_POWERSGD_RANK = 4
_LOCAL_STEPS = 32  # between two of LocalSGD's averages, each of which takes five steps' time
_FORWARD = 1 / 3  # of a step; the transfer may overlap all the rest


def train(task: Task, machines: Machines, hook: str) -> dict[str, Any]:
    """`hook` is `plain`, `powersgd` or `localsgd`."""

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


def rounds(task: Task, machines: Machines) -> dict[str, Any]:
    def measure() -> dict[str, Any]:
        run = cluster.script(__file__, [], machines, **task.as_environment())
        summary = run.pop("summary")
        curve = [(point["seconds"], point["loss"]) for point in summary["history"] if point.get("loss")]
        return run | {"seconds": summary["train_seconds"], "curve": curve}

    return recorded(f"loop-{machines.name}-{task.name}", measure)


def model_of(name: str) -> Any:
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


def _inputs(x: Any) -> Any:
    import torch

    return torch.tensor(x, dtype=torch.float32)[:, None] / 255


def _step(model: Any, optimizer: Any, rows: Any, seconds: float) -> float:
    import torch

    began, (x, y) = time.monotonic(), data("train")
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(_inputs(x[rows])), torch.tensor(y[rows], dtype=torch.int64))
    time.sleep(max(0.0, began + _FORWARD * seconds - time.monotonic()))
    loss.backward()
    optimizer.step()
    time.sleep(max(0.0, began + seconds - time.monotonic()))
    return float(loss.item())


def _scores(model: Any) -> dict[str, float]:
    import torch

    with torch.no_grad():
        return scores(lambda x: model.eval()(_inputs(x)).softmax(1).numpy())


def _copy(task: Task) -> None:
    import torch

    from psserver.torch import join

    torch.manual_seed(task.seed)
    optimizer = torch.optim.Adam((model := model_of(task.model)).parameters(), task.rate, eps=1e-7, fused=True)
    job = join(model, optimizer, schedule := torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps))
    data("train")
    for _ in job.epochs(int(task.epochs)):
        for rows in job.batches(torch.randperm(SAMPLES).split(BATCH)):
            loss = _step(model, optimizer, rows.numpy(), task.step_seconds * int(os.environ[cluster.SLOWDOWN]))  # noqa: F841
            schedule.step()
    print(json.dumps(_scores(model) if job.is_chief else {}))


def _rank(task: Task, address: str, rank: int, count: int, hook: str) -> None:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=rank, world_size=count)
    torch.manual_seed(task.seed)
    # PowerSGD gets one bucket: on Gloo, the collectives of two can start in a different order on each rank.
    buckets: dict[str, Any] = {"bucket_cap_mb": 100} if hook == "powersgd" else {}
    model = torch.nn.parallel.DistributedDataParallel(model_of(task.model), forward_sync_buffers=False, **buckets)
    if hook == "powersgd":
        model.register_comm_hook(powerSGD_hook.PowerSGDState(None, _POWERSGD_RANK, 2), powerSGD_hook.powerSGD_hook)
    averaging: Any = contextlib.nullcontext()
    if hook == "localsgd":
        from accelerate import Accelerator
        from accelerate.local_sgd import LocalSGD

        os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(count), "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        os.environ |= dict(zip(("MASTER_ADDR", "MASTER_PORT"), address.split(":"), strict=True))
        averaging = LocalSGD(Accelerator(cpu=True), model, _LOCAL_STEPS)
        assert averaging.enabled
    orders = [np.random.default_rng([task.seed, epoch]).permutation(SAMPLES) for epoch in range(int(task.epochs))]
    batches = [order[rank::count][at : at + BATCH] for order in orders for at in range(0, SAMPLES // count, BATCH)]
    optimizer = torch.optim.Adam(model.parameters(), task.rate, eps=1e-7, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    data("train")
    torch.distributed.barrier()
    start, marks = time.monotonic(), []
    with averaging as local:
        for rows in batches:
            loss = _step(model, optimizer, rows, task.step_seconds)
            schedule.step()
            if local is not None:
                local.step()
            marks.append((time.monotonic() - start, loss))
    torch.distributed.barrier()
    if rank == 0:
        print(json.dumps(_scores(model.module) | {"seconds": marks[-1][0], "curve": marks}))


if __name__ == "__main__":
    if sys.argv[1:]:
        _rank(Task.from_environment(), sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
    else:
        _copy(Task.from_environment())
