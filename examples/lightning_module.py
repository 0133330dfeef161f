"""A Lightning module with logging, checkpoints and early stopping: psctl run lightning_module.py [SEED]"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from psserver.lightning import RoundsStrategy


class Digits(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10))

    def score(self, batch, name):
        logits = self.layers(batch[0])
        loss = nn.functional.cross_entropy(logits, batch[1])
        self.log_dict({f"{name}_loss": loss, f"{name}_accuracy": (logits.argmax(1) == batch[1]).float().mean()})
        return loss

    def training_step(self, batch, index):
        return self.score(batch, "train")

    def validation_step(self, batch, index):
        self.score(batch, "val")

    def test_step(self, batch, index):
        self.score(batch, "test")

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


pixels, digits = load_digits(return_X_y=True)
rows = TensorDataset(torch.tensor(pixels, dtype=torch.float32) / 16, torch.tensor(digits))
train, held_out, test = random_split(rows, [0.6, 0.15, 0.25], torch.Generator().manual_seed(0))
lightning.seed_everything(int(sys.argv[1]) if sys.argv[1:] else 0)

trainer = lightning.Trainer(
    strategy=RoundsStrategy(),  # the one line
    max_epochs=20,
    callbacks=[EarlyStopping("val_loss", patience=8), ModelCheckpoint(monitor="val_loss")],
    enable_progress_bar=False,
)
trainer.fit(module := Digits(), DataLoader(train, 16, shuffle=True), DataLoader(held_out, 256))
(scores,) = trainer.test(module, DataLoader(test, 256), ckpt_path="best", verbose=False)
print(f"accuracy {scores['test_accuracy']:.4f}")
