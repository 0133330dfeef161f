"""Plain loops that change a rate or another number by hand, in mid-epoch."""

import numpy as np
from torch import nn, optim
from torch.optim import lr_scheduler

import psserver
from psserver.torch import join
from tests.pytorch.scripts import DEVICE, X, Y, error, line, loader, near, script, step


def set_rate(optimizer, value):
    for group in optimizer.param_groups:
        group["lr"] = value


def scale(optimizer, factor):
    for group in optimizer.param_groups:
        group["lr"] *= factor


def by_count(adjust, own_data=False, make_scheduler=lambda _: None):
    """Calls `adjust` before each step. The figures are the rate after each epoch, and its mean in the last."""
    optimizer = optim.SGD((model := line()).parameters(), 0.06)
    job, count, ends = join(model, optimizer, scheduler := make_scheduler(optimizer)), 0, []
    rows = np.array_split(np.arange(480), psserver.world_size())[psserver.rank()] if own_data else slice(None)
    for _ in job.epochs(4):
        rates = []
        for x, y in job.batches(loader(X[rows], Y[rows], batch_size=4), own_data=own_data):
            adjust(optimizer, count, scheduler)
            rates.append(optimizer.param_groups[0]["lr"])
            step(model, optimizer, x, y)
            count += 1
        ends.append(optimizer.param_groups[0]["lr"])
    return {"error": error(model, 0.05), "ends": near(ends, 1e-9), "mean": near(np.mean(rates), 0.15 * ends[-2])}


def warm_up_and_milestones(optimizer, count, _):
    if count < 25:
        set_rate(optimizer, 0.06 * (count + 1) / 25)
    elif count in (200, 365):
        scale(optimizer, 0.5)


def warm_up_or_schedule(optimizer, count, scheduler):
    if count < 25:
        set_rate(optimizer, 0.06 * (count + 1) / 25)
    else:
        scheduler.step()


script("warm_up_and_milestones", core=("shared",), killed_in=3)(lambda: by_count(warm_up_and_milestones))
script("milestones_with_own_data", repeats=False)(lambda: by_count(warm_up_and_milestones, own_data=True))
script("warm_up_before_a_scheduler")(
    lambda: by_count(warm_up_or_schedule, make_scheduler=lambda own: lr_scheduler.ExponentialLR(own, 0.998))
)
script("stairs_set_at_every_step")(lambda: by_count(lambda own, count, _: set_rate(own, 0.06 / (1 + count // 120))))
script("rate_that_decays_by_hand", refusal="computes the optimizer's 'lr' from its last value")(
    lambda: by_count(lambda own, *_: scale(own, 0.997))
)


@script(refusal="by a count of this copy's batches alone")
def rate_by_the_index_beside_a_counter():
    job, count = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.05)), 0
    for epoch in job.epochs(4):
        for index, (x, y) in enumerate(job.batches(loader())):
            done = (epoch + index / 60) / 4
            optimizer.param_groups[0]["lr"] = 0.05 * (1 - done)
            step(model, optimizer, x, y)
            count += 1
            if count % 100 == 0:
                print(count)
    return {"error": error(model)}


@script(core=("shared",), killed_in=3)
def variables_that_follow_the_count():
    job, seen = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), []
    count, updates, stage, temperature, weight, is_late = 0, 0, 0, 1.0, 0.0, False
    for _ in job.epochs(4):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            seen.append(updates + 1000 * stage + temperature + weight + is_late)
            count += 1
            temperature = max(0.2, temperature * 0.99)
            if weight < 1:
                weight += 0.03
            if count in (30, 100):
                stage += 1
                is_late = True
            if count % 4:
                continue
            updates += 1
    return {"seen": near(seen, 1e-6), "last": near([count, updates, stage, temperature, weight, is_late], 1e-9)}


class Meter:
    last = 0.0

    def update(self, value):
        self.last = value


@script()
def running_means():
    job, means = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.04)), []
    for _ in job.epochs(4):
        total, by_index, count, meter = 0.0, 0, 0, Meter()
        for index, (x, y) in enumerate(job.batches(loader())):
            step(model, optimizer, x, y)
            meter.update(5 + y.mean().item())
            total += meter.last
            by_index += meter.last
            count += 1  # noqa: SIM113
            means.append(by_index / (index + 1))
            means.append(total / count)
    return {"total": near(total, 1e-3), "means": near(np.median(np.reshape(means, (-1, 2)), 0), 0.3)}


class Cooling(nn.Linear):
    def __init__(self, is_clipped):
        super().__init__(4, 1)
        self._steps, self.heat, self.floored, self.is_clipped = 0, 1.0, 1.0, is_clipped

    def forward(self, x):
        if self.training:
            self._steps += 1
            self.heat *= 0.99
            if self.is_clipped:
                self.floored = max(0.1, self.floored * 0.99)
        return super().forward(x)


def cooled(is_clipped):
    model = Cooling(is_clipped).to(DEVICE)
    job, steps = join(model, optimizer := optim.SGD(model.parameters(), 0.04)), []
    for _ in job.epochs(4):
        for x, y in job.batches(loader(batch_size=4)):
            step(model, optimizer, x, y)
            steps.append(model._steps)
    return {"last": near([model._steps, model.heat, model.floored], 1e-9), "mean": near(np.mean(steps), 20)}


script("attributes_that_steps_change", killed_in=3)(lambda: cooled(False))
script("attribute_that_decays_to_a_floor", refusal="computes Cooling.floored from its last value")(lambda: cooled(True))


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.length, self.ones, self.pending, self.place = 0, None, 0, 0

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.ones = len(x), x.new_ones(len(x), 1)
        self.pending += 1
        if self.pending == 4:
            self.pending = 0
        self.place = (self.place + 1) % 7
        return super().forward(x) * self.ones[: len(x)]


@script(killed_in=3)
def caches_and_running_counts_stay_with_their_copy():
    job = join(model := Caching().to(DEVICE), optimizer := optim.SGD(model.parameters(), 0.04))
    for epoch in job.epochs(5):
        for x, y in job.batches(loader(batch_size=12 - epoch)):
            step(model, optimizer, x, y)
    return {"error": error(model), "pending": 0 <= model.pending < 4}


class Noam:
    def __init__(self, optimizer):
        self.optimizer, self.made = optimizer, 0

    def advance(self):
        self.made += 1
        set_rate(self.optimizer, 0.3 * min(self.made**-0.5, self.made / 90))


@script(killed_in=3)
def scheduler_of_ones_own():
    job = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.0))
    noam = Noam(optimizer)
    for _ in job.epochs(4):
        for x, y in job.batches(loader()):
            noam.advance()
            step(model, optimizer, x, y)
    return {"error": error(model), "made": noam.made, "rate": near(optimizer.param_groups[0]["lr"], 0.003)}
