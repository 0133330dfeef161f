"""A loader's batches by their position in an epoch. A `DataLoader` over an indexed set reads only those asked for."""

import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import idl
from psserver.client import randomness, sketch
from psserver.client.randomness import Generators
from psserver.errors import PSError
from psserver.limits import MIB

END: Any = object()  # in place of a batch beyond the last

_SAMPLES = 16  # that copies compare
_LARGEST_COMPARED = 1024 * MIB


def is_indexed(loader: Any) -> bool:
    """Says whether a loader's batches can be read in any order. A subclass that iterates by itself may do more."""
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return False
    return not isinstance(loader.dataset, IterableDataset) and length_of(loader) is not None


def length_of(loader: Any) -> int | None:
    with contextlib.suppress(TypeError):
        return len(loader)
    return None


def generators_of(loader: Any) -> dict[str, Any]:
    """Lists those that a loader may draw its order from."""
    samplers = [loader, getattr(loader, "sampler", None), getattr(loader, "batch_sampler", None)]
    held = (
        each
        for owner in (*samplers, getattr(samplers[-1], "sampler", None))
        for each in getattr(owner, "__dict__", {}).values()
    )
    own = {id(each): each for each in held if randomness.is_generator(each)}
    return randomness.of_python() | {f"loader {place}": each for place, each in enumerate(own.values())}


class Reader(Protocol):
    def at(self, position: int, upcoming: Iterable[int]) -> Any:
        """Gives a batch, or `END`."""

    def close(self) -> None: ...


class _Batches(Dataset):  # type: ignore[misc]
    """Stands in for a loader's data set. Its keys are lists of indexes, or None while nothing is wanted."""

    def __init__(self, loader: Any) -> None:
        self.own, self._collate, self._is_batched = loader.dataset, loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, key: Any) -> Any:
        if key is None:
            return None
        if not self._is_batched:
            return self._collate(self.own[key])
        many = getattr(self.own, "__getitems__", None)
        return self._collate(many(key) if many else [self.own[index] for index in key])


def _as_it_is(batch: Any) -> Any:
    return batch


class _WorkerStart:
    def __init__(self, own: Callable[[int], None] | None) -> None:
        self._own = own

    def __call__(self, number: int) -> None:
        info = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", info.dataset.own)  # which the user's own code may look up
        if self._own is not None:
            self._own(number)


class _Processes:
    """A loader's processes, which read one batch of `wanted` for each that is taken from `batches`."""

    def __init__(self) -> None:
        self.wanted, self.asked = deque[tuple[int, Any]](), deque[int | None]()  # by position, the first with indexes
        self.batches: Iterator[Any] | None = None

    def _next_key(self) -> Any:
        position, key = self.wanted.popleft() if self.wanted else (None, None)
        self.asked.append(position)
        return key

    def start(self, own: Any, seed: int) -> Iterator[Any]:
        names = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor")
        options = {name: getattr(own, name) for name in names}
        options |= {"worker_init_fn": _WorkerStart(own.worker_init_fn), "collate_fn": _as_it_is}
        keys, generator = iter(self._next_key, END), torch.Generator().manual_seed(seed)
        loader: Iterable[Any] = DataLoader(_Batches(own), None, sampler=keys, generator=generator, **options)
        return iter(loader)


_persistent = weakref.WeakKeyDictionary[Any, _Processes]()  # by loader, between its epochs


class Leased:
    """Reads an epoch with the loader's own processes, as far ahead as this copy's leases go."""

    def __init__(self, loader: Any, keys: Callable[[int], Any], seed: int) -> None:
        """`keys` gives the indexes of the batch at a position, or None beyond the last."""
        self._loader, self._keys, self._seed = loader, keys, seed
        self._processes: _Processes | None = None

    def at(self, position: int, upcoming: Iterable[int]) -> Any:
        if self._keys(position) is None:
            return END
        own = self._processes = self._processes or _persistent.pop(self._loader, None) or _Processes()
        room = self._loader.num_workers * (self._loader.prefetch_factor or 0)
        wanted = (each for each in (position, *itertools.islice(upcoming, room)) if each not in own.asked)
        own.wanted = deque((each, self._keys(each)) for each in wanted)
        own.batches = own.start(self._loader, self._seed) if own.batches is None else own.batches
        while True:
            batch = next(own.batches)
            if own.asked.popleft() == position:
                return batch

    def close(self, *, keeps_processes: bool = False) -> None:
        own, self._processes = self._processes, None
        if own is not None and (keeps_processes or self._loader.persistent_workers):
            own.asked = deque([None] * len(own.asked))  # those positions were this epoch's
            _persistent[self._loader] = own
        elif own is not None:
            own.batches = None  # which ends them


def may_keep_processes(loader: Any) -> bool:
    """Says whether the user has no code that runs as a loader's epoch starts, so that new processes would be alike."""
    samplers = (loader.sampler, loader.batch_sampler or loader.sampler)
    is_stock = all(type(each).__module__ == torch.utils.data.Sampler.__module__ for each in samplers)
    return bool(loader.num_workers) and loader.worker_init_fn is None and is_stock


def end_processes(loader: Any) -> None:
    """Ends those that were kept without the loader's asking for it."""
    if not loader.persistent_workers and (own := _persistent.pop(loader, None)) is not None:
        own.batches = None


class _Listed:
    def __init__(self, batches: Sequence[Any]) -> None:
        self._batches = batches

    def at(self, position: int, upcoming: Iterable[int]) -> Any:
        return self._batches[position] if position < len(self._batches) else END

    def close(self) -> None:
        pass


class _Streamed:
    """Every copy reads all batches, with random generators that its steps do not move."""

    def __init__(self, loader: Iterable[Any], *, shared: bool) -> None:
        self._loader, self._generators = loader, Generators(generators_of(loader) if shared else {})
        self._first = self._states = self._generators.states()
        self._batches: Iterator[Any] | None = None
        self._read, self._last = 0, END

    def at(self, position: int, upcoming: Iterable[int]) -> Any:
        if position < self._read - 1:
            if isinstance(self._loader, Iterator):
                raise PSError("a generator cannot go back for a lost worker's batches; start again", idl.ErrorCode.BUSY)
            self._batches, self._read, self._states = None, 0, self._first
        own = self._generators.states()
        self._generators.restore(self._states)
        self._batches = iter(self._loader) if self._batches is None else self._batches
        while self._read <= position:
            self._last, self._read = next(self._batches, END), self._read + 1
        self._states = self._generators.states()
        self._generators.restore(own)
        return self._last

    def close(self) -> None:
        self._batches = None


def reader_of(loader: Any, copy: object) -> Reader:
    """Draws an epoch's order as iterating would. `copy` tells this one from the others, and is None if it is alone."""
    if not is_indexed(loader):
        return _Listed(loader) if isinstance(loader, Sequence) else _Streamed(loader, shared=copy is not None)
    seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
    order = list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    seed = seed if copy is None else randomness.derive(seed, copy)
    return Leased(loader, lambda position: order[position] if position < len(order) else None, seed)


def sketch_of(data: Any) -> list[sketch.Sketch]:
    """Sketches the arrays that a data set holds, and some of its samples. Reading a stream could move it."""
    data = data.dataset if isinstance(data, DataLoader) else data
    if isinstance(data, IterableDataset) or not (isinstance(data, Sized) and hasattr(data, "__getitem__")):
        return []
    places, sketches = sorted(set(np.linspace(0, len(data) - 1, min(len(data), _SAMPLES), dtype=int).tolist())), []
    for _ in range(2):
        try:
            with Generators().seeded():
                sketches.append(sketch.of_batches([len(data), *(data[place] for place in places)]))
        except (KeyError, TypeError):  # its keys are no numbers
            return []
    return [*sketch.repeatable(*sketches), *sketch.of_columns(list(_arrays_in(data)))]


def _arrays_in(owner: Any) -> Iterator[Any]:
    for name, value in sorted(getattr(owner, "__dict__", {}).items()):
        if name in ("targets", "labels", "indices") and isinstance(value, list) and value and isinstance(value[0], int):
            value = np.asarray(value)
        for each in value if isinstance(value, tuple | list) and len(value) <= _SAMPLES else [value]:
            if isinstance(each, Dataset):
                yield from _arrays_in(each)
            elif type(each) in (np.ndarray, torch.Tensor) and each.ndim and 0 < each.nbytes <= _LARGEST_COMPARED:
                yield from [each] * (each.dtype != object)
