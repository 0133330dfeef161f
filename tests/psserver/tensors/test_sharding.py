import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from psserver.tensors.layout import Layout, Tensor
from psserver.tensors.sharding import Sharding


@given(st.lists(st.integers(1, 6), max_size=3), st.booleans(), st.integers(1, 9), st.data())
def test_slices_are_even_and_join_to_the_whole(shape, table, count, data):
    table = table and bool(shape)
    sharding = Sharding(Layout([Tensor("t", tuple(shape), "float64", table=table)]), count)
    whole = np.arange(np.prod(shape, dtype=int), dtype="f8").reshape(shape)
    slices = [sharding.slice(0, whole, index) for index in range(count)]
    assert [values.shape for values in slices] == [layout[0].shape for layout in sharding.layouts]
    assert np.ptp([len(values) for values in slices]) <= 1
    np.testing.assert_array_equal(sharding.joined(0, slices), whole)
    if table:
        rows = {0: np.array(sorted(data.draw(st.sets(st.integers(0, shape[0] - 1)))), int)}
        taken = [values[sharding.rows(rows, index)[0]] for index, values in enumerate(slices)]
        np.testing.assert_array_equal(sharding.joined(0, taken, rows), whole[rows[0]])
