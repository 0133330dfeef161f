"""One copy's steps in an epoch of a PyTorch loop, and their tally."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from psserver.client import sketch
from psserver.client.epochs import Counted, EpochDriver
from psserver.client.fits import ScriptWorker
from psserver.torch.loaders import END, Reader
from psserver.torch.replica import TorchReplica
from psserver.torch.spans import Span
from psserver.torch.totals import Totals
from psserver.torch.values import Decoder, Encoder

# What a stored tally may lack.
_UNCHANGED: dict[str, Any] = {"numbers": {}, "batches": 0, "bounds": {}, "freezing": {"frozen": {}, "trained": []}}


class Step(NamedTuple):
    position: int  # among the span's updates
    batches: list[Any]


class Steps:
    def __init__(self, worker: ScriptWorker, replica: TorchReplica) -> None:
        self._worker, self._replica = worker, replica
        self.has_trained, self._batches = False, 0
        self.note: dict[str, Any] | None = None  # that this copy has left as it broke off the epoch
        self._totals, self._samples, self._position, self._first_steps = Totals(dict), 0, 0, list[int]()

    def begin_epoch(self, totals: Totals) -> None:
        self._totals, self.note, self._batches = totals, None, 0

    def break_off(self, note: dict[str, Any]) -> None:
        self.note = note | {"at": self._position}

    def train(self, driver: EpochDriver, epoch: int, reader: Reader, span: Span, stop: int | None) -> Iterator[Step]:
        """Gives the steps that the copy is leased, until the epoch has none left. `stop` ends its batches."""
        stopwatch, replica, is_cut = self._worker.session.stopwatch, self._replica, False

        def batches_at(position: int) -> range:
            first = span.first + position * span.group
            return range(first, min(first + span.group, math.inf if stop is None else stop))  # type: ignore[arg-type]

        for position, _, progress, workers in driver.of_epoch(epoch):
            batches = []
            with stopwatch.measure("data"):
                for index in batches_at(position) if self.note is None else ():
                    held = (each for at in itertools.chain([position], driver.upcoming()) for each in batches_at(at))
                    if (batch := reader.at(index, (each for each in held if each > index))) is not END:
                        batches.append(batch)
            if batches:
                self._position = position if driver.own is None else progress
                if (shared := driver.take_shared()) is not None:
                    replica.hyperparameters.hear([Decoder().decode(json.loads(each)) for each in shared])
                replica.before_batch(self._position, progress, workers)
                self._batches = max(self._batches, self._position + 1)
                with stopwatch.measure("compute"):
                    yield Step(self._position, batches)
                replica.after_batch()
                self._totals.after_batch(self._position)
                self._samples += sum(map(_size_of, batches))
                driver.is_timed, self.has_trained = self.has_trained, True  # the first may have compiled
            else:  # its position is committed all the same, as the lease is whole
                driver.is_timed = False
            if not (is_cut or (batches and self.note is None)):
                self._worker.cut(epoch)
                is_cut = True

    def begin_stretch(self) -> None:
        self._totals.begin_stretch()
        self._samples, self._first_steps = 0, list(self._replica.schedules.steps)
        self._replica.hyperparameters.record = {}

    def take_tally(self) -> Counted:
        steps = [now - first for now, first in zip(self._replica.schedules.steps, self._first_steps, strict=True)]
        numbers = self._replica.hyperparameters.record
        record = {"totals": self._totals.record(), "steps": steps, "note": self.note, "batches": self._batches}
        samples, self._samples = self._samples, 0
        record |= {
            "numbers": numbers,
            "freezing": self._replica.freezing.record(),
            "bounds": self._replica.bounds.record,
        }
        return Counted(samples, _encoded(record), _encoded(numbers) if numbers else None)

    def combine(self, records: Sequence[dict[str, Any]]) -> tuple[int, list[dict[str, Any]]]:
        """Leaves the loop as all copies' tallies say. Returns the epoch's batches, and their notes, earliest first."""
        replica, places = self._replica, range(len(self._replica.schedules.all))
        records = [_UNCHANGED | record for record in records]
        steps = [sum(record["steps"][place] for record in records) for place in places]
        replica.end_epoch(steps, [record["numbers"] for record in records])
        replica.freezing.combine([(record["batches"], record["freezing"]) for record in records])
        replica.bounds.apply([record["bounds"] for record in records])
        self._totals.combine([record["totals"] for record in records])
        self.has_trained = True
        notes = sorted((record["note"] for record in records if record["note"]), key=lambda note: note["at"])
        return max((record["batches"] for record in records), default=0), notes


def _encoded(value: Any) -> bytes:
    return json.dumps(Encoder().encode(value)).encode()


def _size_of(batch: Any) -> int:
    return next((len(part) for part in sketch.leaves(batch) if getattr(part, "ndim", 0)), 1)
