"""Shares an epoch's validation among the copies. Wherever that could change a score, the chief does it alone."""

import functools
import time
from typing import Any

import keras
import xxhash

import idl
from psserver.client.fits import ScriptWorker
from psserver.keras import definition
from psserver.keras.fitting import graph, hooks, tallies
from psserver.keras.fitting.arguments import Arguments
from psserver.keras.fitting.changes import Changes
from psserver.keras.fitting.feeds import Feed
from psserver.keras.fitting.sources import Source
from psserver.keras.fitting.tallies import Tally
from psserver.keras.fitting.trainer import Trainer
from psserver.keras.step import score_batch, with_attributes
from psserver.tensors import buffers

_CLAIM_SECONDS, _PATIENCE_SECONDS = 0.25, 0.05  # the most work in one range; what one may be late by
_TEST_HOOKS = ("on_test_begin", "on_test_batch_begin", "on_test_batch_end", "on_test_end")


class Validation:
    def __init__(self, worker: ScriptWorker, trainer: Trainer, arguments: Arguments, changes: Changes) -> None:
        self._worker, self._trainer, self._arguments, self._changes = worker, trainer, arguments, changes
        self._model, self.is_shared = trainer.model, False  # in the epoch that the chief is ending
        self._feed: Feed | None = None
        self._traced: Any = None
        self._batch_seconds = 1.0

    @functools.cached_property
    def _source(self) -> Source | None:
        return self._arguments.held_out_source()

    @functools.cached_property
    def _is_hooked(self) -> bool:
        """Whether the user's own code takes part in a validation, or could change its data."""
        # Its own `test_step` could collect in Python, or update a metric whose rule no training step shows.
        is_open_ended = self._trainer.is_eager or bool(tallies.users_variables(self._model))
        changes, parts = self._changes, set(map(id, keras.tree.flatten(self._arguments.held_out)))
        reached = (owner for _, owner in changes.reached(changes.roots.keys() - {"model", "data"}))
        return (
            any(hooks.has_own(callback, _TEST_HOOKS) for callback in self._arguments.callbacks)
            or any(id(each) in parts - {id(None)} for owner in reached for each in graph.members(owner).values())
            or (is_open_ended and definition.overrides(self._model, "test_step"))
            or any(definition.overrides(self._model, name) for name in ("evaluate", "test_on_batch"))
        )

    def can_share(self, epoch: int) -> bool:
        """Decides for the chief, as it opens an epoch."""
        if not self._arguments.validates(epoch) or self._is_hooked or self._source is None:
            return False
        return (self._source.batches or 0) >= 2 * self._worker.copies and tallies.are_exact(
            self._trainer.metric_rules()
        )

    def prepare(self, seed: int) -> bool:
        """Opens the data and traces the step, before anyone waits for it. Returns whether this copy can take part."""
        if self._arguments.held_out is None or (source := self._source) is None:
            return False
        self._feed = self._feed or Feed(source, lambda: source.stream(seed, is_alone=False), None)
        self._model.make_test_function()
        if self._traced is not self._model.test_function:
            self._traced = self._model.test_function
            self._test(source.sample)
        return True

    def _test(self, batch: Any) -> Any:
        with with_attributes(self._model, {"reset_metrics": lambda: None}):  # so that they add up, as in `evaluate`
            return score_batch(self._model, batch)

    def help(self, epoch: int) -> list[bytes] | None:
        """Scores batches until none is left. The chief gets all copies' records, unless the ps has lost them."""
        feed, model, replica, source = self._feed, self._model, self._trainer.replica, self._source
        assert feed is not None and source is not None
        weights = [buffers.digest(replica.view(position)) for position in range(len(model.weights))]
        digest = xxhash.xxh3_64_hexdigest(
            repr((weights, source.sketch, sorted(self._changes.serials_of_model()))).encode()
        )
        scored = idl.Scored(digest=digest, batches=source.batches or 0, wanted=1, patience=0)
        self._size_claim(scored)
        feed.reach(epoch)
        feed.open(epoch)
        model.reset_metrics()
        first = tallies.values_of(model)
        start = first if any(values.any() for values in first) else []
        while not (scoring := self._worker.score(epoch, scored)).is_over:
            began, positions = time.monotonic(), range(scoring.start, scoring.stop)
            if positions:
                for position in positions:
                    logs = self._test(feed.batch(position, range(position + 1, scoring.stop)))
                self._batch_seconds = (time.monotonic() - began) / len(positions)
                scored.start = scoring.start
                scored.record = Tally(
                    1, positions[-1], (), start, tallies.values_of(model), tallies.plain_logs(logs)
                ).encode()
                self._size_claim(scored)
        return None if scoring.records is None else list(map(bytes, scoring.records))

    def _size_claim(self, scored: idl.Scored) -> None:
        scored.wanted = int(_CLAIM_SECONDS / self._batch_seconds) + 1
        scored.patience = 2 * (_PATIENCE_SECONDS + self._batch_seconds)

    def score(self, epoch: int, callbacks: Any) -> dict[str, Any]:
        """Scores the model for the chief, if that is due after this epoch."""
        if not self._arguments.validates(epoch):
            return {}
        if self.is_shared:
            callbacks.on_test_begin()
            records = self.help(epoch)
            parts = [Tally.decode(record, self._model) for record in records or ()]
            logs = tallies.epoch_logs(self._model, parts, self._trainer.metric_rules())
            callbacks.on_test_end(logs)
            if records is not None:
                return logs
        return self._arguments.evaluate(callbacks)

    def close(self) -> None:
        if self._feed is not None:
            self._feed.close()
