"""The kinds of data that `fit` takes. Each gives a sample, a sketch, and a stream that is alike in every copy.

Arrays and a PyDataset are read by index, so only the indexes stream. Anything else streams whole.
"""

import itertools
import random
import types
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import keras
import numpy as np
from keras.src.trainers import data_adapters
from keras.src.trainers.data_adapters import array_slicing
from keras.src.trainers.data_adapters.array_data_adapter import can_convert_arrays
from keras.src.trainers.epoch_iterator import EpochIterator

from psserver.client import randomness, sketch
from psserver.client.randomness import Generators
from psserver.errors import InputError
from psserver.keras import backends, roles
from psserver.keras.fitting import graph
from psserver.keras.fitting.streams import Stream
from psserver.keras.fitting.watch import Watch

_COMPARED = 2  # batches
# Since then, Keras shuffles by the epoch's number. Before, only its NumPy iterator agrees in all copies.
_ORDER_IS_FIXED = tuple(map(int, keras.version().split(".")[:2])) >= (3, 16)

_opener = ThreadPoolExecutor(1, "psserver-opener")


class Source:
    sample: Any = None  # a batch to build the model with
    batches: int | None = None  # in a pass
    samples: int | None = None
    has_short_batch = False  # that every epoch is known to reach, beside whole ones
    load: Callable[[Any], Any] | None = None  # from an index's batch to the data's
    threads = 1  # that read beside the step
    reads_ahead = False  # one batch, on another thread, though it has no `threads`
    is_one_shot = False  # it cannot be read again from its start
    can_peek = True  # its first batch, and still begin with that one
    is_python_pipeline = False  # it reads a Python generator on threads of its own
    has_state = False  # that its own hooks change between epochs
    unsplit: str | None = None  # why every copy makes every batch

    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        """`options` are `fit`'s batch_size, steps_per_epoch, shuffle and class_weight."""
        self._model, self._x, self._options = model, data[0], options
        self._data = {"x": data[0], "y": data[1], "sample_weight": data[2]}
        self._order = {"steps_per_epoch": options["steps_per_epoch"], "shuffle": options["shuffle"]}
        reached = graph.walk({"data": data[0]}, {id(model)})
        self.own_generators = {str(path): each for path, each in reached if randomness.is_generator(each)}
        self._generators = Generators(randomness.of_python() | self.own_generators)
        self.sketch: list[sketch.Sketch] = []
        self.watch: Callable[[], Watch] | None = None  # begins to watch all that the data reaches

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        """Begins to read. A copy that `is_alone` keeps the order that `model.fit` would have."""
        raise NotImplementedError

    def read(self, stream: Stream, position: int, upcoming: Iterable[int]) -> Any:
        """Gives a batch on the step's own thread, for a source that has no `threads`."""
        return stream.at(position)

    def end_pass(self) -> None:
        """Lets go of what has read ahead."""

    def close(self) -> None:
        """Lets go of what it has kept from one pass to the next."""

    def count(self) -> int:
        """Counts the batches in a pass by reading them, where their number is not known."""
        if may_move(self._x) or self.is_one_shot:
            raise InputError("with own_data=True, a generator or an endless set needs steps_per_epoch, this copy's")
        with self._generators.seeded():
            return sum(1 for _ in self._x)

    def generators(self, of_model: dict[str, Any], *, to_differ: bool = False) -> Generators:
        """Lists all that training draws from, or those that must differ between copies. A stream's are alike in all."""
        named = randomness.of_process() | of_model | roles.named_generators(self._model)
        if self.load is not None or not to_differ:
            return Generators(named | self.own_generators)
        alike = randomness.of_python() if self.is_python_pipeline else {}
        return Generators({name: generator for name, generator in named.items() if name not in alike})

    def _compare(self, draw: Callable[[], list[Any]]) -> None:
        sketches = []
        for _ in range(2):
            with self._generators.seeded():
                sketches.append(sketch.of_batches(drawn := draw()))
        self.sample, self.sketch = drawn[0] if drawn else None, sketch.repeatable(*sketches)


class _Arrays(Source):
    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        super().__init__(model, data, options)
        adapter = data_adapters.get_data_adapter(**self._data, **options)
        columns = array_slicing.convert_to_sliceable(keras.tree.lists_to_tuples(adapter._inputs))
        self.samples, self.batches, self._size = adapter._num_samples, adapter.num_batches, adapter.batch_size
        self.load = lambda rows: keras.tree.map_structure(
            partial(backends.current().sliced, indices=_as_numpy(rows)), columns, none_is_leaf=False
        )
        self.sketch = sketch.of_columns(columns, adapter._num_samples)
        self.has_short_batch = bool(adapter.partial_batch_size and self.batches > 1 and not options["steps_per_epoch"])
        self.sample = self.load(np.arange(min(self._size, adapter._num_samples))) if self.samples else None

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        indexes = {"x": np.arange(self.samples or 0), "batch_size": self._size, **self._order}
        if _ORDER_IS_FIXED and is_alone:
            return Stream(backends.current().epoch_iterator(self._model, **indexes), of_indexes=True)
        stream = Stream(EpochIterator(**indexes), of_indexes=True)
        stream.start_each_pass_with(partial(_seeded_start, self._generators, seed))
        return stream


def _as_numpy(key: Any) -> Any:
    index = keras.tree.flatten(key)[0]
    return index if isinstance(index, np.ndarray) else keras.ops.convert_to_numpy(index)


def _seeded_start(generators: Generators, seed: int, own: Callable[[], Any], number: int) -> Iterator[Any]:
    with generators.seeded(seed, number):
        first = list(itertools.islice(batches := iter(own()), 1))
    yield from itertools.chain(first, batches)


def _seeded_reads(generators: Generators, seed: int, own: Callable[[], Any], number: int) -> Iterator[Any]:
    """Seeds each read, so that neither a step nor a callback can put two copies' streams out of step."""
    batches, of_python = _seeded_start(generators, seed, own, number), Generators(randomness.of_python())
    for position in itertools.count():
        of_python.seed(seed, number, position)
        if (batch := next(batches, None)) is None:
            return
        yield batch


class _Hooked(keras.utils.PyDataset):  # type: ignore[misc]
    """Stands in for a PyDataset. One that shuffles itself between epochs must do so alike in every copy."""

    def __init__(self, dataset: Any, seeded: Callable[[int], Any]) -> None:
        super().__init__()
        self._dataset, self._seeded, self._calls = dataset, seeded, itertools.count()

    @property
    def num_batches(self) -> int | None:
        count: int | None = self._dataset.num_batches
        return count

    def __getitem__(self, index: int) -> Any:
        return (np.array(index),)

    def on_epoch_begin(self) -> None:
        with self._seeded(next(self._calls)):
            self._dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        with self._seeded(next(self._calls)):
            self._dataset.on_epoch_end()


class _Indexed(Source):
    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        super().__init__(model, data, options)
        adapter, x = data_adapters.get_data_adapter(**self._data, **options), self._x
        self._read: Callable[[Any], Any] = lambda index: adapter._standardize_batch(x[int(index)])
        self.load, self.batches, self.threads = (
            lambda index: self._read(_as_numpy(index)),
            adapter.num_batches,
            max(1, x.workers),
        )
        hooks = ("on_epoch_begin", "on_epoch_end")
        self.has_state = any(getattr(type(x), hook) is not getattr(keras.utils.PyDataset, hook) for hook in hooks)
        if type(x).on_epoch_begin is not keras.utils.PyDataset.on_epoch_begin and keras.backend.backend() == "torch":
            with self._generators.seeded():
                x.on_epoch_begin()  # there, Keras calls it before it reads anything
        last = (1 if self.batches is None else self.batches) - 1
        self._compare(lambda: [self._read(index) for index in sorted({0, last // 2, last}) if last >= 0])
        if self.sketch and not any(self.sketch):  # it ignores the index, so each copy must read every batch
            self.load, self.threads, self.has_state = None, 0, True
            self.unsplit = "as __getitem__ gives another batch each time for the same index"

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        indexes = EpochIterator(_Hooked(self._x, partial(self._generators.seeded, seed, "hook")), **self._order)
        stream = Stream(indexes, of_indexes=self.load is not None)
        if not _ORDER_IS_FIXED:
            stream.start_each_pass_with(partial(_seeded_start, self._generators, seed))
        if self.load is None:
            stream.start_each_pass_with(lambda own, _: (self._read(index) for (index,) in own()))
        return stream


class _Pipeline(Source):
    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        from psserver.keras.fitting import pipelines

        super().__init__(model, data, options | {"shuffle": False})  # Keras ignores it for a stream, and warns
        self.batches = self._epochs(self._x).data_adapter.num_batches
        self.has_short_batch = not options["steps_per_epoch"] and pipelines.has_short_batch(self._x)
        self._reseeded: Callable[..., Any] = pipelines.reseeded
        self._first: Stream | None = None
        self._seed: int | None = None
        self._early: dict[int, Future[Iterator[Any]]] = {}  # a pass's heads, by its number
        self.is_python_pipeline = pipelines.has_generator(self._x)
        self.unsplit = "as it comes from a Python generator"
        remade: Callable[[], Any] = partial(pipelines.reseeded, self._x, to_compare=True)
        if not self.is_python_pipeline and remade() is not None:
            self._compare(lambda: list(self._iterator(remade().take(_COMPARED))))
            self._split: Any = pipelines.split(self._x)
            self.unsplit = self._split.cause
            # No callback can change such a head, so the next epoch's is begun once this one's buffer is nearly empty.
            is_early = self.batches and not options["steps_per_epoch"] and pipelines.is_constant(self._split.head)
            self._opens_next_at = 3 * (self.batches or 0) // 4 if is_early else None
            return
        self._first, self.is_one_shot, self.can_peek = Stream(self._epochs(self._x), of_indexes=False), True, False
        if self.is_python_pipeline:
            self._first.start_each_pass_with(self._seed_python)
        self._first.open(0)
        drawn = [batch for position in range(_COMPARED) if (batch := self._first.at(position)) is not None]
        self.sample = drawn[0] if drawn else None
        self.sketch = [] if pipelines.has_parallel_map(self._x) else sketch.of_batches(drawn)

    def _seed_python(self, own: Callable[[], Any], number: int) -> Any:
        if number and self._seed is not None:
            Generators(randomness.of_python()).seed(self._seed, number)
        return own()

    def _epochs(self, dataset: Any) -> Any:
        return backends.current().epoch_iterator(self._model, **self._data | {"x": dataset}, **self._options)

    def _iterator(self, dataset: Any) -> Any:
        return self._epochs(dataset)._get_iterator()

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        if self._first is not None:
            self._seed = None if is_alone else seed
            return self._first
        stream = Stream(self._epochs(self._x), of_indexes=False)
        if is_alone:
            return stream
        if (tail := self._split.tail) is None or self._options["class_weight"]:
            stream.start_each_pass_with(lambda _, number: self._iterator(self._reseeded(self._x, seed, number)))
        else:
            self._seed, self._early = seed, {}
            stream.start_each_pass_with(self._heads)
            self.load, self.threads = lambda group: _for_backend(tail(group)), self._split.threads
        return stream

    def _heads(self, _: object, number: int) -> Iterator[Any]:
        """Begins only when it is read, since Keras makes an iterator that it drops after each epoch."""
        early = self._early.pop(number, None)
        for count, head in enumerate(self._begun(number) if early is None else early.result()):
            if count == self._opens_next_at:
                self._early = {number + 2: _opener.submit(self._begun, number + 2)}
            yield head

    def _begun(self, number: int) -> Iterator[Any]:
        heads = iter(self._reseeded(self._split.head, self._seed, number))
        return itertools.chain(list(itertools.islice(heads, 1)), heads)  # the first fills a shuffle's buffer


def _for_backend(batch: Any) -> Any:
    """Converts a batch of another framework as Keras's adapters do."""
    batch = keras.tree.lists_to_tuples(batch)
    if type(next(iter(sketch.leaves(batch)))).__module__.startswith(keras.backend.backend()):
        return batch
    return keras.tree.map_structure(
        lambda part: np.asarray(getattr(part, "cpu", lambda: part)()) if hasattr(part, "device") else part, batch
    )


class _Loader(Source):
    """A DataLoader over an indexed set, which is leased through its batch sampler."""

    threads = 0  # it has processes of its own, and on PyTorch a read may draw from the step's generator

    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        from psserver.torch import loaders

        super().__init__(model, data, options | {"shuffle": False})
        self._whole, self._loaders = _Iterable(model, data, options), loaders
        self.batches, self.sample = self._whole.batches, keras.tree.lists_to_tuples(self._whole.sample)
        self.sketch = [*self._whole.sketch, *loaders.sketch_of(self._x)]
        self._generators = Generators(loaders.generators_of(self._x) | self.own_generators)
        self._leased: loaders.Leased | None = None
        self._is_alone = False
        self._forked: Watch | None = None  # since its processes got their copy of the data

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        self._is_alone, self.reads_ahead = is_alone, not is_alone and bool(self._x.num_workers)
        if is_alone:
            return self._whole.stream(seed, is_alone=True)

        def order(_: object, number: int) -> Iterator[Any]:
            with self._generators.seeded(seed, number):
                keys = list(self._x.batch_sampler or self._x.sampler)
            return (types.SimpleNamespace(key=key) for key in keys)

        stream = Stream(EpochIterator(**self._data, **self._options), of_indexes=True)
        stream.start_each_pass_with(order)
        return stream

    def read(self, stream: Stream, position: int, upcoming: Iterable[int]) -> Any:
        if self._is_alone:
            return stream.at(position)
        if self._leased is None:
            if self._forked is None or self._forked.changes():
                self.close()
                self._forked = self.watch() if self.watch and self._loaders.may_keep_processes(self._x) else None
            keys = lambda position: getattr(stream.at(position), "key", None)  # noqa: E731
            self._leased = self._loaders.Leased(self._x, keys, random.getrandbits(62))
        return None if (batch := self._leased.at(position, upcoming)) is self._loaders.END else _for_backend(batch)

    def end_pass(self) -> None:
        if self._leased is not None:
            # A fork costs as much as several steps, and each copy would pay for it in each epoch.
            self._leased.close(keeps_processes=self._forked is not None)
        self._leased = None

    def close(self) -> None:
        self._loaders.end_processes(self._x)


class _Iterable(Source):
    """A generator or a DataLoader. On PyTorch, the step draws from the generator that a read may draw from."""

    def __init__(self, model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> None:
        super().__init__(model, data, options | {"shuffle": False})
        self.is_one_shot, self.threads = isinstance(self._x, types.GeneratorType), keras.backend.backend() != "torch"
        self._first, self.unsplit = (
            self._epochs(),
            "as it has no index; a PyDataset or a DataLoader over an indexed set has",
        )
        self.batches = self._first.data_adapter.num_batches
        if self.is_one_shot:
            drawn = self._first.data_adapter._first_batches
            self.sample, self.sketch, self._generators = drawn[0], sketch.of_batches(drawn), Generators({})
        else:
            self._compare(lambda: list(itertools.islice(self._first._get_iterator(), _COMPARED)))

    def _epochs(self) -> Any:
        if keras.backend.backend() != "tensorflow":
            return backends.current().epoch_iterator(self._model, **self._data, **self._options)
        epochs = EpochIterator(**self._data, **self._options)  # TensorFlow's own would read ahead, on its own threads
        epochs._get_iterator = getattr(epochs.data_adapter, "generator", epochs._get_iterator)
        return epochs

    def stream(self, seed: int, *, is_alone: bool) -> Stream:
        stream = Stream(
            self._first if self.is_one_shot else self._epochs(), of_indexes=False, is_one_shot=self.is_one_shot
        )
        if not is_alone:
            stream.start_each_pass_with(partial(_seeded_reads, self._generators, seed))
        return stream


def source_of(model: Any, data: tuple[Any, Any, Any], options: dict[str, Any]) -> Source:
    if can_convert_arrays(data):
        return _Arrays(model, data, options)
    if isinstance(data[0], keras.utils.PyDataset):
        return _Indexed(model, data, options)
    if data_adapters.is_torch_dataloader(data[0]):
        from psserver.torch import loaders

        if loaders.is_indexed(data[0]):
            return _Loader(model, data, options)
    return (_Pipeline if data_adapters.is_tf_dataset(data[0]) else _Iterable)(model, data, options)


def may_move(x: Any) -> bool:
    """Says whether reading some data could change what is read of it next, or never end."""
    if data_adapters.is_tf_dataset(x):
        from psserver.keras.fitting import pipelines

        return pipelines.has_generator(x) or int(x.cardinality()) == -1
    return isinstance(x, Iterator) or getattr(x, "num_batches", 0) is None


def sketch_of_held_out(data: Any) -> list[sketch.Sketch]:
    """Sketches validation data if it is arrays. Reading any other kind could move it."""
    if data is None or not can_convert_arrays(data):
        return []
    return sketch.of_columns(array_slicing.convert_to_sliceable(data), len(keras.tree.flatten(data)[0]))
