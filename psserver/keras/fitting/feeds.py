"""The data that `fit` is given, as batches by their position in an epoch. The order is Keras's own, in every copy.

Arrays and a PyDataset are read by index, so only the indexes stream. Anything else streams whole.
"""

import contextlib
import itertools
import random
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import keras
import numpy as np
import xxhash
from keras.src.trainers.data_adapters import array_slicing, get_data_adapter
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays
from keras.src.trainers.epoch_iterator import EpochIterator

from psserver.errors import InputError
from psserver.keras import backends
from psserver.limits import MIB

_KEPT_BYTES = 128 * MIB  # of a stream's latest batches, for the leases that a lost worker leaves
_AHEAD = 2  # batches for each thread
_ROWS_COMPARED = 64
# Since then, Keras shuffles by the epoch's number. Before, only its NumPy iterator agrees in all copies.
_ORDER_IS_FIXED = tuple(map(int, keras.version().split(".")[:2])) >= (3, 16)


def batch_size_of(batch: Any) -> int:
    first = next(part for part in keras.tree.flatten(batch) if part is not None)
    return int(first.shape[0]) if len(first.shape) else 1


class _Stream:
    """One of Keras's epoch iterators, read by position. One thread at a time."""

    def __init__(self, make: Callable[[], Any], first_epoch: int, *, cheap: bool) -> None:
        """What is not `cheap` is not read for the epochs that this copy has missed."""
        self._make, self._first_epoch, self._cheap = make, first_epoch, cheap
        self._rewind()

    def _rewind(self) -> None:
        self._epochs = self._make()
        self._epochs.reset()
        self.batches: int | None = self._epochs.num_batches
        self._epoch, self._read, self._room = self._first_epoch - 1, 0, 0
        self._steps: Iterator[Any] = iter(())
        self._kept = OrderedDict[int, Any]()

    def peek(self) -> None:
        """As `fit` does to build a model. It draws random numbers, without which later ones would not be `fit`'s."""
        next(iter(self._epochs._get_iterator()), None)

    def open(self, epoch: int) -> None:
        if epoch < self._epoch:  # the ps has gone back to a checkpoint
            self._rewind()
        while self._epoch < epoch:
            self.finish(reading=self._cheap or self._epoch + 1 == epoch)
            self._steps, self._epoch, self._read = self._epochs._enumerate_iterator(), self._epoch + 1, 0
            self._kept.clear()
        with _seeded(epoch) if self._cheap else contextlib.nullcontext():
            self.at(0)  # here, since a loader draws its order from the generator that the step uses too

    def finish(self, *, reading: bool) -> None:
        """With `steps_per_epoch`, the next epoch goes on where this one ends."""
        for _, _, source in self._steps if self.batches else ():
            if reading and self._epochs.steps_per_epoch:
                next(source, None)

    @property
    def length(self) -> int:
        """Once `at` has given None."""
        return self._read

    def at(self, position: int) -> Any:
        """None beyond the end. A batch that is too far back is replaced by the oldest that is kept."""
        while self._read <= position:
            _, _, source = next(self._steps, (0, 0, iter(())))
            if (batch := next(source, None)) is None:
                self._epochs._current_iterator, self._steps = None, iter(())  # as in Keras, the next epoch starts anew
                return None
            self._room = self._room or max(2, _KEPT_BYTES // _bytes_in(batch))
            self._kept[self._read], self._read = batch, self._read + 1
            if len(self._kept) > self._room and not self._cheap:
                self._kept.popitem(last=False)
        return self._kept[position] if position in self._kept else next(iter(self._kept.values()))


def _bytes_in(batch: Any) -> int:
    shapes = [getattr(part, "shape", ()) for part in keras.tree.flatten(batch)]
    return sum(1024 + 4 * int(np.prod([size or 1 for size in shape])) for shape in shapes)


class _Indexes(keras.utils.PyDataset):  # type: ignore[misc]
    """Stands in for a PyDataset. One that shuffles itself between epochs must do so alike in every copy."""

    def __init__(self, dataset: Any) -> None:
        super().__init__()
        self._dataset, self._calls = dataset, itertools.count()

    @property
    def num_batches(self) -> int | None:
        count: int | None = self._dataset.num_batches
        return count

    def __getitem__(self, index: int) -> Any:
        return (np.array(index),)

    def on_epoch_begin(self) -> None:
        with _seeded(next(self._calls)):
            self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        with _seeded(next(self._calls)):
            self._dataset.on_epoch_end()


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


class Feed:
    """Reads the batches that a worker holds beside its step."""

    def __init__(self, model: Any, first_epoch: int, x: Any, y: Any, sample_weight: Any, **options: Any) -> None:
        """`options` are `fit`'s batch_size, steps_per_epoch, shuffle and class_weight."""
        backend, threads, steps = backends.current(), 1, options["steps_per_epoch"]
        order = {"steps_per_epoch": steps, "shuffle": options["shuffle"]}
        self._load: Callable[[Any], Any] | None = None  # from an index's batch to the data's
        self.samples: int | None = None
        self.digest = ""  # of what can be known of the data without reading it through
        if can_convert_arrays((x, y, sample_weight)):
            adapter = get_data_adapter(x, y, sample_weight, **options)
            columns = array_slicing.convert_to_sliceable(keras.tree.lists_to_tuples(adapter._inputs))
            self.samples, self._load = adapter._num_samples, partial(_rows, columns)
            self.digest, indexes = _digest(columns, adapter._num_samples), np.arange(adapter._num_samples)
            iterator = partial(backend.epoch_iterator, model) if _ORDER_IS_FIXED else EpochIterator
            make = partial(iterator, x=indexes, batch_size=adapter.batch_size, **order)
        elif isinstance(x, keras.utils.PyDataset):
            adapter, threads = get_data_adapter(x, y, sample_weight, **options), max(1, x.workers)
            self._load = lambda index: adapter._standardize_batch(x[int(index)])
            make = partial(lambda: EpochIterator(_Indexes(x), **order))
        else:
            options["shuffle"] = False  # Keras ignores it for a stream, and warns
            make = partial(backend.epoch_iterator, model, x=x, y=y, sample_weight=sample_weight, **options)
        self._stream, self._epoch = _Stream(make, first_epoch, cheap=self._load is not None), first_epoch
        if _ORDER_IS_FIXED and keras.backend.backend() != "tensorflow" and any(model._get_unbuilt_components()[:3]):
            self._stream.peek()
        self._stream.open(first_epoch)
        self.batches = self._stream.batches
        self._pool, self._ahead = ThreadPoolExecutor(threads, "psserver-feed"), _AHEAD * threads
        self._coming: dict[int, Future[Any]] = {}
        if (first := self.batch(0, ())) is None:
            raise InputError("fit was given no data to train on")
        self.first, self._coming[0] = first, self._pool.submit(lambda: first)

    @property
    def length(self) -> int:
        """Of the epoch, once a batch has been None."""
        return self._stream.length

    def open(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._settle()
            self._stream.open(epoch)
            self._epoch = epoch

    def batch(self, position: int, upcoming: Iterable[int]) -> Any:
        """None beyond the end of the data."""
        for each in (position, *itertools.islice(upcoming, self._ahead)):
            if each not in self._coming:
                self._coming[each] = self._submit(each)
        return self._coming.pop(position).result()

    def _submit(self, position: int) -> "Future[Any]":
        if (load := self._load) is None:
            return self._pool.submit(self._stream.at, position)
        index = self._stream.at(position)
        return self._pool.submit(lambda: None if index is None else load(_as_numpy(keras.tree.flatten(index)[0])))

    def _settle(self) -> None:
        wait([future for future in self._coming.values() if not future.cancel()])
        self._coming.clear()

    def close(self) -> None:
        self._settle()
        self._stream.finish(reading=False)
        self._pool.shutdown()


def _as_numpy(index: Any) -> Any:
    return index if isinstance(index, np.ndarray) else keras.ops.convert_to_numpy(index)


def _rows(columns: Any, indexes: Any) -> Any:
    take = partial(backends.current().sliced, indices=indexes)
    return keras.tree.map_structure(take, columns, none_is_leaf=False)


def _digest(columns: Any, samples: int) -> str:
    """It tells another split or order of the rows. Floats count only by their rises, as CPUs round differently."""
    digest, rows = xxhash.xxh3_64(str(samples).encode()), np.linspace(0, samples - 1, _ROWS_COMPARED).astype(np.int64)
    for column in (each for each in keras.tree.flatten(columns) if each is not None):
        values = np.asarray(column.convert_to_numpy(column[rows]))
        if values.dtype.kind == "f":
            sums = np.nan_to_num(values).reshape(len(rows), -1).sum(axis=1, dtype=np.float64)
            values = np.diff(sums) > 1e-3 * np.ptp(sums)
        digest.update(repr(values.tolist()).encode() if values.dtype.kind == "O" else values.tobytes())
    return digest.hexdigest()
