"""Lightning."""

import copy
import csv
from pathlib import Path

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks, loggers

import psserver
from psserver.lightning import RoundsStrategy
from tests.pytorch.scripts import error, loader, loss_of, near, script


class Line(lightning.LightningModule):
    def __init__(self, interval="step", drift=False):
        super().__init__()
        self.line, self.interval, self.drift, self.labels = (
            torch.nn.Linear(4, 1),
            interval,
            drift,
            torchmetrics.SumMetric(),
        )

    def forward(self, x):
        return self.line(x)

    def training_step(self, batch, index):
        shift = self.drift * (max(0, self.current_epoch - 1) + (self.current_epoch == 0))
        self.log("train_loss", loss := loss_of(self, batch[0], batch[1] + shift), on_epoch=True)
        self.log("rows", float(len(batch[0])), on_step=False, on_epoch=True, reduce_fx="sum")
        self.labels.update(batch[1])
        self.log("labels", self.labels, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", loss_of(self, *batch))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.06)
        steps = self.trainer.estimated_stepping_batches if self.interval == "step" else 20
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": scheduler, "interval": self.interval}]


def fit(module, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": loggers.CSVLogger(".", version=0)}
    trainer = lightning.Trainer(strategy=RoundsStrategy(), accelerator="cpu", **quiet | options)
    trainer.fit(module, loader(), loader(batch_size=240, shuffle=False))
    rate, metrics = trainer.optimizers[0].param_groups[0]["lr"], trainer.callback_metrics
    figures = {"counts": (trainer.current_epoch, trainer.global_step), "rate": near(rate, 1e-7)}
    return trainer, figures | {name: near(metrics[name], 1e-3) for name in ("rows", "labels")}


def saved():
    return sorted(path.name for path in Path().rglob("*.ckpt"))


@script(core=("shared",), repeats=False)  # Lightning draws an order before the strategy is asked
def lightning_fit():
    trainer, figures = fit(module := Line(), max_epochs=5, accumulate_grad_batches=2, log_every_n_steps=10)
    assert psserver.rank() == 0 or not list(Path().rglob("*.c*"))
    logged = [
        row["step"] for path in Path().rglob("metrics.csv") for row in csv.DictReader(path.open()) if row["val_loss"]
    ]
    scores = {"error": error(module), "val_loss": near(trainer.callback_metrics["val_loss"], 0.02)}
    return figures | scores | {"chief's live files": saved(), "chief's live log": logged}


@script(core=("resumed",), killed_in=3, repeats=False)
def lightning_early_stop_and_best_checkpoint():
    own = [callbacks.EarlyStopping("val_loss", patience=3), saver := callbacks.ModelCheckpoint(monitor="val_loss")]
    _, figures = fit(Line("epoch", drift=True), max_epochs=20, callbacks=own)
    best = Line.load_from_checkpoint(saver.best_model_path)
    return figures | {"best": error(best, 0.03), "name": Path(saver.best_model_path).name}


@script(killed_in=3, repeats=False)
def lightning_by_steps():
    saver = callbacks.ModelCheckpoint(every_n_train_steps=70, save_top_k=-1)
    _, figures = fit(module := Line(), max_steps=240, val_check_interval=0.5, callbacks=[saver])
    return figures | {"error": error(module), "chief's live files": saved()}


class Warming(Line):
    def __init__(self):
        super().__init__("epoch")
        self.seen, self.temperature = 0, 1.0

    def on_train_batch_start(self, batch, index):
        self.seen += len(batch[0])

    def optimizer_step(self, epoch, index, optimizer, closure):
        optimizer.step(closure=closure)
        if self.global_step < 25:
            optimizer.param_groups[0]["lr"] = 0.06 * (self.global_step + 1) / 25


class Cooling(lightning.Callback):
    def __init__(self):
        self.batches = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.batches += 1
        module.temperature *= 0.99


@script(killed_in=3, repeats=False)
def lightning_warm_up_and_annealing_in_hooks():
    _, figures = fit(module := Warming(), max_epochs=5, callbacks=[cooling := Cooling()])
    return figures | {"counted": (module.seen, cooling.batches), "temperature": near(module.temperature, 1e-9)}


class Averaging(lightning.Callback):
    def on_fit_start(self, trainer, module):
        self.average = copy.deepcopy(module.line)

    def on_train_batch_end(self, trainer, module, *_):
        self.average.weight.data.lerp_(module.line.weight.data, 0.01)


@script(refusal="Averaging keeps a moving average", killed_in=4, repeats=False)
def lightning_average_in_a_callback():
    _, figures = fit(Line(), max_epochs=5, callbacks=[averaging := Averaging()])
    return figures | {"average": near(averaging.average.weight, 0.15)}
