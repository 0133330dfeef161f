"""Speed-up to the same held-out loss for six kinds of model, beside synchronous training that costs no time.

Each is a PyTorch loop of 12 epochs of 200 steps. As `kinds.py KIND RATE SEED`, this is the script itself. Needs root.
"""

import argparse
import functools
import json
import statistics
import sys
import sysconfig
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks.speedup import alone, cluster, ddp
from benchmarks.speedup.task import BATCH, data, recorded
from psserver.torch import join

EPOCHS, STEPS, WORKERS, STEP_SECONDS = 12, 200, 4, 0.05
_LENGTHS = (3, 6, 12, 18)  # epochs of the baseline
_FIRST_RATES = {"mlp": 0.002, "cnn": 0.004, "plain-cnn": 0.008, "transformer": 0.008, "gru": 0.016, "embeddings": 0.016}
_WINDOW, _LETTERS, _ITEMS = 16, 128, 20_000


class Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.letters, self.places = nn.Embedding(_LETTERS, width), nn.Parameter(torch.zeros(_WINDOW, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, _LETTERS))

    def forward(self, x: Any) -> Any:
        x, mask = self.letters(x) + self.places, nn.Transformer.generate_square_subsequent_mask(_WINDOW)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        return self.head(x)


class Recurrent(nn.Module):
    def __init__(self, width: int = 96) -> None:
        super().__init__()
        self.letters, self.head = nn.Embedding(_LETTERS, 32), nn.Linear(width, _LETTERS)
        self.cell = nn.GRU(32, width, batch_first=True)

    def forward(self, x: Any) -> Any:
        return self.head(self.cell(self.letters(x))[0])


def _model(kind: str) -> Any:
    if kind == "plain-cnn":
        convolutions = [nn.Conv2d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU(), nn.Flatten()]
        return nn.Sequential(*convolutions, nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    if kind == "embeddings":
        nn.init.normal_((bag := nn.EmbeddingBag(_ITEMS, 24)).weight, std=0.05)
        return nn.Sequential(bag, nn.Linear(24, 10))
    return Transformer() if kind == "transformer" else Recurrent() if kind == "gru" else ddp.model_of(kind)


@functools.cache
def _samples(kind: str) -> tuple[Any, Any]:
    """Gives inputs and labels, of which the last 10,000 are held out."""
    draws = np.random.default_rng(0)
    if kind in ("transformer", "gru"):  # the next letter of Python's own library
        text = b"".join(path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
        letters = np.frombuffer(b" ".join(text.split()), np.uint8)[: 160_000 * (_WINDOW + 1)] % _LETTERS
        windows = torch.tensor(draws.permutation(letters.reshape(-1, _WINDOW + 1)), dtype=torch.int64)
        return windows[:, :-1], windows[:, 1:]
    if kind == "embeddings":  # bags of Zipf-distributed items, each of which favours some classes
        shares = 1 / np.arange(10, _ITEMS + 10)
        items = draws.choice(_ITEMS, (400_000, 8), p=shares / shares.sum())
        logits = draws.normal(size=(_ITEMS, 10))[items].sum(1) + draws.gumbel(size=(len(items), 10))
        return torch.tensor(items), torch.tensor(logits.argmax(1))
    x, y = map(np.concatenate, zip(data("train"), data("t10k"), strict=True))
    return torch.tensor(x, dtype=torch.float32)[:, None] / 255, torch.tensor(y, dtype=torch.int64)


def train(kind: str, rate: float, seed: int, epochs: float, workers: int = 1, pad: float = 0.0) -> dict[str, float]:
    """Makes each step on so many workers' batches at once, and sleeps until it has taken `pad` seconds."""
    torch.manual_seed(seed)
    model, (x, y), steps = _model(kind), _samples(kind), STEPS // workers

    def loss_on(rows: Any) -> Any:
        return nn.functional.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten())

    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(epochs * steps))
    passes = [torch.randperm(len(x) - 10_000) for _ in range(5)]
    batches = torch.cat(passes).split(BATCH * workers)
    job, began = join(model, optimizer, scheduler), None
    for epoch in job.epochs(int(epochs)):
        for rows in job.batches(batches[epoch * steps : (epoch + 1) * steps]):
            start = time.monotonic()
            began = began or start
            optimizer.zero_grad()
            loss_on(rows).backward()
            optimizer.step()
            scheduler.step()
            time.sleep(max(0.0, start + pad - time.monotonic()))
    seconds = time.monotonic() - (began or 0)
    model.eval()
    with torch.no_grad():
        blocks = torch.arange(len(x) - 10_000, len(x)).split(500)
        return {"loss": statistics.mean(loss_on(rows).item() for rows in blocks), "seconds": seconds}


def _alone(kind: str, rate: float, epochs: int = EPOCHS, workers: int = 1) -> float:
    name = f"kinds-{kind}-{rate:g}-{epochs}-{workers}"
    return float(recorded(name, lambda: train(kind, rate, 0, epochs, workers))["loss"])


def baselines(kind: str) -> tuple[float, list[float], float]:
    """Gives one machine's tuned rate, its loss for each length, and the loss of tuned synchronous training."""
    rate = alone.best_rate(lambda rate: _alone(kind, rate), _FIRST_RATES[kind])
    together = alone.best_rate(lambda rate: _alone(kind, rate, workers=WORKERS), 2 * rate)
    return rate, [_alone(kind, rate, epochs) for epochs in _LENGTHS], _alone(kind, together, workers=WORKERS)


def share_of_synchronous(kind: str) -> float:
    rate, losses, together = baselines(kind)

    def steps_to(loss: float) -> float:
        return STEPS * float(np.exp(np.interp(loss, losses[::-1], np.log(_LENGTHS[::-1]), right=np.nan)))

    machines = cluster.Machines((1,) * WORKERS, 100)
    run = recorded(f"kinds-rounds-{kind}", lambda: cluster.script(__file__, [kind, rate, 0], machines))
    speedup = steps_to(run["loss"]) * STEP_SECONDS / run["seconds"]
    best = steps_to(together) / (EPOCHS * STEPS / WORKERS)
    print(
        f"{kind}, rate {rate:g}: speed-up {speedup:.2f}, synchronous {best:.2f}, share {speedup / best:.0%}", flush=True
    )
    return speedup / best


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[2:3] and sys.argv[2][0].isdigit():
        print(json.dumps(train(sys.argv[1], float(sys.argv[2]), int(sys.argv[3]), EPOCHS, pad=STEP_SECONDS)))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("kinds", nargs="*", default=list(_FIRST_RATES))
        shares = list(map(share_of_synchronous, parser.parse_args().kinds))
        print(f"geometric mean {statistics.geometric_mean(shares):.0%}")
