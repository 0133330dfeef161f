"""The PyTorch scripts, and what they share. They train on the device that TEST_DEVICE names."""

import os
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.differential import figures

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
X, Y = torch.tensor(figures.X), torch.tensor(figures.Y)
SCRIPTS = figures.Scripts()
script = SCRIPTS.register


def seed(value):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(value)


def near(value, margin):
    return figures.Near(np.array(value.detach().cpu().double() if torch.is_tensor(value) else value, float), margin)


def loader(x=X, y=Y, **options):
    return DataLoader(TensorDataset(x, y), **{"batch_size": 8, "shuffle": True} | options)


def line():
    return nn.Linear(4, 1).to(DEVICE)


def loss_of(model, x, y):
    return nn.functional.mse_loss(model(x.to(DEVICE)), y.to(DEVICE))


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    (loss := loss_of(model, x, y)).backward()
    optimizer.step()
    return loss.item()


@torch.no_grad()
def error(model, margin=0.02):
    return near(loss_of(model.eval(), X, Y), margin)
