from hypothesis import given
from hypothesis import strategies as st

from psserver.client.epochs import interleaved


def test_owners_take_turns_by_the_shares_of_their_data():
    assert [interleaved(batch, 0, [2, 4]) for batch in range(2)] == [0, 3]
    assert [interleaved(batch, 1, [2, 4]) for batch in range(4)] == [1, 2, 4, 5]


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5))
def test_each_count_of_the_epoch_falls_to_one_owner(sizes):
    places = [interleaved(batch, owner, sizes) for owner, size in enumerate(sizes) for batch in range(size)]
    assert sorted(places) == list(range(sum(sizes)))
