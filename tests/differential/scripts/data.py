"""Every kind of data. Most count how often each row was trained on."""

import multiprocessing
import random

import keras
import numpy as np
from keras import layers

import psserver
from psserver.keras import fit
from tests.differential.scripts import X, Y, error, line, near, script, usual

ROWS = np.arange(240, dtype="int32")[:, None]
ZEROS = np.zeros((240, 1), "f")


class Visits(keras.metrics.Metric):
    """Counts each label."""

    def __init__(self):
        super().__init__(name="visits")
        self.counts = self.add_variable((240,), "zeros")

    def update_state(self, true, predicted, sample_weight=None):
        self.counts.assign_add(keras.ops.sum(keras.ops.one_hot(keras.ops.cast(true[:, 0], "int32"), 240), 0))

    def result(self):
        return self.counts + 0


def visits(*data, **options):
    """Trains on labels that are the rows' numbers. Returns each epoch's count of each."""
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[Visits()])
    history = fit(model, *data, epochs=4, verbose=0, **options).history
    return np.array([keras.ops.convert_to_numpy(counts) for counts in history["visits"]]).astype(int)


def pipeline():
    import tensorflow as tf

    return tf.data.Dataset.from_tensor_slices((ZEROS, ROWS))


@script()
def shuffled_arrays():
    return {"visits": visits(ZEROS, ROWS, batch_size=4).tolist()}


@script()
def memory_mapped_arrays():
    np.save("x.npy", X.astype("float64"))
    return usual(model := line(), fit(model, np.load("x.npy", mmap_mode="r"), Y[:, 0], 8, 4, 0))


@script()
def backend_tensors():
    return usual(model := line(), fit(model, *map(keras.ops.convert_to_tensor, (X, Y)), 8, 4, 0))


@script(core=("shared",))
def shuffled_pipeline():
    return {"visits": visits(pipeline().shuffle(240).batch(4).prefetch(2)).tolist()}


@script()
def pipeline_of_unknown_length():
    data = pipeline().filter(lambda _, row: row[0] % 3 > 0).cache().shuffle(50).map(lambda *row: row, 2).batch(4)
    return {"visits": visits(data).tolist()}


@script()
def repeated_pipeline():
    return {"visits": visits(pipeline().shuffle(240).repeat().batch(4), steps_per_epoch=30).sum(0).tolist()}


@script()
def pipeline_split_once():
    data = pipeline().shuffle(240, reshuffle_each_iteration=False)
    seen = visits(data.take(160).shuffle(160).batch(4)).sum(0)
    held_out = [int(row[0]) for _, row in data.skip(160)]
    return {"leaked": int(seen[held_out].sum()), "visits": sorted(seen.tolist())}


@script()
def pipeline_from_a_generator():
    import tensorflow as tf

    def rows():
        yield from ((ZEROS[row], ROWS[row]) for row in np.random.permutation(240))

    specs = (tf.TensorSpec((1,), "float32"), tf.TensorSpec((1,), "int32"))
    return {"visits": visits(tf.data.Dataset.from_generator(rows, output_signature=specs).batch(4)).tolist()}


@script()
def endless_generator():
    def batches():
        while True:
            yield from ((ZEROS[rows], ROWS[rows]) for rows in np.random.permutation(240).reshape(-1, 4))

    return {"visits": visits(batches(), steps_per_epoch=60, shuffle=False).tolist()}


class Reshuffling(keras.utils.PyDataset):
    def __init__(self, **options):
        super().__init__(**options)
        self.order = list(range(240))

    def __len__(self):
        return 60

    def __getitem__(self, index):
        rows = self.order[4 * index : 4 * index + 4]
        return ZEROS[rows], ROWS[rows]

    def on_epoch_end(self):
        random.shuffle(self.order)


@script()
def data_set_that_shuffles_itself():
    return {"visits": visits(Reshuffling()).tolist()}


@script()
def data_set_with_threads():
    class Fixed(Reshuffling):
        def on_epoch_end(self):
            """Keras's own threads read on while this runs."""

    return {"rows": visits(Fixed(workers=2)).sum(1).tolist()}


@script(repeats=False)
def random_batches():
    class Drawn(Reshuffling):
        def __getitem__(self, index):
            return ZEROS[:4], np.random.randint(240, size=(4, 1))

    return {"unseen": near((visits(Drawn()) == 0).sum(1).mean(), 12)}


@script(core=("resumed",))
def curriculum():
    class Levels(keras.utils.PyDataset):
        level = 0.0

        def __len__(self):
            return 60

        def __getitem__(self, index):
            return X[8 * index : 8 * index + 8], np.full((8, 1), self.level, "f")

    data, model = Levels(), line(keras.optimizers.SGD(0.05))
    harder = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: setattr(data, "level", min(epoch / 2, 1)))
    fit(model, data, epochs=6, verbose=0, callbacks=[harder])
    return {"bias": near(model.get_weights()[1], 0.01), "level": data.level}


@script(killed_in=3)
def labels_that_a_callback_rewrites():
    labels = np.zeros((480, 1), "f")
    relabel = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: labels.fill(min(epoch, 1)))
    fit(model := line(keras.optimizers.SGD(0.05)), X, labels, 8, 5, 0, [relabel])
    return {"bias": near(model.get_weights()[1], 0.01), "labels": float(labels.mean())}


@script(backends=("torch",), core=("shared",))
def data_loader():
    import torch

    rows = torch.utils.data.TensorDataset(torch.tensor(ZEROS), torch.tensor(ROWS))
    return {"visits": visits(torch.utils.data.DataLoader(rows, 4, shuffle=True)).tolist()}


class Shifted:
    shift = 0

    def __len__(self):
        return 120

    def __getitem__(self, row):
        return ZEROS[row], ROWS[row] + self.shift


@script(backends=("torch",), core=("shared",))
def data_loader_with_processes_whose_set_a_callback_changes():
    """Its processes may outlast an epoch, but not a change to the set that they have a copy of."""
    import torch

    loader = torch.utils.data.DataLoader(rows := Shifted(), 4, shuffle=True, num_workers=1)
    shifting = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: setattr(rows, "shift", epoch // 2 * 120))
    return {"visits": visits(loader, callbacks=[shifting]).tolist(), "left": len(multiprocessing.active_children())}


@script(repeats=False)
def split_without_a_seed():
    """Each copy must draw the same split, or one trains on another's held-out rows."""
    order = np.random.default_rng().permutation(240)
    seen = visits(ZEROS[order[:160]], ROWS[order[:160]], batch_size=4).sum(0)
    return {"leaked": int(seen[order[160:]].sum()), "visits": sorted(seen.tolist())}


@script(core=("shared",))
def pipeline_with_a_costly_end():
    """Its maps run for a copy's own batches, and draw new numbers for each."""
    import tensorflow as tf

    made = []

    def load(x, row):
        made.append(float(x[0]))
        return x

    def loaded(x, row):
        return tf.ensure_shape(tf.numpy_function(load, [x + tf.random.uniform(()), row], x.dtype), (1,)), row

    data = pipeline().map(loaded, 2).shuffle(240).batch(7).map(lambda x, row: (2 * x, row)).prefetch(2)
    seen = visits(data).tolist()
    is_split = psserver.world_size() == 1 or len(made) < 5.7 * 240  # of four epochs, and two passes to compare
    return {"visits": seen, "chief's live": [is_split, len(set(made)) > 14]}


def validated(held_out):
    """Each score must be that of the model as it then is, on every row once."""
    own = []
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-3), "mse", metrics=[Visits(), keras.metrics.RootMeanSquaredError("root")])
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: own.append(error(model, ZEROS, ROWS)))
    history = fit(model, ZEROS, ROWS, 4, 4, 0, [note], validation_data=held_out).history
    gaps = np.array(history["val_loss"][-len(own) :]) / own - 1 if own else [0]
    seen = [keras.ops.convert_to_numpy(counts).tolist() for counts in history["val_visits"]]
    return {
        "visits": seen,
        "chief's gap": near(np.abs(gaps).max(), 1e-5),
        "root": near(history["val_root"][-1] ** 2 / history["val_loss"][-1], 1e-5),
    }


script("validation_of_arrays", core=("shared",))(lambda: validated((ZEROS.copy(), ROWS.copy())))
script("validation_of_a_pipeline")(lambda: validated(pipeline().shuffle(99).map(lambda *row: row).batch(7)))


class OwnTestStep(keras.Sequential):
    def test_step(self, *given):
        x, y = given[-1]  # JAX has its state first
        assert keras.ops.is_tensor(x) and keras.ops.is_tensor(y)
        return super().test_step(*given)


@script(core=("shared",))
def own_test_step():
    model = OwnTestStep([keras.Input((4,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.04), "mse")
    history = fit(model, X, Y, 8, 3, 0, validation_data=(X.copy(), Y.copy())).history
    return {"gap": near(history["val_loss"][-1] - error(model), 1e-5)}


@script(backends=("tensorflow", "torch"))
def maximum_that_only_validation_updates():
    class Largest(keras.Metric):
        def __init__(self):
            super().__init__(name="largest")
            self.value = self.add_variable((), "zeros")

        def update_state(self, y):
            self.value.assign(keras.ops.maximum(self.value, keras.ops.max(y)))

        def result(self):
            return self.value

    class Watchful(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.largest = layers.Dense(1), Largest()

        def call(self, x):
            return self.dense(x)

        def compute_metrics(self, *_, **__):
            return {}

        def test_step(self, data):
            self.largest.update_state(data[1])
            return {"largest": self.largest.result()}

    (model := Watchful()).compile(keras.optimizers.SGD(0.04), "mse")
    history = fit(model, X, Y, 8, 3, 0, validation_data=(X.copy(), Y.copy())).history
    return {"largest": near(history["val_largest"], 1e-6)}


@script(core=("shared",))
def own_data():
    """The copies hold unequal parts, whose labels differ."""
    ends = {1: [240], 2: [180, 240], 3: [40, 180, 240]}[psserver.world_size()]
    rows = slice([0, *ends][psserver.rank()], ends[psserver.rank()])
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.02, 720)), "mse", metrics=[Visits()])
    history = fit(model, ZEROS[rows], ROWS[rows], 2, 6, 0, own_data=True).history
    seen = [keras.ops.convert_to_numpy(counts).tolist() for counts in history["visits"]]
    return {"visits": seen, "mean": near(model.get_weights()[1], 4), "iterations": int(model.optimizer.iterations)}


@script()
def own_data_under_adam():
    """With its own second moments, the copy with the small gradient would pull as hard as the others."""
    rows = np.array_split(np.arange(240), psserver.world_size())[psserver.rank()]
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.03, 960)), "mse")
    fit(model, ZEROS[rows] + 1e-9 * ROWS[rows], 3.0 * (ROWS[rows] < 80), 2, 8, 0, own_data=True)
    return {"mean": near(model.get_weights()[1], 0.3)}  # it would be near 0, and not 1


@script()
def embedding_of_which_few_rows_are_touched():
    model, ids = (
        keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(4096, 8, "zeros")]),
        ROWS[:, 0] % 20 * 100,
    )
    model.compile(keras.optimizers.SGD(4.0), "mse")
    fit(model, ids, np.tile(ids[:, None] / 1000 + 1, 8), 4, 10, 0)
    table = model.get_weights()[0]
    return {"moved": np.flatnonzero(table.any(1)).tolist(), "rows": near(table[::100], 0.03)}
