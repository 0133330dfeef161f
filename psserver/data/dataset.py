"""A job's samples, and the order in which every process agrees to visit them."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import xxhash

from psserver.errors import InputError
from psserver.layout import Array
from psserver.wire.buffers import bytes_of

_HELD_OUT = 0.2


@dataclass(frozen=True)
class Samples:
    x: Array  # as stored
    y: Array

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows: Array) -> "Samples":
        return Samples(self.x[rows], self.y[rows])


@dataclass(frozen=True)
class Dataset:
    """Labels are 0..n-1, in the sorted order of `classes`."""

    train: Samples
    test: Samples
    classes: tuple[str, ...]

    @classmethod
    def of(cls, name: str, train: Samples, test: Samples | None, seed: int) -> "Dataset":
        if len(train) < (2 if test is None else 1) or (test is not None and not len(test)):
            raise InputError(f"{name} has too few samples to train and test on")
        if test is not None and test.x.shape[1:] != train.x.shape[1:]:
            raise InputError(f"test samples have shape {test.x.shape[1:]}, but {name} has {train.x.shape[1:]}")
        labels = np.unique(train.y)
        if len(labels) < 2:
            raise InputError(f"every sample in {name} has the label {labels[0]}")
        if test is None:
            order, count = shuffled(len(train), seed, -1), math.ceil(_HELD_OUT * len(train))
            train, test = train.take(np.sort(order[count:])), train.take(np.sort(order[:count]))
        if len(unseen := np.setdiff1d(test.y, labels)):
            raise InputError(f"the test data has the label {unseen[0]}, which {name} lacks")
        train, test = (Samples(part.x, np.searchsorted(labels, part.y).astype(np.int32)) for part in (train, test))
        return cls(train, test, tuple(map(str, labels)))

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.train.x.shape[1:]

    @functools.cached_property
    def signature(self) -> str:
        """Equal where the training samples are, however they were stored."""
        digest = xxhash.xxh3_64(bytes_of(self.train.x))
        digest.update(bytes_of(self.train.y))
        return f"{len(self.train):,} samples of {self.input_shape}, checksum {digest.hexdigest()}"

    def leased(self, start: int, stop: int, seed: int) -> Samples:
        epoch, first = divmod(start, len(self.train))
        return self.train.take(shuffled(len(self.train), seed, epoch)[first : first + stop - start])


@functools.lru_cache(maxsize=2)
def shuffled(count: int, seed: int, epoch: int) -> Array:
    # NumPy promises that RandomState's stream never changes. Nodes and resumed jobs rely on that.
    return np.random.RandomState([seed, epoch + 1]).permutation(count)
