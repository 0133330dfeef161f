import pytest

from psserver import PSError
from psserver.store.expiring import ExpiringBuffer


def test_full_lockers_refuse_or_evict_the_oldest_and_time_empties_them():
    now = [0]
    lockers = ExpiringBuffer(20_000, 5, lambda: now[0])
    lockers.put("larger than all", 1, 50_000)
    with pytest.raises(PSError, match="max-in-flight"):
        lockers.put("a", 2, 1)
    for now[0], key in enumerate("abc"):
        lockers.put(key, key, 10_000, evict=True)
    now[0] = 6.5
    assert (lockers.expire(), lockers.take("a"), lockers.take("c"), lockers.take("c")) == (["b"], None, "c", None)
