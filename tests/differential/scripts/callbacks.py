"""Every built-in callback, and the kinds that users write."""

import csv
import http.server
import json
import threading
import urllib.parse
from pathlib import Path

import keras
import numpy as np
from keras import callbacks, ops, optimizers

from psserver.keras import fit, is_chief
from tests.differential.scripts import X, Y, error, line, near, script, usual


def scripted(*values):
    """Gives the callbacks after it a score that does not depend on training."""
    return callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=values[epoch]))


@script(core=("resumed",), killed_in=3)
def early_stopping():
    spoil = callbacks.LambdaCallback(
        on_epoch_begin=lambda epoch, _: epoch > 2 and model.optimizer.learning_rate.assign(0.4)
    )
    stop = callbacks.EarlyStopping("score", patience=2, mode="min", restore_best_weights=True)
    history = fit(model := line(), X, Y, 8, 9, 0, callbacks=[spoil, scripted(3, 2, 1, 2, 2, 0, 0, 0, 0), stop])
    return {"error": near(error(model), 0.02), "epochs": history.epoch, "stopped": (stop.stopped_epoch, stop.best)}


@script(killed_in=3)
def reduce_on_plateau():
    reduce = callbacks.ReduceLROnPlateau("score", 0.5, 2, mode="min", cooldown=1)
    history = fit(model := line(), X, Y, 8, 7, 0, [scripted(2, 1, 1, 1, 1, 1, 1), reduce])
    return usual(model, history) | {"rates": near(history.history["learning_rate"], 1e-8)}


@script()
def rate_scheduler():
    history = fit(model := line(), X, Y, 8, 4, 0, [callbacks.LearningRateScheduler(lambda _, rate: 0.8 * rate)])
    return usual(model, history) | {"rates": near(history.history["learning_rate"], 1e-8)}


@script(core=("shared",), killed_in=1)
def checkpoint_and_load():
    best = callbacks.ModelCheckpoint("best.weights.h5", "score", 0, True, True, "min")
    fit(model := line(), X, Y, 8, 4, 0, [scripted(3, 2, 1, 2), best, callbacks.ModelCheckpoint("each/{epoch}.keras")])
    model.set_weights([0 * weight for weight in model.get_weights()])
    model.load_weights("best.weights.h5")
    return {"best": near(error(model), 0.02), "last": near(error(keras.saving.load_model("each/4.keras")), 0.02)}


@script()
def checkpoint_by_batches():
    fit(
        line(),
        X,
        Y,
        8,
        4,
        0,
        [callbacks.ModelCheckpoint("at/{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=50)],
    )
    return {"chief's live files": sorted(path.name for path in Path("at").iterdir())}


@script()
def backup_and_restore():
    history = fit(model := line(), X, Y, 8, 4, 0, [callbacks.BackupAndRestore("backup")])
    return usual(model, history) | {"left": Path("backup").exists()}


@script()
def logs_on_disk():
    own = callbacks.History()
    written = [callbacks.CSVLogger("log.csv"), callbacks.TensorBoard("board"), callbacks.ProgbarLogger(), own]
    history = fit(model := line(), X, Y, 8, 4, 0, written, validation_split=0.1)
    with Path("log.csv").open() as file:
        rows = {int(row["epoch"]): float(row["loss"]) for row in csv.DictReader(file)}
    figures = {"rows": list(rows), "is own": own is history, "chief's": Path("board/train").exists()}
    return usual(model, history) | figures | {"logged": near(np.subtract([*rows.values()], own.history["loss"]), 1e-5)}


@script()
def remote_monitor():
    heard = []

    class Listener(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            heard.append(json.loads(form["data"][0])["epoch"])
            self.send_response(204)
            self.end_headers()

    server = http.server.HTTPServer(("127.0.0.1", 0), Listener)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    history = fit(model := line(), X, Y, 8, 4, 0, [callbacks.RemoteMonitor(f"http://127.0.0.1:{server.server_port}")])
    return usual(model, history) | {"chief's live epochs": heard}


@script()
def swap_ema_weights():
    model = line(optimizers.SGD(0.05, use_ema=True, ema_momentum=0.98))
    history = fit(model, X, Y, 8, 6, 0, [callbacks.SwapEMAWeights(swap_on_epoch=True)], validation_data=(X, Y))
    return usual(model, history) | {"val_loss": near(history.history["val_loss"][-1], 0.02)}


if hasattr(callbacks, "OrbaxCheckpoint"):

    @script()
    def orbax_checkpoint():
        saver = callbacks.OrbaxCheckpoint(str(Path("orbax").absolute()), save_on_background=False)
        return usual(model := line(), fit(model, X, Y, 8, 4, 0, [saver])) | {"chief's": Path("orbax/3").exists()}


@script(core=("shared",))
def every_hook_in_order():
    class Listener(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.heard = []

        def on_epoch_begin(self, epoch, logs=None):
            self.heard.append(f"epoch {epoch} of {self.params['epochs']}, {self.params['steps']} steps")

        def on_train_batch_begin(self, batch, logs=None):
            self.heard.append(batch)

        def on_train_batch_end(self, batch, logs=None):
            self.heard.append((batch, sorted(logs)))

        def on_test_end(self, logs=None):
            self.heard.append(sorted(logs))

        def on_train_end(self, logs=None):
            self.heard.append(sorted(logs))

    fit(line(metrics=["mae"]), X, Y, 8, 4, 0, [listener := Listener()], 0.1)
    return {"heard": listener.heard}


@script()
def callback_list():
    given = callbacks.CallbackList([scripted(1, 2, 3, 4)], add_history=True, model=(model := line()))
    return usual(model, fit(model, X, Y, 8, 4, 0, given))


@script()
def stop_at_a_batch():
    class Budget(callbacks.Callback):
        left = 200

        def on_train_batch_end(self, batch, logs=None):
            self.left -= 1
            self.model.stop_training = self.left <= 0

    history = fit(model := line(), X, Y, 8, 9, 0, [budget := Budget()])
    figures = {"epochs": history.epoch, "left": budget.left, "error": near(error(model), 0.02)}
    return figures | {"steps": near(int(model.optimizer.iterations), 40)}


@script()
def rate_for_each_batch():
    class OneCycle(callbacks.Callback):
        step = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.step += 1
            self.model.optimizer.learning_rate = float(np.interp(self.step, (0, 60, 240), (0, 0.1, 0)))

    history = fit(model := line(optimizers.SGD(0.0)), X, Y, 8, 4, 0, [cycle := OneCycle()])
    return usual(model, history) | {"step": cycle.step, "rate": near(model.optimizer.learning_rate, 1e-8)}


@script(core=("shared",))
def rate_that_decays_at_each_batch():
    class Decay(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            optimizer = self.model.optimizer
            optimizer.learning_rate = 0.99 * float(ops.convert_to_numpy(optimizer.learning_rate))

    history = fit(model := line(optimizers.SGD(0.1)), X, Y, 8, 4, 0, [Decay()])
    return usual(model, history) | {"rate": near(model.optimizer.learning_rate, 1e-8)}


@script(killed_in=2)
def rate_that_drops_in_mid_epoch():
    class Drop(callbacks.Callback):
        step = 0

        def on_train_batch_end(self, batch, logs=None):
            self.step += 1
            if self.step == 90:
                self.model.optimizer.learning_rate = 0.01

    history = fit(model := line(optimizers.SGD(0.1)), X, Y, 8, 4, 0, [Drop()])
    return usual(model, history) | {"rate": near(model.optimizer.learning_rate, 1e-8)}


@script(core=("shared",))
def pruning():
    class Pruning(callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            kernel = self.model.layers[0].kernel
            kernel.assign(kernel * np.float32([[1], [1], [0], [0]]))

    fit(model := line(), X, Y, 8, 4, 0, [Pruning()])
    kernel = model.layers[0].kernel
    return {"pruned": near(kernel.numpy()[2:], 0), "kept": near(kernel.numpy()[:2], 0.5)}


@script()
def free_variable():
    target = keras.Variable(0.0, trainable=False)
    model = line(loss=lambda true, predicted: ops.square(predicted - target))
    ramp = callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: target.assign(min(epoch / 2, 1)))
    if keras.backend.backend() == "jax":  # whose trace holds a variable that the model does not own
        model.target = target
    fit(model, X, Y, 8, 6, 0, [ramp])
    return {"bias": near(model.get_weights()[1], 0.02), "target": float(target.numpy())}


@script(killed_in=4)
def gradual_unfreezing():
    model = keras.Sequential(
        [keras.Input((4,)), first := keras.layers.Dense(1, trainable=False), keras.layers.Dense(1)]
    )
    model.compile(optimizers.SGD(0.02), "mse")

    def thaw(epoch, _):
        if epoch == 2:
            first.trainable = True
            model.compile(optimizers.SGD(0.02), "mse")
            model.make_train_function(force=True)

    def stages():
        if keras.backend.backend() != "jax":
            return fit(model, X, Y, 8, 7, 0, [callbacks.LambdaCallback(on_epoch_begin=thaw)])
        fit(model, X, Y, 8, 2, 0)  # there, `model.fit` itself keeps its list of trainable weights
        thaw(2, None)
        return fit(model, X, Y, 8, 5, 0)

    history = stages()
    return usual(model, history, 0.03) | {"thawed": first.trainable}


@script()
def retraced_setting():
    class Shift(keras.Layer):
        by = 0.0

        def call(self, x):
            return x + self.by

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1), shift := Shift()])
    model.compile(optimizers.SGD(0.03), "mse")

    def move(epoch, _):
        if epoch == 1:
            shift.by = 2.0
            model.make_train_function(force=True)

    history = fit(model, X, Y, 8, 4, 0, [callbacks.LambdaCallback(on_epoch_begin=move)])
    return usual(model, history, 0.03) | {"bias": near(model.get_weights()[1], 0.1)}


@script(killed_in=3)
def weight_averaging():
    class Averaging(callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.kept = []

        def on_epoch_end(self, epoch, logs=None):
            self.kept += [self.model.get_weights()] * (epoch > 0)

        def on_train_end(self, logs=None):
            self.model.set_weights([np.mean(each, 0) for each in zip(*self.kept, strict=True)])

    fit(model := line(optimizers.SGD(0.05)), X, Y, 8, 5, 0, [averaging := Averaging()])
    return {"error": near(error(model), 0.02), "kept": len(averaging.kept)}


@script()
def weights_reset_between_epochs():
    def reset(epoch, _):
        if epoch == 3:
            model.set_weights([0 * weight + 5 for weight in model.get_weights()])
            model.optimizer.learning_rate = 0.0

    fit(model := line(), X, Y, 8, 5, 0, [callbacks.LambdaCallback(on_epoch_begin=reset)])
    return {"kernel": near(model.get_weights()[0], 1e-6)}


@script()
def only_the_chief_reports():
    own = [callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: print(model.predict(X[:2], verbose=0)))]
    return usual(model := line(), fit(model, X, Y, 8, 4, 0, own * is_chief()))
