"""A costly batch is prepared beside the step before it."""

import itertools
import queue
import threading

import pytest

from psserver.errors import InputError
from worker.read_ahead import ReadAhead


def reader(seconds):
    """Gives a reader whose batches take so long, and a queue of who has read which."""
    reads, ticks = queue.Queue(), itertools.count(0, seconds)

    def read(start, stop):
        reads.put((start, threading.current_thread() is threading.main_thread()))
        if start == 99:
            raise InputError("a broken picture")
        return list(range(start, stop))

    return ReadAhead(read, lambda: next(ticks)), reads


def test_costly_batch_is_read_once_and_before_it_is_asked_for():
    ahead, reads = reader(0.01)
    assert ahead.batch((0, 2), (2, 4)) == [0, 1]
    assert [reads.get(timeout=30) for _ in range(2)] == [(0, True), (2, False)]
    assert ahead.batch((2, 4), None) == [2, 3]
    assert reads.empty()


def test_cheap_batch_is_read_when_it_is_asked_for():
    ahead, reads = reader(1e-5)
    assert [ahead.batch((0, 2), (2, 4)), ahead.batch((2, 4), None)] == [[0, 1], [2, 3]]
    assert list(reads.queue) == [(0, True), (2, True)]


def test_lease_that_is_lost_gives_way_and_an_error_comes_with_its_own_batch():
    ahead, _ = reader(0.01)
    ahead.batch((0, 2), (2, 4))
    assert ahead.batch((6, 7), (99, 100)) == [6]
    with pytest.raises(InputError, match="a broken picture"):
        ahead.batch((99, 100), None)
