"""`join` for a plain PyTorch loop."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from psserver.client import fits
from psserver.config import gpus
from psserver.config.spec import Source
from psserver.errors import InputError
from psserver.torch import frames, loaders, source
from psserver.torch.call import Call
from psserver.torch.hyperparameters import Reach
from psserver.torch.replica import TorchReplica
from psserver.torch.spans import Span
from psserver.torch.watched import WatchedLoop


def worker_for(cluster: Source | None, model: Any) -> fits.ScriptWorker:
    def device() -> str:
        place = next((each.device for each in model.parameters()), torch.device("cpu"))
        gpus.warn_if_unused(name := "cpu" if place.type == "cpu" else f"gpu:{place.index or 0}", "torch")
        return name

    return fits.worker_for(cluster, device)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


class _Iterable:
    """Only the `for` loop holds its generator, so a `break` closes that at once, also under a progress bar."""

    def __init__(self, make: Callable[[], Iterator[Any]], sized: Sized) -> None:
        self._make, self._sized = make, sized

    def __iter__(self) -> Iterator[Any]:
        return self._make()

    def __len__(self) -> int:
        return len(self._sized)

    def __getattr__(self, name: str) -> Any:
        """Stands in for the loader, whose `dataset` and `batch_size` a loop often reads."""
        return getattr(self._sized, name)


class SharedLoop:
    def __init__(self, model: Any, optimizer: Any, scheduler: Any, cluster: Source | None) -> None:
        models = _listed(model)
        if not models or not all(isinstance(each, torch.nn.Module) for each in models):
            raise InputError(f"join was given a {type(model).__name__}, expected a torch.nn.Module or a list of them")
        self._model = models[0] if len(models) == 1 else torch.nn.ModuleList(models)
        self._worker = worker_for(cluster, self._model)
        self._parts = self._model, _listed(optimizer), _listed(scheduler), self._worker.job.momentum
        TorchReplica(*self._parts)  # which refuses now what it cannot carry
        self._call: Call | None = None
        self._leave_batches: Callable[[], None] | None = None

    @property
    def is_chief(self) -> bool:
        return self._worker.is_chief

    def epochs(self, start: int, stop: int | None = None, /) -> Iterable[int]:
        epochs = range(start) if stop is None else range(start, stop)
        return _Iterable(partial(self._epochs, epochs), epochs) if epochs else epochs

    def batches(self, loader: Iterable[Any], *, own_data: bool = False) -> Iterable[Any]:
        return _Iterable(partial(self._batches, loader, own_data), loader)  # type: ignore[arg-type]

    def _epochs(self, epochs: range) -> Iterator[int]:
        head = (frame := frames.looping()).f_lasti
        named = source.names_in([_loop_of(frame, "job.epochs")])
        scope = {**frame.f_globals, **frame.f_locals}
        data = [scope[name] for name in sorted(scope) if isinstance(scope[name], DataLoader | Dataset)]
        variables = frames.Variables(frame, named, self._model)
        self._call = call = Call(self._worker, TorchReplica(*self._parts), variables, epochs, data)
        del scope, data
        try:
            for epoch in call.epochs():
                yield epoch
                self._finish_batches()
        except GeneratorExit:
            if frames.has_left_by_choice(frame, head):
                with _ending_the_script_on_error():
                    self._finish_batches()
                    call.end("the loop left early" if call.epoch + 1 < epochs.stop else None)
            raise
        finally:
            self._call = None
        call.end()

    def _finish_batches(self) -> None:
        """Ends an epoch whose batches were left by an exception that the script caught, or are still held."""
        if self._leave_batches is not None:
            self._leave_batches()

    def _batches(self, loader: Any, own_data: bool) -> Iterator[Any]:
        if (call := self._call) is None:
            raise InputError("job.batches belongs inside a loop over job.epochs")
        head, is_shared = (frame := frames.looping()).f_lasti, self._worker.is_shared
        loop = WatchedLoop(frame, _loop_of(frame, "job.batches"), self._model, is_shared=is_shared)
        call.replica.take_loss, call.replica.holders = loop.loss, loop.holders
        call.replica.reach = Reach(loop.schedulers, apart=loop.attributes, has_groups=not loop.rate_follows_index)
        call.replica.schedules.follows_job = bool(loop.counters or loop.schedulers) and not loop.rate_follows_index
        call.replica.schedules.expect_steps(loop.stepped)
        limit = loop.limit(loaders.length_of(loader)) if is_shared and not own_data else None
        steps = call.steps(Span(loader, stop=limit, own_data=own_data), loop.totals)

        def leave() -> None:
            self._leave_batches = None
            call.break_off(loop.note())
            next(steps, None)
            loop.end(call.batches, call.notes)

        self._leave_batches = leave
        try:
            for step in steps:
                loop.before_batch(step.position)
                yield step.batches[0]
                loop.after_batch()
        except GeneratorExit:
            if frames.has_left_by_choice(frame, head) and self._leave_batches is leave:
                with _ending_the_script_on_error():
                    leave()
            raise
        self._leave_batches = None
        loop.end(call.batches, call.notes)


def _loop_of(frame: FrameType, what: str) -> Any:
    if (loop := source.loop_at(frame.f_code, frame.f_lineno)) is None:
        raise InputError(f"{what} must be read by a `for` statement, in a file or a notebook's cell")
    return loop


@contextlib.contextmanager
def _ending_the_script_on_error() -> Iterator[None]:
    """Python ignores what a generator raises as a `break` closes it, and the script would go on with another model."""
    try:
        yield
    except BaseException as error:
        caller = frames.looping()

        def raise_it(*_: object) -> None:
            raise failure

        failure, caller.f_trace, caller.f_trace_opcodes = error, raise_it, True
        sys.settrace(lambda *_: None)
