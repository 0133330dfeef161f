"""Small scripts, as functions that return their figures. A figure is exact, or `near` within a margin.

A margin is about what another seed changes. A figure whose name begins with "chief" is compared only for the chief, and
one that begins with "chief's live" not after a crash, since it counts what happened in one process.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

BACKENDS = ("tensorflow", "jax", "torch")

_draws = np.random.RandomState(0)
X = _draws.randn(480, 4).astype("f")
SLOPES = np.array([[0.5], [1], [-1], [1.5]], "f")
Y = X @ SLOPES + 0.3 * _draws.randn(480, 1).astype("f")
LABELS = (Y[:, 0] > 0).astype("int32")


class Near(NamedTuple):
    value: np.ndarray
    margin: float


class Script(NamedTuple):
    run: Callable[[], dict]
    core: tuple = ()  # the ways in which `make test` runs it
    backends: tuple = BACKENDS
    repeats: bool = True  # one copy alone draws the random numbers that plain Python does
    killed_in: int = 2  # the epoch, counted over all calls
    refusal: str | None = None  # of several copies

    def source(self):
        return inspect.getsource(getattr(self.run, "func", self.run))


class Scripts(dict):
    def register(self, name=None, **options):
        def add(function):
            self[name or function.__name__] = Script(function, **options)
            return function

        return add


def assert_same(figures, expected, *, to_rounding=False):
    assert figures.keys() == expected.keys()
    for name, figure in expected.items():
        if isinstance(figure, Near):
            margin = 1e-3 * (0.1 + np.nanmax(np.abs(figure.value), initial=0)) if to_rounding else figure.margin
            np.testing.assert_allclose(figures[name].value, figure.value, 0, margin, err_msg=name)
        else:
            assert figures[name] == figure, name
