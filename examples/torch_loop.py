"""A plain PyTorch loop with BatchNorm, a one-cycle schedule and validation: psctl run torch_loop.py [SEED]"""

import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from psserver.torch import join

EPOCHS = 20
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
torch.manual_seed(int(sys.argv[1]) if sys.argv[1:] else 0)
pixels, digits = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32).reshape(-1, 1, 8, 8) / 16, torch.tensor(digits)
is_test = torch.arange(len(x)) % 3 == 0
loader = DataLoader(TensorDataset(x[~is_test], y[~is_test]), batch_size=16, shuffle=True)

model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Flatten(), nn.Linear(1152, 10)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.003, EPOCHS * len(loader))

job = join(model, optimizer, scheduler)  # the first of three lines
for epoch in job.epochs(EPOCHS):  # in place of range(EPOCHS)
    model.train()
    total = 0.0
    for inputs, labels in job.batches(loader):  # in place of loader
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        scheduler.step()
        total += loss.item()
    model.eval()
    with torch.no_grad():
        accuracy = (model(x[is_test].to(device)).argmax(1).cpu() == y[is_test]).float().mean().item()
    print(f"epoch {epoch + 1}: loss {total / len(loader):.4f}", flush=True)

print(f"accuracy {accuracy:.4f}")
