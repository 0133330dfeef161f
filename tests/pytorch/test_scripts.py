"""Every PyTorch script gives plain Python's figures."""

import pytest

from tests.differential import ways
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
