"""Every PyTorch script gives plain Python's figures."""

import pytest

from tests.differential import harness, ways
from tests.pytorch.scripts.all import SCRIPTS


@pytest.mark.parametrize("name", ways.cases(SCRIPTS, "alone"))
def test_alone(name, tmp_path):
    ways.alone(f"torch {name}", tmp_path, to_rounding=SCRIPTS[name].repeats)


@pytest.mark.parametrize("name", ways.cases(SCRIPTS, "shared"))
def test_three_unequal_copies(name, tmp_path):
    ways.shared(f"torch {name}", SCRIPTS[name], tmp_path)


@pytest.mark.parametrize("name", ways.cases(SCRIPTS, "resumed"))
def test_killed_and_resumed(name, tmp_path):
    ways.resumed(f"torch {name}", SCRIPTS[name], tmp_path)


@pytest.mark.differential
def test_pruned_weights_stay_at_zero_under_two_bits(tmp_path):
    figures, _ = harness.copies("torch pruned_between_two_epochs", tmp_path, 3, ps_flags=["--codec=int2"])
    assert [each["zeros"] for each in figures] == [[0, 0, 64, 64, 64]] * 3
