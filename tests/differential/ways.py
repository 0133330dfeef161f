"""The three ways in which each script must give plain Python's figures."""

import tempfile
from pathlib import Path

import numpy as np
import pytest

from tests.differential import harness
from tests.differential.figures import assert_same

_expected = {}


def cases(scripts, way):
    """Marks those that are not of the core."""
    return [
        pytest.param(name, marks=[pytest.mark.differential] * (way not in each.core)) for name, each in scripts.items()
    ]


def expected(name):
    if name not in _expected:
        with tempfile.TemporaryDirectory() as folder:
            _expected[name] = harness.plain(name, Path(folder))
    assert _expected[name]
    return _expected[name]


def alone(name, folder, *, to_rounding):
    (figures,), _ = harness.copies(name, folder, 1)
    assert_same(figures, expected(name), to_rounding=to_rounding)


def shared(name, script, folder):
    if script.refusal:
        with pytest.raises(harness.Failed, match=script.refusal):
            harness.copies(name, folder, 3)
        return
    (chiefs, *others), steps = harness.copies(name, folder, 3)
    assert_same(chiefs, expected(name))
    assert np.count_nonzero(steps) > 1
    for figures in others:  # a script may go on from them
        common = [key for key in chiefs if not key.startswith("chief")]
        assert_same({key: figures[key] for key in common}, {key: chiefs[key] for key in common}, to_rounding=True)


def resumed(name, script, folder, count=2):
    count, durable = 1 if script.refusal else count, ["--durable"] * (sum(name.encode()) % 2)
    harness.copies(name, folder, count, killed_in=script.killed_in, ps_flags=durable)
    (figures, *_), _ = harness.copies(name, folder, count, ps_flags=durable)
    once = [key for key in figures if not key.startswith("chief's live")]  # as a callback has seen each epoch happen
    assert_same({key: figures[key] for key in once}, {key: expected(name)[key] for key in once})
