"""Every script gives plain Python's figures. It runs on the backend that KERAS_BACKEND names."""

import keras
import pytest

from tests.differential import ways
from tests.differential.scripts.all import SCRIPTS

OWN = {name: script for name, script in SCRIPTS.items() if keras.backend.backend() in script.backends}


@pytest.mark.parametrize("name", ways.cases(OWN, "alone"))
def test_alone(name, tmp_path):
    has_fits_order = tuple(map(int, keras.version().split(".")[:2])) >= (3, 16)
    ways.alone(name, tmp_path, to_rounding=OWN[name].repeats and has_fits_order)


@pytest.mark.parametrize("name", ways.cases(OWN, "shared"))
def test_three_unequal_copies(name, tmp_path):
    ways.shared(name, OWN[name], tmp_path)


@pytest.mark.parametrize("name", ways.cases(OWN, "resumed"))
def test_killed_and_resumed(name, tmp_path):
    ways.resumed(name, OWN[name], tmp_path)


def test_one_copy_resumes_with_what_a_batch_hook_had_set(tmp_path):
    name = "rate_that_drops_in_mid_epoch"
    ways.resumed(name, OWN[name], tmp_path, count=1)
