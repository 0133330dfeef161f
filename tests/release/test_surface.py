"""The surface of a release may grow, and may not shrink."""

from pathlib import Path

import pytest

from tests.release import surface

RELEASED = {line for path in Path(__file__).parent.glob("*/surface.txt") for line in path.read_text().splitlines()}
STATIC = {"flag": surface.flags, "python psserver": surface.python, "thrift": surface.thrift}


@pytest.mark.parametrize("kind", STATIC)
def test_released_names_remain(kind):
    released = {line for line in RELEASED if line.startswith(kind)}
    assert len(released) > 100
    assert sorted(released - set(STATIC[kind]())) == []


def test_released_routes_metrics_and_keys_remain(tmp_path):
    released = {line for line in RELEASED if not line.startswith(tuple(STATIC))}
    assert len(released) > 100
    assert sorted(released - set(surface.running(tmp_path))) == []
