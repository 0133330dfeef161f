import keras
import numpy as np
import pytest

from psserver import Client, PSError
from psserver.keras import ParameterServer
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
    assert (status.updates_applied, status.samples_applied) == (5, 18)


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
