"""A job's samples, and the order in which every process agrees to visit them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from psserver.data import labels
from psserver.data.form import Form, fits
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

    @classmethod
    def joined(cls, parts: "Mapping[Any, Samples]") -> "Samples":
        """The parts of one data set, by their files."""
        (first, like), *others = parts.items()
        for file, part in others:
            if part.x.shape[1:] != like.x.shape[1:]:
                raise InputError(f"{file} has samples of shape {part.x.shape[1:]}, but {first} has {like.x.shape[1:]}")
        if not others:
            return like
        return cls(np.concatenate([p.x for p in parts.values()]), np.concatenate([p.y for p in parts.values()]))

    def ready(self, name: str, form: Form, classes: tuple[str, ...]) -> "Samples":
        """Checked, in the training data's shape, and with labels as ranks."""
        if not fits(self.x.shape[1:], form.shape):
            raise InputError(f"{name} has samples of shape {self.x.shape[1:]}, expected {form.shape}")
        x = self.x.reshape(len(self), *form.shape)
        if x.dtype.kind == "f" and not (math.isfinite(x.min()) and math.isfinite(x.max())):
            row = np.isfinite(x).reshape(len(x), -1).all(axis=1).argmin()
            raise InputError(f"sample {row} of {name} holds NaN or Inf")
        return Samples(x, labels.ranks(self.y, classes))


@dataclass(frozen=True)
class Dataset:
    """Labels are 0..n-1, in the sorted order of `classes`."""

    train: Samples
    test: Samples
    classes: tuple[str, ...]
    form: Form = field(default=Form(()))

    @classmethod
    def of(cls, name: str, train: Samples, test: Samples | None, seed: int, form: Form) -> "Dataset":
        if len(train) < 2 or (test is not None and not len(test)):
            raise InputError(f"{name} has too few samples to train and test on")
        classes = labels.classes_of(name, train.y)
        train = train.ready(name, form, classes)
        if test is not None:
            return cls(train, test.ready("the test data", form, classes), classes, form)
        order, count = shuffled(len(train), seed, -1), math.ceil(_HELD_OUT * len(train))
        return cls(train.take(np.sort(order[count:])), train.take(np.sort(order[:count])), classes, form)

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
