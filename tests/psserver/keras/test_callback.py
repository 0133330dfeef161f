from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest

from psserver import Client, PSError
from psserver.keras import ParameterServer, callback
from tests import models
from tests.files import stripes

X, Y = stripes(70, 0)


def model(function=models.small):
    keras.utils.set_random_seed(0)
    return function((8, 8), 4)


@pytest.mark.parametrize(("function", "y"), [(models.small, Y), (models.assorted, np.eye(4)[Y])])
def test_one_copy_goes_where_plain_fit_goes_and_leaves_the_ps_there(ps, function, y):
    plain, shared = model(function), model(function)
    plain.fit(X, y, 8, 2, shuffle=False, verbose=0)
    shared.fit(X, y, 8, 2, shuffle=False, verbose=0, callbacks=[ParameterServer(ps.address)])
    with Client(ps.address) as client:
        held, status = client.download().values(), client.get_global_status()
    for ours, on_ps, expected in zip(shared.get_weights(), held, plain.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, on_ps)
        np.testing.assert_allclose(ours, expected, atol=2e-4)
    assert (status.updates_applied, status.samples_applied) == (5, 140)


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["topk", "int4", "bf16"])
def test_lossy_codec_leaves_the_copy_near_plain_fit_and_exactly_on_the_ps(ps, codec):
    plain, ours = model(), model()
    plain.fit(X, Y, 8, 12, shuffle=False, verbose=0)
    ours.fit(X, Y, 8, 12, shuffle=False, verbose=0, callbacks=[ParameterServer(ps.address, codec=codec)])
    np.testing.assert_array_equal(ours.get_weights()[0], held(ps)[0][0])
    assert ours.evaluate(X, Y, verbose=0) == pytest.approx(plain.evaluate(X, Y, verbose=0), rel=0.3)


def test_later_copy_starts_from_the_ps_and_another_model_is_refused(ps):
    first, second = model(), models.small((8, 8), 4)
    first.fit(X, Y, verbose=0, callbacks=[ParameterServer(ps.address)])
    second.fit(X, Y, epochs=0, verbose=0, callbacks=[ParameterServer(ps.address)])
    np.testing.assert_array_equal(second.get_weights()[0], first.get_weights()[0])
    with pytest.raises(PSError, match="another model"):
        models.small((8, 8), 5).fit(X, Y, verbose=0, callbacks=[ParameterServer(ps.address)])


def test_copy_that_waits_in_vain_for_the_others_says_so_and_leaves(ps):
    with pytest.raises(PSError, match="only 1 of 2 copies"):
        model().fit(X, Y, verbose=0, callbacks=[ParameterServer(ps.address, copies=2, timeout=0)])
    with Client(ps.address) as client:
        assert [worker["state"] for worker in client.get_global_status().workers if worker["device"]] == ["left"]


def train(model, ps, *others, epochs=1, x=X, **options):
    return model.fit(x, Y, 8, epochs, verbose=0, callbacks=[*others, ParameterServer(ps.address, **options)])


def held(ps):
    with Client(ps.address) as client:
        return list(client.download().values()), client.get_global_status()


def test_best_weights_are_restored_in_this_copy_and_roll_nothing_back(ps):
    ours, plain, best = model(), model(), []
    plain.fit(X, Y, 8, 3, shuffle=False, verbose=0)
    stop = keras.callbacks.EarlyStopping("loss", 99, 2, restore_best_weights=True)
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: best.append(ours.get_weights()[0]))
    ours.fit(X, Y, 8, 9, shuffle=False, verbose=0, callbacks=[stop, note, ParameterServer(ps.address)])
    np.testing.assert_array_equal(ours.get_weights()[0], best[0])
    np.testing.assert_allclose(held(ps)[0][0], plain.get_weights()[0], atol=2e-4)


def test_second_fit_goes_on_unless_other_layers_are_frozen(ps):
    train(ours := model(), ps)
    train(ours, ps)
    assert held(ps)[1].samples_applied == 140
    ours.layers[2].trainable = False
    with pytest.raises(PSError, match=r"other layers are frozen .* use psserver.keras.fit"):
        train(ours, ps)


def test_new_model_takes_no_earlier_experiments_weights_without_a_word(ps, caplog):
    train(model(), ps)
    with pytest.raises(PSError, match="trained for another model"):
        train(model(), ps)
    callback._last_trained.clear()  # as in a new process
    train(model(), ps)
    assert "weights that an earlier run left" in caplog.text


def test_copies_with_other_vocabularies_do_not_train_together(ps):
    def with_words(words):
        lookup = keras.layers.IntegerLookup(vocabulary=words)
        made = keras.Sequential([keras.Input((), dtype="int64"), lookup, keras.layers.Embedding(3, 1)])
        made.compile("sgd", "mse")
        return made

    train(with_words([1, 2]), ps, x=Y.astype(int))
    with pytest.raises(PSError, match="vocabularies differ"):
        train(with_words([2, 1]), ps, x=Y.astype(int), resume=True)


def pushing(ps, value):
    """Stands for another copy, which uploads at each batch."""

    def push(batch, logs):
        with Client(ps.address) as other:
            other.upload({"0:kernel": np.full_like(other.download()["0:kernel"], value)}, kind="delta")

    return keras.callbacks.LambdaCallback(on_train_batch_end=push)


def test_constraint_holds_whatever_others_add(ps):
    train(ours := model(models.constrained), ps, pushing(ps, -1))
    assert ours.get_weights()[0].min() == 0


def test_counter_that_the_steps_raise_is_kept(ps):
    train(ours := model(models.with_more_state), ps)
    assert [ours.layers[2].count.numpy(), held(ps)[0][0]] == [9, 9]


def test_ftrl_keeps_what_the_ps_held_and_what_others_add(ps):
    (ours := model()).compile(keras.optimizers.Ftrl(1e-7), ours.loss)
    train(ours, ps, epochs=0)
    with Client(ps.address) as other:
        other.upload({"0:kernel": np.ones((64, 16))}, kind="parameters")
    train(ours, ps, pushing(ps, 0.125))
    np.testing.assert_allclose(ours.get_weights()[0], 1 + 9 * 0.125, atol=1e-3)


def test_weights_that_are_no_longer_finite_stop_the_copy_and_leave_the_ps_sound(ps):
    with pytest.raises(PSError, match="training diverged"):
        train(model(), ps, x=X * np.nan)
    assert held(ps)[1].updates_applied == 0


def test_bounded_ps_refuses_a_stale_delta(daemons):
    ps = daemons.plain_store("--mode=bounded", "--max-staleness=2")
    train(model(), ps, pushing(ps, 0))
    status = held(ps)[1]
    assert (status.updates_refused > 0, status.max_staleness <= 2) == (True, True)


@pytest.mark.slow
def test_copies_go_on_after_the_ps_has_lost_their_uploads(daemons, caplog):
    ps = daemons.plain_store()
    first, second = model(), model()
    train(first, ps, epochs=0)
    ps.process.terminate()
    ps.wait()
    ps = daemons.again(ps)

    def crash(epoch, _):
        if epoch == 2:
            ps.kill()
            daemons.again(ps)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(train, second, ps, epochs=6, copies=2, timeout=30, resume=True)
        train(
            first, ps, keras.callbacks.LambdaCallback(on_epoch_end=crash), epochs=6, copies=2, timeout=30, resume=True
        )
        other.result()
    assert "going on without it" not in caplog.text
    np.testing.assert_array_equal(first.get_weights()[0], second.get_weights()[0])


@pytest.mark.slow
def test_level_copies_come_to_move_the_weights_by_the_sum_of_their_steps(ps):
    def climb(_):
        line = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        line.compile(keras.optimizers.SGD(0.25), "mae")  # each step adds the rate to the bias
        line.fit(np.zeros(40), np.full(40, 1e4), 1, verbose=0, callbacks=[ParameterServer(ps.address, copies=2)])
        return line.get_weights()[1].item()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(climb, range(2))) == pytest.approx([sum(2 - 0.5**n for n in range(1, 11))] * 2)
