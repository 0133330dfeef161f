import numpy as np
import pytest

from psserver.client import sketch


def test_sketch_is_the_one_that_stored_jobs_have():
    """A job that ffe16e8 wrote has these, and would take other values for other data."""
    floats, labels = sketch.of_columns((np.arange(30_000, dtype="f4").reshape(-1, 3) / 8192, np.arange(10_000) % 7))
    assert (floats[:2], labels) == (["baab5414c9ab4434", [10000, 3]], ["82dca348fa43e465"])
    assert floats[2:] == pytest.approx([366.20178, -8.76055, -190.81369, 566.58097])
