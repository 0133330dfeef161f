"""Hugging Face's Trainer."""

from pathlib import Path

import torch
import transformers

from psserver.transformers import Trainer
from tests.pytorch.scripts import X, Y, error, near, script


class Line(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 1)

    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else {"loss": (output - labels).square().mean(), "output": output}


class Counting(transformers.TrainerCallback):
    heard = 0

    def on_step_end(self, args, state, control, **_):
        self.heard = max(self.heard, state.global_step)


def train(shift=0.0, callbacks=(), **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "use_cpu": True, "per_device_eval_batch_size": 240}
    arguments = transformers.TrainingArguments(
        "saved", **quiet, **{"learning_rate": 0.05, "max_grad_norm": 0} | options
    )
    rows, held_out = ([{"x": x, "labels": y + each} for x, y in zip(X, Y, strict=True)] for each in (shift, 0))
    own = [counting := Counting(), *callbacks]
    trainer = Trainer(Line(), arguments, train_dataset=rows, eval_dataset=held_out, callbacks=own)
    output, history = trainer.train(), trainer.state.log_history
    return trainer, {
        "steps": (output.global_step, counting.heard),
        "logged": [each["step"] for each in history if "loss" in each],
        "evaluated": [each["step"] for each in history if "eval_loss" in each],
        "chief's files": sorted(path.name for path in Path("saved").glob("*")),
    }


@script(core=("shared",))
def trainer_by_epochs():
    trainer, figures = train(num_train_epochs=6, gradient_accumulation_steps=2, eval_strategy="epoch", logging_steps=20)
    last = [each["loss"] for each in trainer.state.log_history if "loss" in each][-1]
    return figures | {
        "error": error(trainer.model),
        "last loss": near(last, 0.06),
        "rate": trainer.lr_scheduler.get_last_lr(),
    }


@script(killed_in=3)
def trainer_by_steps():
    trainer, figures = train(max_steps=250, eval_strategy="steps", eval_steps=50, save_steps=100, warmup_steps=10)
    return figures | {"error": error(trainer.model), "score": near(trainer.evaluate()["eval_loss"], 0.02)}


@script(core=("resumed",))
def trainer_that_stops_early_and_loads_the_best():
    class Jump(transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, optimizer, **_):
            optimizer.param_groups[0]["maximize"] = optimizer.param_groups[1]["maximize"] = state.epoch >= 2

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "optim": "sgd", "learning_rate": 0.02}
    stopper = transformers.EarlyStoppingCallback(2)
    trainer, figures = train(
        0, [Jump(), stopper], num_train_epochs=20, eval_strategy="epoch", save_strategy="epoch", **best
    )
    return figures | {"error": error(trainer.model, 0.1), "best": trainer.state.best_global_step}


@script(core=("resumed",))
def trainer_whose_callback_anneals():
    """It resumes from a log that ends with a whole epoch, in which the chief then has no step."""

    class Cooling(transformers.TrainerCallback):
        def on_init_end(self, args, state, control, model, **_):
            model.warmth, model.begun = 1.0, 0

        def on_step_begin(self, args, state, control, model, **_):
            model.begun += 1

        def on_step_end(self, args, state, control, model, **_):
            model.warmth *= 0.99

    trainer, figures = train(0, [Cooling()], num_train_epochs=4, save_strategy="no")
    return figures | {"begun": trainer.model.begun, "warmth": near(trainer.model.warmth, 1e-9)}
