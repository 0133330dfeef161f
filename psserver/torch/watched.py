"""The user's loop over one epoch's batches, whose totals and counters are to be those of all copies."""

import itertools
import math
from collections.abc import Mapping, Set
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from psserver.errors import InputError
from psserver.torch import frames, source, totals
from psserver.torch.recurrences import Recurrences
from psserver.torch.tensors import fingerprint, tensors_beside
from psserver.torch.totals import Total, Totals
from psserver.torch.values import is_number

_CHECKED_AT = 8  # batches, after which a module that join was not given shows whether it changes
_MOST_ENTRIES = 1 << 14  # of an array of sums, which goes with each round


class WatchedLoop:
    def __init__(self, frame: FrameType, loop: Any, model: Any, *, is_shared: bool) -> None:
        self._frame, self._body = frame, source.body_of(loop)
        values = frames.existing(self._frame, {*self._body.totals, *source.names_in(loop.body)})
        found = {
            text: Total(rule, partial(frames.read, frame, frames.compiled(text)), partial(frames.assign, frame, text))
            for text, rule in self._body.totals.items()
            if (isinstance(values.get(text), list) if rule == totals.APPEND else is_number(values.get(text)))
        }
        own = {each.data_ptr() for each in model.state_dict().values() if isinstance(each, torch.Tensor)}
        arrays = {name: each for name, each in values.items() if _is_loose_array(each, own)}
        whole = {text for text, rule in self._body.totals.items() if rule == totals.SUM} - self._body.counters.keys()
        for name in arrays.keys() & (whole | self._body.entry_sums):
            if name.isidentifier() and math.prod(arrays[name].shape) <= _MOST_ENTRIES:
                found[name] = totals.of_array(partial(frames.read, frame, name))
        for name, metric in values.items():
            found |= totals.of_metric(name, metric) if totals.is_metric(metric) else {}
        self.totals, self._found = Totals(lambda: found), found
        self.counters = {text: values[text] for text in self._body.counters if type(values.get(text)) is int}
        means = {text: values[text] for text in self._body.per_total if type(values.get(text)) is float}
        self._paced = {k: v for k, v in (self.counters | means).items() if k in found and k not in self._body.per_index}
        self._gains, self._batches = dict[str, Any].fromkeys(self._paced, 0), 0
        self._recurrences, self._expected = Recurrences(frame, loop), dict[str, Any]()
        self.attributes = {getattr(node, "attr", "") for node in source.stores_in(loop)}  # that it assigns
        self.rate_follows_index = self._body.rate_follows_index
        self._names = source.names_in(loop.body)
        self.schedulers = [each for each in values.values() if _is_own_scheduler(each)]
        self.stepped = list(frames.existing(self._frame, self._body.stepped).values())
        self._before: dict[str, Any] = {}
        self._others = {
            name: partial(_fingerprints, each, model)
            for name, each in values.items()
            if is_shared and isinstance(each, torch.nn.Module) and not totals.is_metric(each)
        }
        self._first = {name: look() for name, look in self._others.items()}
        if is_shared:
            self._refuse_sharing(values.keys(), arrays.keys())

    def _refuse_sharing(self, existing: Set[str], arrays: Set[str]) -> None:
        if wrapper := self._body.wrapper:
            raise InputError(
                f"{wrapper} around job.batches would count only this copy's batches; "
                f"put it inside, as in job.batches({wrapper}(...))"
            )
        if memories := sorted(self._body.memories & arrays):
            raise InputError(
                f"the loop keeps entries of {', '.join(memories)} for later batches, but each copy would have only "
                "those of its own; use one worker, or compute them between the epochs"
            )
        if states := sorted(self._body.carried_over & existing):
            raise InputError(
                f"the loop carries {', '.join(states)} from one batch to the next, but the copies take turns with "
                "the batches; use one worker, or longer windows with no state"
            )

    def holders(self) -> dict[str, Any]:
        """Lists the objects that the loop names, but for modules."""
        scope = {**self._frame.f_globals, **self._frame.f_locals}
        return {
            name: scope[name] for name in self._names & scope.keys() if not isinstance(scope[name], torch.nn.Module)
        }

    def limit(self, length: int | None) -> int | None:
        """Finds the number of batches after which the loop breaks, if it does so by a count."""
        body, frame = self._body, self._frame
        fixed = {text: gain for text in self.counters if (gain := body.counters[text]) is not None}
        exits = [each for each in body.exits if (body.counters.keys() & each.test.co_names) <= fixed.keys()]
        if body.exits_by_index:
            raise InputError(
                "the loop breaks by enumerate's index, which counts only this copy's batches; "
                "test it against fixed numbers alone, or use a counter as in `step += 1`"
            )
        first, scope = frames.read(frame, body.enumerated[1]) if body.enumerated else 0, dict(frame.f_locals)
        for position in itertools.islice(itertools.count(), length or 10**6) if exits else ():
            for each in exits:
                scope |= {
                    text: self.counters[text] + gain * position + each.counted.get(text, 0)
                    for text, gain in fixed.items()
                }
                scope |= {body.enumerated[0]: first + position} if body.enumerated else {}
                if eval(each.test, frame.f_globals, scope):
                    return max(1, position + (not (each.reads_index and each.is_first)))
        return None

    def before_batch(self, progress: int) -> None:
        """Gives the variables the job's values: exactly if they follow from the count, or by their mean gain."""
        exact = dict(self._recurrences.at(progress))
        self._put(self._recurrences.differing(exact))
        self._expected = dict(self._recurrences.at(progress + 1))
        for text, first in self._paced.items() if progress != self._batches else ():
            if text not in exact:
                gain = (own := float(self._gains[text])) / max(1, self._batches) * progress
                self._put({text: first + (int(gain + 1e-6) if own.is_integer() else gain)})
        self._before = {text: self._found[text].get() + 0 for text in self._paced}

    def _put(self, values: Mapping[str, Any]) -> None:
        for text, value in values.items():
            if text in self._found and self._found[text].rule == totals.SUM:
                self.totals.jump(text, value)
            else:
                frames.assign(self._frame, text, value)

    def after_batch(self) -> None:
        self._batches += 1
        self._recurrences.check(self._expected)
        for text, before in self._before.items():
            self._gains[text] += self._found[text].get() - before
        if self._batches == _CHECKED_AT:
            self._check_others()

    def _check_others(self) -> None:
        if changed := [name for name, look in self._others.items() if look() != self._first[name]]:
            raise InputError(
                f"the loop changes {', '.join(changed)}, which join was not given; pass a list of all such modules, "
                f"as in join([model, {changed[0]}], optimizer)"
            )

    def loss(self) -> float | None:
        """Gives the page the variable of that name."""
        loss: Any = self._frame.f_locals.get("loss")
        return float(loss.detach() if isinstance(loss, torch.Tensor) else loss) if is_number(loss) else None

    def note(self) -> dict[str, Any]:
        """Gives the counters and flags as the loop breaks."""
        return {"variables": frames.existing(self._frame, {*self.counters, *self._body.flags, *self._expected})}

    def end(self, batches: int, notes: list[dict[str, Any]]) -> None:
        """Leaves the variables as so many batches would have, or as the first copy that broke off had them."""
        self._check_others()
        values = {text: value for text, value in self._recurrences.at(batches).items() if text not in self._found}
        for text, value in (notes[0]["variables"] if notes else self._recurrences.differing(values)).items():
            frames.assign(self._frame, text, value)


def _is_own_scheduler(value: object) -> bool:
    """Says whether an object is the user's own, and sets the rate of an optimizer that it holds."""
    holds_one = frames.is_users(value) and any(isinstance(each, torch.optim.Optimizer) for each in vars(value).values())
    return holds_one and not isinstance(value, torch.nn.Module | torch.optim.lr_scheduler.LRScheduler)


def _is_loose_array(value: object, of_model: Set[int]) -> bool:
    """Says whether a value is an array that rounds do not carry."""
    if isinstance(value, torch.Tensor):
        return bool(value.ndim) and not value.requires_grad and value.data_ptr() not in of_model
    return isinstance(value, np.ndarray) and bool(value.ndim) and value.dtype.kind in "iuf"


def _fingerprints(module: Any, model: Any) -> list[int]:
    return list(map(fingerprint, tensors_beside(module, model).values()))
