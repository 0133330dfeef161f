"""`fit` with one copy, in this process, against `model.fit`. tests/jobs/test_scripts.py has several copies."""

import csv
import json
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks, layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import idl
from psserver import Client, PredictClient, PSError
from psserver.client import fits, slots
from psserver.client.channel import Target
from psserver.client.session import Session
from psserver.keras import fit, is_chief
from psserver.store.attachments import OPTIMIZER
from tests.daemons import Daemons

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(70, 6))
Y = (X[:, 0] > 0) + 1 * (X[:, 1] > 0)
TOKEN = "a token for these tests"


@pytest.fixture(scope="module")
def ps(tmp_path_factory):
    with Daemons(folder := tmp_path_factory.mktemp("fit")) as daemons:
        (folder / "token").write_text(TOKEN)
        ps = daemons.ps("--model=none", "--token-file=token")
        (spec := folder / "ps.yaml").write_text(f"ps: ['{ps.address}']\ntoken_file: token")
        ps.spec = str(spec)
        yield ps
        fits._workers.popitem()[1].close()


def classifier(optimizer="adam", **options):
    stack = [keras.Input((6,)), layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([*stack, layers.Dense(3, "softmax", kernel_constraint=keras.constraints.MaxNorm(0.5))])
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model


def assert_same(ps, train):
    """`train` builds a model, trains it with the function that it is given, and returns the last `History`."""
    histories = []
    for function in (lambda model, *a, **k: model.fit(*a, **k), lambda *a, **k: fit(*a, **k, cluster=ps.spec)):
        keras.utils.set_random_seed(1)
        histories.append(train(lambda *a, function=function, **k: function(*a, **{"verbose": 0} | k)))
    expected, ours = histories
    assert (ours.epoch, ours.params, ours.history.keys()) == (expected.epoch, expected.params, expected.history.keys())
    for name, values in expected.history.items():
        np.testing.assert_allclose(ours.history[name], values, rtol=1e-3, atol=1e-5, err_msg=name)
    for mine, theirs in zip(ours.model.get_weights(), expected.model.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=2e-5)
    return ours


def test_without_a_cluster_it_is_keras_own():
    assert fit(classifier(), X, Y, epochs=2, verbose=0).epoch == [0, 1]
    assert is_chief()


def test_arrays_with_a_schedule_class_weights_and_a_split_in_two_calls(ps):
    def train(fit):
        model = classifier(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.05, 30)))
        fit(model, X, Y, 16, 2)
        return fit(model, X, Y, 16, 5, validation_split=0.2, class_weight={0: 1, 1: 2, 2: 5}, initial_epoch=2)

    assert_same(ps, train)
    summary = json.loads((ps.out / "summary.json").read_text())
    assert summary["samples_applied"] == summary["samples_total"]
    assert [point["epoch"] for point in summary["evaluations"][-3:]] == [3, 4, 5]
    events = EventAccumulator(str(ps.out / "tensorboard")).Reload()
    scores = [point["test_accuracy"] for point in summary["evaluations"][-3:]]
    assert [event.value for event in events.Scalars("test/accuracy")[-3:]] == pytest.approx(scores)
    assert events.Scalars("train/loss")[-1].value == pytest.approx(summary["history"][-1]["loss"])


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return X[16 * index : 16 * index + 16], Y[16 * index : 16 * index + 16]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y))


@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed", "ignore:Your input ran out")
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (lambda: Batches(workers=2), {}),
        (lambda: dataset().shuffle(70, seed=3).batch(16), {}),
        (lambda: dataset().filter(lambda _, y: y < 2).batch(16), {}),
        (lambda: (Batches()[index % 5] for index in range(100)), {"steps_per_epoch": 3}),
    ],
    ids=["PyDataset", "tf.data", "unknown length", "generator"],
)
@pytest.mark.slow
def test_each_kind_of_data_comes_in_keras_order(ps, data, options):
    assert_same(ps, lambda fit: fit(classifier("sgd"), data(), epochs=3, **options))


@pytest.mark.slow
def test_decisions_and_files_of_callbacks_are_those_of_one_machine(ps, tmp_path):
    def train(fit):
        chosen = [
            callbacks.EarlyStopping(patience=3, restore_best_weights=True),
            callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            callbacks.CSVLogger(tmp_path / "log.csv"),
            callbacks.ModelCheckpoint(tmp_path / "best.keras", save_best_only=True),
        ]
        model = classifier(keras.optimizers.SGD(0.3, 0.9))
        return fit(model, X, Y, 16, 50, validation_data=(X, 2 - Y), callbacks=chosen)

    history = assert_same(ps, train)
    assert len(history.epoch) < 50
    assert [int(row["epoch"]) for row in csv.DictReader((tmp_path / "log.csv").read_text().split())] == history.epoch
    expected = history.model.predict_on_batch(X)
    for path in (tmp_path / "best.keras", ps.out / "model.keras"):
        np.testing.assert_allclose(keras.saving.load_model(path).predict_on_batch(X), expected, atol=1e-6)
    with PredictClient(ps.spec) as client:
        np.testing.assert_allclose(client.predict(X).outputs, expected, atol=1e-5)


def test_callback_may_steer_and_stop_at_any_batch(ps):
    class Steering(callbacks.Callback):
        steps = 0

        def on_train_batch_begin(self, batch, logs=None):
            self.steps += 1
            self.model.optimizer.learning_rate = 0.01 * self.steps
            self.model.stop_training = self.steps == 12

    assert_same(ps, lambda fit: fit(classifier("sgd"), X, Y, 8, 5, callbacks=[Steering()]))


class TwoHeads(keras.Model):
    """Unbuilt, and with a `fit` of its own."""

    def __init__(self):
        super().__init__()
        self.heads = {"kind": layers.Dense(3), "size": layers.Dense(1)}

    def call(self, inputs):
        return {name: head(inputs["a"] + inputs["b"]) for name, head in self.heads.items()}

    def fit(self, x, *arguments, **keywords):
        return super().fit({"a": x, "b": x**2}, *arguments, **keywords)


@pytest.mark.slow
def test_subclassed_model_with_its_own_fit_several_outputs_and_sample_weights(ps):
    def train(fit):
        kinds = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        (model := TwoHeads()).compile("rmsprop", {"kind": kinds, "size": "mse"}, metrics={"size": "mae"})
        return fit(model, X, {"kind": Y, "size": X[:, 2]}, 16, 2, sample_weight=np.abs(X[:, 3]))

    assert type(assert_same(ps, train).model) is TwoHeads


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = (keras.Sequential([keras.Input((6,)), layers.Dense(size)]) for size in (6, 1))
        self.for_maker, self.for_judge = keras.optimizers.Adagrad(0.1), keras.optimizers.Nadam(0.01)
        self.seeds, self.gap = keras.random.SeedGenerator(), keras.metrics.Mean("gap")

    def train_step(self, real):
        for model, optimizer, sign in ((self.judge, self.for_judge, 1), (self.maker, self.for_maker, -1)):
            with tf.GradientTape() as tape:
                fake = self.maker(keras.random.normal(tf.shape(real), seed=self.seeds))
                gap = sign * tf.reduce_mean(tf.tanh(self.judge(fake)) - tf.tanh(self.judge(real)))
            optimizer.apply(tape.gradient(gap, model.trainable_weights), model.trainable_weights)
        self.gap.update_state(gap)
        return {"gap": self.gap.result()}


@pytest.mark.slow
def test_gan_with_two_optimizers(ps):
    def train(fit):
        (model := Adversaries()).compile()
        return fit(model, X, batch_size=16, epochs=2)

    assert_same(ps, train)


@pytest.mark.slow
def test_call_that_raised_leaves_the_next_one_a_fresh_start(ps):
    with pytest.raises(ZeroDivisionError):
        fit(classifier(), X, Y, callbacks=[callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)], cluster=ps.spec)
    assert_same(ps, lambda fit: fit(classifier(), X, Y))


def test_store_with_other_weights_is_left_alone(daemons):
    with Client((store := daemons.plain_store()).address) as client:
        client.initialize({"w": np.ones(2)})
        with pytest.raises(PSError, match="holds another job's weights"):
            fit(classifier(), X, Y, cluster=store.address)
        fits._workers.popitem()[1].close()
        assert client.download()["w"].tolist() == [1, 1]


def test_arrays_that_the_ps_has_do_not_travel_again_and_its_files_are_whole(ps):
    base = layers.Embedding(40_000, 64, trainable=False)  # more than fits in one piece
    model = keras.Sequential([keras.Input((6,)), base, layers.Flatten(), layers.Dense(200), layers.Dense(1)])
    model.compile("adam", "mse")
    sent, trained_bytes = [], model.layers[2].kernel.numpy().nbytes
    for _ in range(2):
        fit(model, np.abs(1000 * X).astype(int), Y, 70, verbose=0, cluster=ps.spec)
        sent.append(fits.latest_worker().session.main.call("get_global_status").totals.bytes_up)
    assert sent[1] - sent[0] < 4 * trained_bytes  # a delta and two slots, and neither the weights nor the files' arrays
    for name in ("untrained.keras", "model.keras"):
        assert zipfile.ZipFile(ps.out / name).testzip() is None
    saved = keras.saving.load_model(ps.out / "model.keras")
    for ours, theirs in zip(*([*each.weights, *each.optimizer.variables] for each in (model, saved)), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.slow
def test_another_copys_slots_do_not_replace_those_that_a_callback_has_set_meanwhile(ps):
    other, held = Session(Target.of(ps.spec, 10), idl.Codec.RAW), []

    class Resetting(callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            self.model.optimizer.variables[2].assign(self.model.optimizer.variables[2] + 1)

    def overlap(epoch, _):
        if not epoch:
            other.main.run(lambda connection: slots.append(connection, other, [np.zeros(7, np.uint8)]))

    def finish(batch, logs):
        if len(model.history.epoch) == 1 and not held:
            other.main.call("put_attachment", session=other.id, name=OPTIMIZER)
            held.append(len(slots.fetch(other, name=OPTIMIZER)))

    hooks = callbacks.LambdaCallback(on_epoch_end=overlap, on_train_batch_end=finish)
    fit(model := classifier(), X, Y, epochs=2, verbose=0, callbacks=[Resetting(), hooks], cluster=ps.spec)
    other.close()
    assert held[0] > 7


@pytest.mark.parametrize("data", [lambda: (X, Y, 16), lambda: (dataset().batch(16).map(lambda x, y: (2 * x, y)),)])
def test_short_last_batch_needs_no_trace_of_its_own(ps, data):
    class Traced(keras.Sequential):
        def train_step(self, batch):
            sizes.append(batch[0].shape[0])
            return super().train_step(batch)

    model, sizes = Traced([keras.Input((6,)), layers.Dense(1)]), []
    model.compile("sgd", "mse")
    fit(model, *data(), verbose=0, cluster=ps.spec)
    assert set(sizes) == {None}
