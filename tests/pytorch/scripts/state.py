"""Loops whose models hold more than parameters with a gradient."""

import copy

import torch
from torch import nn, optim

from psserver.torch import join
from tests.pytorch.scripts import DEVICE, X, Y, error, line, loader, loss_of, near, script, step


def train(model, rate=0.03, epochs=6, data=None):
    job = join(model.to(DEVICE), optimizer := optim.SGD(model.parameters(), rate))
    for _ in job.epochs(epochs):
        for x, y in job.batches(data or loader()):
            step(model, optimizer, x, y)
    return model


@script(core=("shared",))
def batch_norm():
    model = train(nn.Sequential(norm := nn.BatchNorm1d(4, momentum=0.02), nn.Linear(4, 1)), 0.02, 6, loader(3 * X + 5))
    figures = {"mean": near(norm.running_mean, 0.9), "variance": near(norm.running_var, 4), "momentum": norm.momentum}
    return figures | {"count": int(norm.num_batches_tracked), "loss": near(loss_of(model.eval(), 3 * X + 5, Y), 0.4)}


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        for name, first in {"rows": 0, "total": 0.0, "slow": 0.0, "largest": -9.0, "place": 0}.items():
            self.register_buffer(name, torch.tensor(first))
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))

    def forward(self, x):
        if self.training:
            self.rows += len(x)
            self.total += x.square().sum()
            self.slow = 0.99 * self.slow + 0.01
            self.largest = torch.maximum(self.largest, x.max())
            self.place.add_(1).remainder_(7)
        return super().forward(x)


@script(core=("shared",))
def buffers_of_each_kind():
    model = train(Counting(), epochs=4)
    exact = {"rows": int(model.rows), "largest": float(model.largest), "in range": 0 <= int(model.place) < 7}
    return exact | {"total": near(model.total, 1), "slow": near(model.slow, 0.01), "mask": model.mask.tolist()}


@script()
def tied_weights():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[1].weight = model[0].weight
    return {"error": error(train(model, 0.01, 10), 0.03), "tied": model[0].weight is model[1].weight}


@script(repeats=False)
def bfloat16():
    model = train(nn.Linear(4, 1, dtype=torch.bfloat16), data=loader(X.bfloat16(), Y.bfloat16()))
    return {"dtype": str(model.weight.dtype), "error": error(model.float())}


@script()
def compiled():
    model = train(torch.compile(nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 1)), backend="aot_eager"), 0.02)
    return {"error": error(model._orig_mod)}


@script()
def spectral_norm():
    model = train(nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 1)), 0.01, 8)
    return {"error": error(model, 0.03)}


@script(repeats=False)
def dropout():
    return {"error": error(train(nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.1), nn.Linear(32, 1)), 0.01), 0.04)}


def with_teacher(give_both):
    teacher = copy.deepcopy(model := line()).requires_grad_(False)
    job = join([model, teacher] if give_both else model, optimizer := optim.SGD(model.parameters(), 0.05))
    for _ in job.epochs(5):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            for slow, fast in zip(teacher.parameters(), model.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.015)
    return {"teacher": error(teacher, 0.03)}


script("teacher", core=("shared",))(lambda: with_teacher(True))
script("teacher_that_join_was_not_given", refusal="changes teacher, which join was not given", killed_in=0)(
    lambda: with_teacher(False)
)


@script(killed_in=4)
def gan():
    maker, critic = (
        nn.Linear(4, 1).to(DEVICE),
        nn.Sequential(nn.Linear(1, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1)).to(DEVICE),
    )
    optimizers = [optim.Adam(each.parameters(), 0.01, (0.5, 0.99)) for each in (maker, critic)]
    job, softplus = join([maker, critic], optimizers), nn.functional.softplus
    for _ in job.epochs(16):
        for x, y in job.batches(loader()):
            real, made = 3 + 0.3 * y.to(DEVICE), maker(torch.randn_like(x).to(DEVICE))
            optimizers[1].zero_grad()
            (softplus(-critic(real)) + softplus(critic(made.detach()))).mean().backward()
            optimizers[1].step()
            optimizers[0].zero_grad()
            softplus(-critic(made)).mean().backward()
            optimizers[0].step()
    return {"mean": near(maker(X.to(DEVICE)).mean(), 1.0)}


@script(killed_in=3)
def two_models_that_are_frozen_in_turns():
    """Each learns slowly enough for the error to show whether all copies' steps have counted."""
    models = [line(), line()]
    job = join(models, optimizers := [optim.SGD(each.parameters(), 0.004) for each in models])
    for _ in job.epochs(6):
        for x, y in job.batches(loader()):
            for place, model in enumerate(models):
                model.requires_grad_(True)
                models[1 - place].requires_grad_(False)
                step(model, optimizers[place], x, y)
    return {"first": error(models[0], 0.04), "second": error(models[1], 0.04)}


def with_a_switch(is_due, wants_gradient):
    (model := line()).bias.requires_grad_(not wants_gradient)
    job, count = join(model, optimizer := optim.SGD(model.parameters(), 0.03)), 0
    for _ in job.epochs(5):
        for x, y in job.batches(loader()):
            if is_due(count):
                model.bias.requires_grad_(wants_gradient)
            step(model, optimizer, x, y)
            count += 1
    return {"error": error(model), "wants a gradient": model.bias.requires_grad}


script("frozen_from_a_step_on")(lambda: with_a_switch(lambda count: count >= 140, False))
script("frozen_at_one_step", refusal="freezes bias at a step")(lambda: with_a_switch(lambda count: count == 125, False))
script("thawed_in_mid_epoch", refusal="thaws bias")(lambda: with_a_switch(lambda count: count >= 80, True))


@script()
def pruned_between_two_epochs():
    model, zeros = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 1)).to(DEVICE), []
    job, weight = join(model, optimizer := optim.SGD(model.parameters(), 0.01)), model[0].weight
    for epoch in job.epochs(5):
        if epoch == 2:
            weight.data *= weight.abs() > weight.abs().median()
        for x, y in job.batches(loader()):
            optimizer.zero_grad()
            loss_of(model, x, y).backward()
            weight.grad *= weight != 0
            optimizer.step()
        zeros.append(int((weight == 0).sum()))
    return {"error": error(model, 0.03), "zeros": zeros}


@script(core=("shared",))
def bounds_after_each_step():
    unit, short, clamped = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 16)
    model = nn.Sequential(unit, short, clamped, nn.Linear(16, 1)).to(DEVICE)
    job, excess = join(model, optimizer := optim.SGD(model.parameters(), 0.01)), []
    for _ in job.epochs(6):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            unit.weight.data = nn.functional.normalize(unit.weight.data)
            short.weight.data.renorm_(2, 1, 0.4)
            clamped.weight.data.clamp_(0, 0.1)
            clamped.bias.data *= 0.99
        off = (unit.weight.norm(dim=1) - 1).abs(), short.weight.norm(dim=0) - 0.4, clamped.weight - 0.1, -clamped.weight
        excess.append([max(0, each.max().item()) for each in off])
    return {"error": error(model, 0.05), "excess": near(excess, 1e-6)}


@script(core=("shared",))
def simplex_and_orthogonal_weights_after_each_step():
    rotation, mixture = nn.Linear(4, 16), nn.Linear(16, 16)
    model = nn.Sequential(rotation, mixture, nn.Linear(16, 1)).to(DEVICE)
    job, excess = join(model, optimizer := optim.SGD(model.parameters(), 0.02)), []
    for _ in job.epochs(6):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            left, _, right = torch.linalg.svd(rotation.weight.data, full_matrices=False)
            rotation.weight.data = left @ right
            mixture.weight.data = nn.functional.normalize(mixture.weight.data.clamp(min=0), 1)
        gram = rotation.weight.T @ rotation.weight - torch.eye(4, device=DEVICE)
        excess.append(
            [max(0, each.max().item()) for each in (gram.abs(), (mixture.weight.sum(1) - 1).abs(), -mixture.weight)]
        )
    return {"error": error(model, 0.05), "excess": near(excess, 1e-5)}


class DualAveraging(optim.Optimizer):
    """SGD that computes the weights from their first values and the sum of all gradients."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1  # beside the parameters' slots, as MADGRAD has it
        for weight in self.param_groups[0]["params"]:
            if not (state := self.state[weight]):
                state.update(first=weight.clone(), sum=torch.zeros_like(weight))
            state["sum"] += weight.grad
            weight.copy_(state["first"] - self.defaults["lr"] * state["sum"])


@script(core=("shared", "resumed"))
def optimizer_that_computes_the_weights_from_its_slots():
    job = join(model := line(), optimizer := DualAveraging(model.parameters(), 0.0015))
    for _ in job.epochs(12):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
    return {"error": error(model, 0.08)}


@script(refusal="FTRL computes the weights")
def ftrl():
    job = join(model := line(), optimizer := type("FTRL", (DualAveraging,), {})(model.parameters(), 0.02))
    for _ in job.epochs(3):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
    return {"error": error(model)}


class Shadow:
    def __init__(self, model):
        self.tensors = [each.detach().clone() for each in model.parameters()]

    def update(self, model, blend):
        for slow, fast in zip(self.tensors, model.parameters(), strict=True):
            slow.lerp_(fast.detach(), blend)


def with_a_shadow(blend):
    job = join(model := line(), optimizer := optim.SGD(model.parameters(), 0.05))
    shadow = Shadow(model)
    for _ in job.epochs(5):
        for x, y in job.batches(loader()):
            step(model, optimizer, x, y)
            shadow.update(model, blend)
    return {"shadow": near(shadow.tensors[0], 0.15)} if blend < 1 else {"error": error(model)}


script("average_in_a_plain_object", refusal="shadow keeps a moving average", killed_in=4)(lambda: with_a_shadow(0.01))
script("last_weights_in_a_plain_object")(lambda: with_a_shadow(1.0))


@script()
def embedding_of_which_few_rows_are_touched():
    model, ids = nn.Embedding(4096, 1).to(DEVICE), torch.arange(480) % 40 * 100
    first = model.weight.detach().clone()
    train(model, 1.0, 8, loader(ids, ids[:, None] / 1000))
    moved = (model.weight != first).any(1)
    return {"moved": moved.nonzero().flatten().tolist(), "rows": near(model.weight[moved], 0.05)}
