"""One run of a PyTorch loop's epochs in one copy. The plain loop, Lightning and Hugging Face are adapters over it.

Every copy runs the code between two epochs, on the same merged model. The chief's then counts: it opens the next
epoch with its weights and settings, and with the loop's state for a copy that has missed an epoch.
"""

import json
import logging
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import idl
from psserver.client import randomness, signature
from psserver.client.epochs import DIVERGED, EpochDriver
from psserver.client.fits import ScriptWorker
from psserver.client.randomness import Generators
from psserver.client.signature import Verdict
from psserver.errors import Diverged, InputError, PSError
from psserver.store.attachments import OPTIMIZER
from psserver.tensors.layout import Array, Layout
from psserver.torch import loaders
from psserver.torch.identity import Identity
from psserver.torch.replica import TorchReplica
from psserver.torch.spans import Span
from psserver.torch.state import Adapter, LoopState
from psserver.torch.steps import Step, Steps
from psserver.torch.totals import Totals
from psserver.torch.values import Decoder, Encoder, is_number

log = logging.getLogger(__name__)


class Call:
    def __init__(
        self, worker: ScriptWorker, replica: TorchReplica, adapter: Adapter, epochs: range, data: Sequence[Any]
    ) -> None:
        """`data` has the loaders and sets by which an edit of the script is told."""
        self.worker, self.replica, self._epochs = worker, replica, epochs
        self._scores: dict[str, float] = {}
        self.has_ended = False
        self.epoch = epochs.start - 1  # that the loop is in
        self.batches = 0  # that all copies have made in the last epoch
        self.notes: list[dict[str, Any]] = []  # that the copies have left as they broke off the epoch, earliest first
        self._identity, self._loop = Identity(replica, epochs, data), LoopState(replica, adapter)
        self._steps, self._signature = Steps(worker, replica), self._identity.signature
        self._state: dict[str, Any] = {"seed": randomness.seed_from_states()}  # the chief's, as the epoch opened
        self._due: int | None = None  # the epoch that this copy, as the chief, is to open
        self._at_yield: tuple[Any, dict[str, Array]] = None, {}
        self._is_begun = self._is_compared = self._is_trained = self._is_shared = False
        self._driver: EpochDriver | None = None
        self._layout, self._merged = replica.layout(), list[Array]()
        self._reader: tuple[object, loaders.Reader] | None = None
        self._config = idl.FitConfig(
            script=Path(sys.argv[0]).name or "script",
            optimizer=", ".join(sorted({type(each).__name__ for each in replica.optimizers.all})),
            first_epoch=epochs.start,
            epochs=epochs.stop,
            batches=0,
            batch_size=1,
        )

    # Between epochs

    def epochs(self) -> Iterator[int]:
        """Gives each epoch that this copy has a part in. `end` must follow, also if the loop leaves early."""
        worker = self.worker
        worker.enter()
        while True:
            if self._due is not None:
                if self._due >= self._epochs.stop:
                    return
                self.epoch, self._at_yield = self._due, self._loop.encode()
            elif (status := worker.status()).is_chief and (status.phase == idl.Phase.NEW or not status.is_checked):
                self._settle_job(status)
                continue
            elif self._is_over(status):
                return
            elif not (self._is_compared and self._enter(status)):
                continue
            self._is_trained = False
            yield self.epoch
            if not self._is_trained:
                raise InputError(f"epoch {self.epoch} has no loop over job.batches; each epoch needs one")

    def _is_over(self, status: idl.FitStatus) -> bool:
        self._is_compared = self._is_compared or self.worker.check_copy(self._signature, status)
        return status.phase == idl.Phase.OVER and self._is_compared

    def _settle_job(self, status: idl.FitStatus) -> None:
        """Has this copy begin the call, unless the ps has it from an earlier launch and it is still this script's."""

        def can_extend() -> bool:
            ended = json.loads(self.worker.result(self.replica.read())[0])
            return not ended["cause"] and ended["epoch"] + 1 < self._epochs.stop

        verdict = (
            Verdict.ADOPT
            if self._is_compared and status.signature
            else self.worker.judge(self._signature, status, can_extend)
        )
        if verdict is Verdict.ADOPT:
            self.worker.adopt(self._signature, self._config)
        else:
            self._due = self._take_result()["epoch"] + 1 if verdict is Verdict.EXTEND else self._epochs.start
        self._is_compared, self._is_begun = True, verdict is not Verdict.ANEW

    def _enter(self, status: idl.FitStatus) -> bool:
        """Brings the loop to the start of the epoch that the ps is in. Returns whether this copy has a part in it."""
        if status.phase == idl.Phase.OPEN and self.worker.attend(status.epoch, idl.Attending.ENTER).is_present:
            epoch = status.epoch
        elif status.phase == idl.Phase.CLOSED and status.is_chief:
            epoch = status.epoch - 1
        else:
            return False
        self._state, self._is_begun = json.loads(bytes(status.state or b"")), True
        self._is_shared = self._state["is_shared"] or self.worker.is_shared
        self._use(Layout.of(status.layout or ()))
        if epoch != self.epoch + 1 or not self._steps.has_trained:
            self._loop.restore(self._loop.decode(self._state["loop"], self.worker.attachment))
        Generators().restore(Decoder().decode(self._state["generators"]))  # the loop may make its data anew
        self.epoch = epoch
        return True

    def _use(self, layout: Layout) -> EpochDriver:
        if self._driver is None or layout.difference(self._layout):
            if [tensor.shape for tensor in layout] != self.replica.shapes:
                raise InputError(f"the job in {self.worker.job.out} has weights of other shapes; use --restart")
            self.replica.follow(layout)
            self.worker.session.expect(layout)
            self._driver, self._layout = EpochDriver(self.worker, self.replica, self._steps), layout
            self._driver.is_new = not self._steps.has_trained and self._due is None
        return self._driver

    # The chief

    def _decide(self, attachments: Mapping[str, Array], batches: int | None, cause: str | None = None) -> idl.FitStatus:
        """Opens the epoch that is due, with so many batches, or ends the call. Returns where the ps then is."""
        worker, replica, driver, ends = self.worker, self.replica, self._driver, batches is None
        assert self._due is not None
        deadline = time.monotonic() + worker.job.progress_timeout
        while self._merged and worker.attend(self._due - 1, idl.Attending.AWAIT_OTHERS).others:
            if time.monotonic() > deadline:
                break
        replica.touch()
        decision = idl.Decision(
            epoch=self._due,
            ends=ends,
            state=json.dumps(self._state).encode(),
            scores=self._scores,
            keep=False,
            attachments=list(attachments),
            cause=cause,
            result_epoch=self._due if ends else None,
            batches=batches,
        )
        layout = self._layout if ends else replica.layout()
        is_new_run = not self._merged or bool(layout.difference(self._layout))
        while True:
            worker.attach(attachments)
            if (ends or is_new_run) and (slots := replica.slots()) is not None:
                worker.attach_slots(slots)
                decision.attachments = [*attachments, OPTIMIZER]
            elif driver is not None and driver.slots.is_due():
                driver.slots.send()
            if driver is not None and not is_new_run:
                driver.publish(self._merged, decision, with_view=ends and cause is not None)
            if ends:
                worker.store_model(idl.ModelFile.SAFETENSORS, *replica.saved())
                worker.report()
            if is_new_run or driver is None:
                worker.begin(self._signature, self._config, decision, layout, replica.read(), continues=self._is_begun)
                self._driver = None
            else:
                worker.decide(decision)
            status = worker.status()  # a ps that has started again may not have heard it
            if status.phase != idl.Phase.NEW and (status.phase, status.epoch) != (idl.Phase.CLOSED, self._due):
                break
        self._use(layout)
        self._scores, self._merged, self._due, self._is_begun = {}, [], None, True
        return status

    def end(self, cause: str | None = None) -> None:
        """Ends the call, as the chief. Any other copy waits for that, and takes the chief's result."""
        if self.has_ended:
            return
        self.has_ended = True
        self._close_reader()
        if self._due is None and not self._is_trained:
            self.worker.attend(self.epoch, idl.Attending.LEAVE)
        while self._due is None:
            if self._is_over(status := self.worker.status()):
                if status.is_chief and not self._steps.has_trained:
                    log.warning("call %d has been trained already; taking its result", self.worker.call.index + 1)
                self._take_result()
                return
            if status.is_chief:
                raise self.out_of_step()
            if status.phase == idl.Phase.OPEN:
                if self._state.get("own_data") and status.epoch > self.epoch:
                    raise InputError(
                        "this copy has left the loop, and the chief needs its data for another epoch; "
                        "with own_data=True, stop by a score that all copies have, or only `if job.is_chief`"
                    )
                if self.notes and self._steps.note is not None and status.epoch > self.epoch:
                    raise InputError(
                        "this copy has left the loop in mid-epoch, and the chief has gone on; "
                        "test the count with >=, and again after the loop over the batches"
                    )
                time.sleep(0.1)
        loop, attachments = self._loop.encode()
        self._state = {"loop": loop, "epoch": self._due - 1, "cause": cause, "seed": self._state["seed"]}
        self._state["generators"] = self._loop.generators
        if self._decide(attachments, None, cause).phase != idl.Phase.OVER:
            raise self.out_of_step()

    def _take_result(self) -> dict[str, Any]:
        """Leaves this copy as the chief was when the call ended."""
        replica, worker = self.replica, self.worker
        replica.touch()
        data, weights = worker.result(replica.read())
        has_own = self._state.get("own_data") and self.epoch == json.loads(data)["epoch"]  # scores of its own data
        self._state = json.loads(data)
        replica.write(weights)
        loop = self._loop.decode(self._state["loop"], worker.result_attachment)
        self._loop.restore(loop | {"adapter": {}} if has_own else loop)
        Generators().restore(self._loop.decode(self._state["generators"]))
        if not self._steps.has_trained and (slots := worker.result_attachment(OPTIMIZER)) is not None and len(slots):
            replica.load_slots(slots)
        return dict(self._state)

    # In an epoch

    def steps(self, span: Span, totals: Totals) -> Iterator[Step]:
        """Gives this copy's share of the epoch, and then merges."""
        if self._is_trained or self.has_ended:
            raise InputError(
                "job.batches gives one epoch's training batches, once in each of job.epochs; "
                "chain several loaders into one, and read validation data without it"
            )
        self._is_trained, self.notes = True, []
        self._steps.begin_epoch(totals)
        worker, replica, stop = self.worker, self.replica, self._stop_of(span)
        count = 0 if stop is None else math.ceil((stop - span.first) / span.group)
        if self._due is not None:
            self._open(span, count)
        else:
            if span.own_data != self._state["own_data"]:
                raise InputError("the copies differ in own_data; every copy needs the same")
            if not span.own_data:
                ours, theirs = (
                    {"training data": json.dumps(each)}
                    for each in (self._identity.sketch(span.loader), self._state["data"])
                )
                signature.check_copy(ours, theirs, worker.call.index)
            replica.optimizers.take_settings(self._loop.decode(self._state["settings"]))
        driver = self._use(self._layout)
        driver.own = worker.own_data(count, self._identity.sketch(span.loader)) if span.own_data else None
        reader, records = self._reader_for(span, driver), None
        with replica.epoch(is_shared=self._is_shared):
            while records is None:
                yield from self._steps.train(driver, self.epoch, reader, span, stop)
                if (is_last := self.epoch + 1 == self._epochs.stop) and worker.is_chief:
                    worker.send_slots_ahead(replica.slots())
                self._merged = driver.merged_weights(exactly=is_last)
                if not (attendance := worker.attend(self.epoch, idl.Attending.LEAVE)).is_present:
                    raise self.out_of_step()
                records = attendance.tallies
        self._merge(driver, [bytes(each) for each in records])

    def break_off(self, note: dict[str, Any]) -> None:
        """Has the present step be this copy's last, and the epoch end with those that the others have begun."""
        self._steps.break_off(note)

    def take_scores(self, scores: Mapping[str, Any]) -> None:
        """Has the page show scores on validation data."""
        self._scores = {name: float(value) for name, value in scores.items() if is_number(value)}

    @staticmethod
    def out_of_step() -> PSError:
        return PSError("the job is in another epoch, and this copy must start again to follow it", idl.ErrorCode.BUSY)

    def _stop_of(self, span: Span) -> int | None:
        if (stop := loaders.length_of(span.loader) if span.stop is None else span.stop) is None and span.own_data:
            if isinstance(span.loader, Iterator):
                raise InputError("with own_data=True, the loader needs a length, or must be one that can be read again")
            with Generators().seeded():
                return sum(1 for _ in span.loader)
        if stop == 0 and not span.own_data:
            raise InputError("the loader has no batches")
        return stop

    def _open(self, span: Span, count: int) -> None:
        worker, (loop, attachments) = self.worker, self._at_yield
        if self._state.get("own_data", span.own_data) != span.own_data:
            raise InputError("own_data differs from the last epoch's; end job.epochs, and begin it again")
        self._is_shared = worker.is_shared
        generators = Generators(randomness.of_process() | loaders.generators_of(span.loader))
        self._state = {
            "seed": self._state["seed"],
            "epoch": self.epoch,
            "loop": loop,
            "generators": self._loop.generators,
            "settings": Encoder().encode(self.replica.optimizers.settings()),
            "order": self._state.get("order")
            if span.first and "order" in self._state
            else Encoder().encode(generators.states()),
            "data": [] if span.own_data else self._identity.sketch(span.loader),
            "own_data": span.own_data,
            "is_shared": self._is_shared,
        }
        self._config.owners, self._config.batches = worker.owners() if span.own_data else 0, count
        self._config.batch_size = (getattr(span.loader, "batch_size", None) or 1) * span.group
        self._decide(attachments, count)

    def _reader_for(self, span: Span, driver: EpochDriver) -> loaders.Reader:
        """Gives the epoch's order, which is the same in every copy, and leaves this one its own random numbers."""
        seed, copy = self._state["seed"], self.worker.placed.number if self.worker.placed else self.worker.session.id
        if self._reader is None or not span.first or self._reader[0] != self._state["order"]:
            self._close_reader()
            generators = Generators(randomness.of_process() | loaders.generators_of(span.loader))
            generators.restore(Decoder().decode(self._state["order"]))
            if driver.own is not None and self._is_shared:
                generators.seed(seed, self.epoch, driver.own.owner)
            self._reader = self._state["order"], loaders.reader_of(span.loader, copy if self._is_shared else None)
        if self._is_shared:
            Generators().seed(seed, self.epoch, copy)
        return self._reader[1]

    def _close_reader(self) -> None:
        if self._reader is not None:
            self._reader[1].close()
        self._reader = None

    def _merge(self, driver: EpochDriver, tallies: list[bytes]) -> None:
        """Leaves the model, the schedulers and the loop's totals as one machine's epoch would have."""
        if any(each.startswith(DIVERGED) for each in tallies):
            raise Diverged(
                f"training diverged in epoch {self.epoch}: the weights are not finite; lower the learning rate"
            )
        if driver.is_new:
            driver.slots.catch_up()
            driver.is_new = False
        records = [self._loop.decode(json.loads(each)) for each in tallies]
        driver.load(self.worker.without_edits(self.epoch + 1, self._merged))
        self.batches, self.notes = self._steps.combine(records)
        if self._is_shared:  # so that what the script draws next is the same in every copy
            Generators().seed(self._state["seed"], self.epoch)
        self._due = self.epoch + 1 if self.worker.is_chief else None
