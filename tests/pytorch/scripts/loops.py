"""Plain loops: their optimizers, schedulers, data, counters and ways of ending."""

import copy
import itertools
import math
from functools import partial

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import psserver
from psserver.torch import join
from tests.pytorch.scripts import DEVICE, X, Y, error, line, loader, loss_of, near, script, step


def rate_of(optimizer):
    return near([group["lr"] for group in optimizer.param_groups], 1e-7)


def scheduled(make_optimizer, make_scheduler, margin=0.02):
    optimizer = make_optimizer((model := line()).parameters())
    job, rates, data = join(model, optimizer, scheduler := make_scheduler(optimizer)), [], loader()
    for _ in job.epochs(6):
        for x, y in job.batches(data):
            step(model, optimizer, x, y)
            scheduler.step()
            rates.append(optimizer.param_groups[0]["lr"])
    own = {name: optimizer.param_groups[0].get(name) for name in ("momentum", "betas")}
    return {
        "error": error(model, margin),
        "rates": near(torch.tensor(rates).reshape(6, 60).mean(1), 0.05 * max(rates)),
        "last": rate_of(optimizer),
        "own": repr(own),
    }


_COSINE = partial(lr_scheduler.CosineAnnealingLR, T_max=360)
for name, make in {
    "Adam": partial(optim.Adam, lr=0.05),
    "AdamW": partial(optim.AdamW, lr=0.05),
    "NAdam": partial(optim.NAdam, lr=0.05),
    "RMSprop": partial(optim.RMSprop, lr=0.04),
    "Adagrad": partial(optim.Adagrad, lr=0.4),
    "nesterov": partial(optim.SGD, lr=0.004, momentum=0.9, nesterov=True, weight_decay=0.01),
}.items():
    script(name, killed_in=4)(partial(scheduled, make, _COSINE))
script("one_cycle", core=("alone", "shared"), killed_in=4)(
    partial(
        scheduled,
        partial(optim.SGD, lr=0.1, momentum=0.9),
        partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=360),
    )
)
script("warm_up_then_cosine")(
    partial(
        scheduled,
        partial(optim.Adam, lr=0.05),
        lambda own: lr_scheduler.SequentialLR(
            own, [lr_scheduler.LinearLR(own, 0.5, 1, 90), lr_scheduler.CosineAnnealingLR(own, 270)], [90]
        ),
    )
)


@script(killed_in=3)
def groups_with_a_scheduler_of_epochs():
    model = line()
    optimizer = optim.SGD([{"params": [model.weight], "lr": 0.05}, {"params": [model.bias], "lr": 0.0}])
    job, scheduler, bias = join(model, optimizer), lr_scheduler.StepLR(optimizer, 2, 0.5), model.bias.item()
    for _ in job.epochs(6):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
        scheduler.step()
    return {"error": error(model), "rates": rate_of(optimizer), "bias": model.bias.item() == bias}


@script(core=("shared",))
def totals_of_an_epoch():
    job, history, data = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), [], loader()
    for _ in job.epochs(4):
        total, rows, largest, labels = 0.0, 0, -math.inf, torch.zeros(())
        for x, y in tqdm(job.batches(data), disable=True):
            total += step(model, optimizer, x, y) * len(x)
            rows += len(x)
            labels += y.sum()
            largest = max(largest, y.max().item())
        history.append((rows, largest))
    return {"loss": near(total / rows, 0.04), "history": history, "labels": near(labels, 1e-3), "error": error(model)}


@script()
def accumulation_with_a_scaler():
    optimizer, scaler = optim.SGD((model := line()).parameters(), 0.15), torch.amp.GradScaler(DEVICE, 2.0**10)
    job = join(model, optimizer, scheduler := lr_scheduler.CosineAnnealingLR(optimizer, 120))
    for _ in job.epochs(8):
        for index, (x, y) in enumerate(job.batches(loader())):
            scaler.scale(loss_of(model, x, y) / 4).backward()
            if (index + 1) % 4 == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
    return {"error": error(model), "updates": near(scheduler.last_epoch, 16)}


@script(core=("shared",))
def rate_and_end_by_a_counter():
    job, count, done = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.0)), 0, False
    for epoch in job.epochs(10):  # noqa: B007
        for x, y in job.batches(loader()):
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - count / 200)
            step(model, optimizer, x, y)
            count += 1
            if count == 200:
                done = True
                break
        if done:
            break
    return {"error": error(model), "count": count, "epoch": epoch}


@script()
def break_by_the_index():
    job, rows = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), 0
    for _ in job.epochs(6):
        for index, (x, y) in enumerate(job.batches(loader())):
            if index >= 40:
                break
            step(model, optimizer, x, y)
            rows += len(x)
    return {"error": error(model), "rows": rows}


@script()
def epoch_in_a_function_of_its_own():
    def train(batches, confusion, *, is_trial):
        signs = np.zeros(2)
        for index, (x, y) in enumerate(batches):
            step(model, optimizer, x, y)
            signs += np.bincount(y[:, 0] > 0, minlength=2)
            for first, label in zip(x[:, 0] > 0, y[:, 0] > 0, strict=True):
                confusion[int(first), int(label)] += 1
            if index % 25 == 24:
                print(index * batches.batch_size, "of", len(batches.dataset))
                if is_trial:
                    break
        return signs.tolist()

    job, counts = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), []
    for epoch in job.epochs(4):
        signs = train(job.batches(loader(shuffle=False)), confusion := torch.zeros(2, 2), is_trial=not epoch)
        counts.append((signs, confusion.tolist()))
    return {"error": error(model), "counts": counts}


@script(killed_in=3)
def average_over_the_epochs():
    job = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04))
    average = optim.swa_utils.AveragedModel(model)
    for _ in job.epochs(6):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
        average.update_parameters(model)
    return {"error": error(average), "epochs": int(average.n_averaged)}


@script(refusal="islice around job.batches")
def first_batches_alone():
    job = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04))
    for _ in job.epochs(4):
        for x, y in itertools.islice(job.batches(loader()), 30):
            step(model, optimizer, x, y)
    return {"error": error(model, 0.04)}


@script()
def batches_in_pairs():
    job, rows = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), 0
    for _ in job.epochs(4):
        for x, y in job.batches(itertools.islice(zip(X.split(8), Y.split(8), strict=True), 50)):
            step(model, optimizer, x, y)
            rows += len(x)
    return {"error": error(model), "rows": rows}


@script(refusal="keeps entries of targets")
def soft_labels():
    job, targets = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), Y.clone()
    for _ in job.epochs(4):
        for rows in job.batches(torch.randperm(480).split(8)):
            step(model, optimizer, X[rows], targets[rows])
            targets[rows] = 0.99 * targets[rows] + 0.01 * model(X[rows].to(DEVICE)).detach().cpu()
    return {"error": error(model)}


@script(killed_in=1)
def break_by_the_data():
    job, data = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), loader(shuffle=False)
    for _ in job.epochs(6):
        rows = 0
        for x, y in job.batches(data):
            step(model, optimizer, x, y)
            rows += len(x)
            if x[0, 0] == X[240, 0]:
                break
    return {"error": error(model), "stopped": 248 <= rows < 480}


class Stopper:
    def __init__(self):
        self.best, self.bad = math.inf, 0

    def __call__(self, score):
        self.best, self.bad = (score, 0) if score < self.best else (self.best, self.bad + 1)
        return self.bad >= 3


@script(core=("shared", "resumed"), killed_in=3)
def early_stop_with_the_best_weights():
    """The labels move away from those that it validates on."""
    job, stopper, best = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.05)), Stopper(), None
    for epoch in job.epochs(20):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y + max(0, epoch - 1) + (epoch == 0))
        if stopper(float(error(model).value)):
            break
        best = best if stopper.bad else copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return {"error": error(model, 0.03), "epoch": epoch}


@script(killed_in=5)
def two_stages():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)).to(DEVICE)
    model[0].requires_grad_(False)
    job, first = join(model, optimizer := optim.SGD(model.parameters(), 0.01)), model[0].weight.clone()
    for _ in job.epochs(3):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
    is_frozen = torch.equal(first, model[0].weight)
    for epoch in job.epochs(3, 8):
        if epoch == 4:
            model.requires_grad_(True)
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
    return {"error": error(model, 0.03), "frozen": [is_frozen, torch.equal(first, model[0].weight)]}


class Shuffled(IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(240))


def visits(make):
    job, seen = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.01)), []
    for _ in job.epochs(4):
        counts = []
        for rows in job.batches(make()):
            step(model, optimizer, X[rows], Y[rows])
            counts.extend(rows.tolist())
        seen.append(sorted(counts))
    return {"visits": seen}


for name, make in {
    "loader_with_processes": lambda: DataLoader(range(240), 4, shuffle=True, num_workers=2),
    "loader_with_its_own_generator": lambda: DataLoader(range(239), 4, shuffle=True, generator=torch.Generator()),
    "iterable_set": lambda: DataLoader(Shuffled(), 4),
    "generator": lambda: (rows for rows in torch.randperm(240).split(4)),
    "list_of_batches": lambda: torch.randperm(240).split(4),
    "slice_of_an_endless_stream": lambda: itertools.islice(itertools.cycle(torch.randperm(240).split(4)), 60),
}.items():
    script(name, core=("shared",) * (name == "loader_with_processes"))(partial(visits, make))


@script(refusal="give join a scheduler that steps with each batch")
def scheduler_that_join_was_not_given():
    job = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.05))
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 240)
    for _ in job.epochs(4):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            scheduler.step()
    return {"error": error(model)}


@script(refusal="carries state from one batch to the next")
def recurrent_state():
    model, state = nn.GRU(4, 1).to(DEVICE), None
    job = join(model, optimizer := optim.SGD(model.parameters(), 0.1))
    for _ in job.epochs(3):
        for x, y in job.batches(loader(shuffle=False)):
            output, state = model(x.to(DEVICE), state)
            optimizer.zero_grad()
            (loss := (output - y.to(DEVICE)).square().mean()).backward()
            optimizer.step()
            state = state.detach()
    return {"loss": near(loss, 0.5)}


@script(core=("shared", "resumed"))
def own_data():
    """The slowest copy has the most rows, and each has other labels."""
    ends = {1: [480], 2: [120, 480], 3: [24, 160, 480]}[psserver.world_size()]
    rows, labels = slice([0, *ends][psserver.rank()], ends[psserver.rank()]), torch.arange(480.0)[:, None] / 480
    optimizer, seen = optim.SGD((model := line()).parameters(), 0.02), []
    job = join(model, optimizer, scheduler := lr_scheduler.CosineAnnealingLR(optimizer, 720))
    for _ in job.epochs(6):
        total = 0
        for x, y in job.batches(loader(0 * X[rows], labels[rows], batch_size=4), own_data=True):
            step(model, optimizer, x, y)
            scheduler.step()
            total += round(480 * y.sum().item())
        seen.append(total)
    return {"mean": near(model.bias, 0.02), "seen": seen, "rate": rate_of(optimizer)}
