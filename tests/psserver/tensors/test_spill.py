import resource

import numpy as np
import psutil
import pytest

from psserver.limits import MIB
from psserver.tensors import buffers, spill

DATA = np.random.default_rng(0).integers(256, size=20 * MIB, dtype=np.uint8)


def spilled(data):
    stream = spill.Spill()
    for start in range(0, len(data), 3 * MIB):
        stream.write(data[start : start + 3 * MIB])
    return stream.take()


@pytest.mark.parametrize("size", [0, 5, len(DATA)])
def test_bytes_come_back_with_the_same_digest(size):
    np.testing.assert_array_equal(taken := spilled(DATA[:size]), DATA[:size])
    assert spill.digest(taken) == buffers.digest(DATA[:size])


@pytest.mark.parametrize("room", [0, 4 * MIB, 13 * MIB])
def test_nothing_is_lost_when_the_disk_fills(room):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        taken = spilled(DATA)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(taken, DATA)


def test_blocks_leave_none_of_a_large_one_in_memory():
    taken = spilled(DATA)
    assert b"".join(map(bytes, spill.blocks(taken[1:]))) == DATA[1:].tobytes()
    mappings = [
        each for each in psutil.Process().memory_maps(grouped=False) if each.addr.startswith(f"{taken.ctypes.data:x}-")
    ]
    assert {each.rss for each in mappings} == {0}
