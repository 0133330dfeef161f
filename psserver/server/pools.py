"""Runs heavy work off the hub. Each kind of work has its own pool, so none queues behind another."""

from collections.abc import Callable
from typing import TypeVar

from gevent.threadpool import ThreadPool

T = TypeVar("T")


class Pool:
    def __init__(self, threads: int) -> None:
        self._threads = ThreadPool(threads)

    def run(self, work: Callable[[], T], *, inline: bool = False) -> T:
        """Small work is cheaper `inline` than handed over."""
        if inline:
            return work()
        outcome: tuple[T] | Exception = self._threads.apply(_caught, (work,))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome[0]


def _caught(work: Callable[[], T]) -> tuple[T] | Exception:
    """gevent would print the traceback of an expected error."""
    try:
        return (work(),)
    except Exception as error:
        return error
