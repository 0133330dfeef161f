"""The batches that a worker is leased, by their position in an epoch. It reads them beside the step."""

import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import keras

import idl
from psserver.config import script
from psserver.errors import PSError
from psserver.keras.fitting.sources import Source
from psserver.keras.fitting.streams import Stream

_AHEAD = 2  # batches for each thread
_KNOWN = 256  # of the batches to come, to a source with processes of its own


def batch_size_of(batch: Any) -> int:
    first = next(part for part in keras.tree.flatten(batch) if part is not None)
    return int(first.shape[0]) if len(first.shape) else 1


class Feed:
    """Its epochs count from the call's first."""

    def __init__(self, source: Source, make: Callable[[], Stream], restore: Callable[[], None] | None) -> None:
        """`restore` puts the data set back as the call found it, if that can be done."""
        self._source, self._make, self._restore, self._stream = source, make, restore, make()
        self._pool = ThreadPoolExecutor(source.threads or 1, "psserver-feed")
        self._reader = ThreadPoolExecutor(1, "psserver-stream")
        self._coming: dict[int, Future[Any]] = {}
        self._finished = -1

    @property
    def length(self) -> int:
        """The batches in the epoch, once one has been None."""
        return self._stream.length

    def peek(self) -> None:
        self._stream.peek()

    def reach(self, epoch: int) -> None:
        """Ends the epochs before this one, going back to the start if the ps has gone back to a checkpoint."""
        if epoch < self._stream.epoch or epoch <= self._finished:
            self._rewind()
        if self._stream.epoch < epoch:
            self.finish(epoch - 1)

    def _rewind(self) -> None:
        self._settle()
        is_stuck = self._source.is_one_shot or (self._source.has_state and self._restore is None)
        if is_stuck and script.placement() is not None:
            raise PSError("the ps has gone back, and this copy must start again to follow it", idl.ErrorCode.BUSY)
        if self._source.has_state and self._restore is not None:
            self._restore()
        self._stream, self._finished = self._make(), -1
        self._stream.epoch = -1

    def open(self, epoch: int) -> None:
        self._stream.open(epoch)
        self._stream.at(0)  # here, since a loader draws its order from the generator that the step uses too

    def finish(self, epoch: int, *, is_last: bool = False) -> None:
        self._settle()
        if epoch > self._finished:
            self._stream.open(epoch)
            self._stream.finish(is_whole=not is_last, reads=self._source.is_one_shot or not is_last)
            self._finished = epoch

    def batch(self, position: int, upcoming: Iterable[int]) -> Any:
        """Gives a batch, or None beyond the end of the data."""
        if position not in self._coming and self._stream.has_dropped(position) and not self._source.is_one_shot:
            epoch = self._stream.epoch
            self._rewind()
            self.open(epoch)
        if not self._source.threads:
            return self._read(position, upcoming)
        if position not in self._coming:
            self._coming[position] = self._submit(position)
        self.prefetch(upcoming)
        return self._coming.pop(position).result()

    def prefetch(self, upcoming: Iterable[int]) -> None:
        """Begins to read the first of these batches, if the source has threads for that."""
        for each in itertools.islice(upcoming, _AHEAD * self._source.threads):
            if each not in self._coming and not self._stream.has_dropped(each):
                self._coming[each] = self._submit(each)

    def _read(self, position: int, upcoming: Iterable[int]) -> Any:
        source, stream = self._source, self._stream
        if not source.reads_ahead:
            return source.read(stream, position, upcoming)
        wait(self._coming.values())
        later, ahead, self._coming = list(itertools.islice(upcoming, _KNOWN)), self._coming.get(position), {}
        batch = source.read(stream, position, later) if ahead is None else ahead.result()
        if later:
            self._coming[later[0]] = self._reader.submit(source.read, stream, later[0], later[1:])
        return batch

    def _submit(self, position: int) -> "Future[Any]":
        read, load = self._reader.submit(self._stream.at, position), self._source.load
        if load is None:
            return read
        return self._pool.submit(lambda: None if (key := read.result()) is None else load(key))

    def _settle(self) -> None:
        wait([future for future in self._coming.values() if not future.cancel()])
        self._coming.clear()
        self._reader.submit(bool).result()
        self._source.end_pass()

    def close(self) -> None:
        self._settle()
        self._source.close()
        self._pool.shutdown()
        self._reader.shutdown()
