"""Keras's optimizers in NumPy, one cache-sized block at a time.

A rule overwrites the gradient with the change to the weights, and updates its slots in place.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from psserver.tensors.layout import Array

_BLOCK = 1 << 16


@dataclass(frozen=True)
class Optimizer:
    name: str = "sgd"
    learning_rate: float = 0.01
    momentum: float = 0.0  # Adam's beta1
    nesterov: bool = False
    beta2: float = 0.999  # RMSprop's rho
    epsilon: float = 1e-7
    weight_decay: float = 0.0
    initial_accumulator: float = 0.1
    l1: float = 0.0
    l2: float = 0.0
    # Senders clip, since only they see a gradient before it is cut up and compressed.
    clip_value: float | None = None
    clip_norm: float | None = None
    clip_each_norm: float | None = None

    @property
    def has_momentum(self) -> bool:
        return self.name not in ("sgd", "adagrad", "ftrl")

    @property
    def clips(self) -> bool:
        return bool(self.clip_value or self.clip_norm or self.clip_each_norm)

    def new_slots(self, weights: Array) -> list[Array]:
        first = self.initial_accumulator if self.name in ("adagrad", "ftrl") else 0
        return [np.full(weights.size, fill, weights.dtype) for fill in (first, 0)[: RULES[self.name].slots]]

    def clipped(self, gradients: Mapping[int, Array]) -> Mapping[int, Array]:
        """As Keras clips. NaN and Inf are left for the ps to refuse."""
        norms = {p: math.sqrt(np.vdot(g, g)) for p, g in gradients.items()}
        if not math.isfinite(sum(norms.values())):
            norms = {p: float(np.linalg.norm(g.astype(np.float64))) for p, g in gradients.items()}
        if not math.isfinite(whole := math.hypot(*norms.values())):
            return gradients
        if self.clip_value:
            return {p: np.asarray(np.clip(g, -self.clip_value, self.clip_value)) for p, g in gradients.items()}
        limit = self.clip_norm or self.clip_each_norm or math.inf
        return {
            p: np.asarray(g * (limit / max(limit, whole if self.clip_norm else norms[p]))) for p, g in gradients.items()
        }

    def step(self, weights: Array, gradient: Array, slots: Sequence[Array], rate: float, count: int) -> None:
        """Overwrite `gradient` with the new weights. `count` is 1 at a tensor's first step."""
        rule = RULES[self.name].apply
        weights, gradient = weights.reshape(-1), gradient.reshape(-1)
        scratch = np.empty(min(_BLOCK, len(weights)), weights.dtype)
        for start in range(0, len(weights), _BLOCK):
            block = slice(start, start + _BLOCK)
            w, g = weights[block], gradient[block]
            rule(self, w, g, [slot[block] for slot in slots], scratch[: len(g)], rate, count)
            if self.weight_decay:
                g -= np.multiply(w, self.weight_decay * rate, out=scratch[: len(g)])
            g += w


def _sgd(_: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    g *= -rate


def _momentum(o: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    (m,) = slots
    g *= -rate
    _decay(m, o.momentum, count)
    m += g
    if o.nesterov:
        g += np.multiply(m, o.momentum, out=scratch)
    else:
        g[:] = m


def _adam(o: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    m, v = slots
    _track_squares(v, g, scratch, o.beta2, count)
    if o.momentum:
        g *= 1 - o.momentum
        _decay(m, o.momentum, count)
        m += g
    np.sqrt(v, out=scratch)
    scratch += o.epsilon
    # Keras folds both bias corrections into the rate.
    np.multiply(m if o.momentum else g, -rate * math.sqrt(1 - o.beta2**count) / (1 - o.momentum**count), out=g)
    g /= scratch


def _adagrad(o: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    (total,) = slots
    total += np.square(g, out=scratch)
    np.sqrt(np.add(total, o.epsilon, out=scratch), out=scratch)  # Keras has epsilon inside the root
    g *= -rate
    g /= scratch


def _rmsprop(o: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    m, v = slots
    _track_squares(v, g, scratch, o.beta2, count)
    g *= -rate
    g /= np.sqrt(np.add(v, o.epsilon, out=scratch), out=scratch)
    if o.momentum:
        _decay(m, o.momentum, count)
        m += g
        g[:] = m


def _ftrl(o: Optimizer, w: Array, g: Array, slots: list[Array], scratch: Array, rate: float, count: int) -> None:
    if rate < 1e-12:  # the rule divides by it
        g[:] = 0
        return
    total, linear = slots
    before = np.sqrt(total)
    total += np.square(g, out=scratch)
    root = np.sqrt(total, out=scratch)
    linear += g - (root - before) / rate * w
    g[:] = (np.clip(linear, -o.l1, o.l1) - linear) / np.maximum(root / rate + 2 * o.l2, 1e-30) - w


def _track_squares(mean: Array, g: Array, scratch: Array, factor: float, count: int) -> None:
    np.square(g, out=scratch)
    scratch *= 1 - factor
    _decay(mean, factor, count)
    mean += scratch


def _decay(slot: Array, factor: float, count: int) -> None:
    slot *= factor
    if count % 64 == 0:
        # The slot of a dead unit decays into denormals and sticks there, and those are slow on many CPUs.
        slot *= np.abs(slot) > 1e-30


class Rule(NamedTuple):
    apply: Callable[[Optimizer, Array, Array, list[Array], Array, float, int], None]
    slots: int


RULES = {
    "sgd": Rule(_sgd, 0),
    "momentum": Rule(_momentum, 1),
    "adam": Rule(_adam, 2),
    "adamw": Rule(_adam, 2),
    "adagrad": Rule(_adagrad, 1),
    "rmsprop": Rule(_rmsprop, 2),
    "ftrl": Rule(_ftrl, 2),
}
