"""Makes an ordinary `model.fit` a worker. It trains as ever, and every few batches its delta goes up."""

import contextlib
import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

import idl
from psserver.client import heartbeat
from psserver.client.channel import Channel, Target
from psserver.client.peer_rounds import PeerRounds
from psserver.client.peers import Peers
from psserver.client.session import Session
from psserver.config.description import Description
from psserver.config.spec import Address, Source
from psserver.errors import InputError
from psserver.keras import optimizers, roles
from psserver.keras.replica import KerasReplica
from psserver.keras.step import TrainingStep
from psserver.optim.carry import Rule
from psserver.tensors.layout import Array, Layout
from psserver.wire import codecs

log = logging.getLogger(__name__)

_last_trained: dict[Address, weakref.ref[Any]] = {}  # the model, of this process's, whose weights each ps holds


class _Replica(KerasReplica):
    """A model whose steps `model.fit` makes."""

    def __init__(self, model: Callable[[], Any]) -> None:
        """`model` reads the callback's property. On JAX, only that gives the variables their values back."""
        super().__init__(model(), TrainingStep(model(), optimizers.all_of(model())))
        self._take_back = model

    def view(self, position: int) -> Array:
        self._take_back()
        return super().view(position)

    def add(self, changes: Mapping[int, Array]) -> None:
        self._take_back()
        super().add(changes)
        self.prepare_step()

    def note_missed_training(self) -> None:
        """Has FTRL go on from the weights, which its first step would drop. It needs its slots for that."""
        if isinstance(own := optimizers.unwrapped(self.model.optimizer), keras.optimizers.Ftrl) and not own.built:
            self.model.optimizer.build(self.model.trainable_weights)
        self.ftrl.note_missed_training()

    def prepare_step(self) -> None:
        """Brings new weights within their constraints, and the optimizer to them."""
        roles.apply_constraints(self.model)
        self.ftrl.before_step(shared=True)

    def rules(self, positions: Sequence[int]) -> dict[int, Rule | None]:
        return {}  # a callback sees no batch to make a trial step on


class ParameterServer(keras.callbacks.Callback):  # type: ignore[misc]
    """`model.fit(x, y, callbacks=[ParameterServer("node1:9090")])`, against a `ps-daemon --model none`.

    The first copy's weights start the job, and each ends with the ps's. With `copies`, that many start
    together, keep pace and end together, which copies that have different kinds of data need.
    `resume` says that the weights of a ps that has trained before are wanted.
    """

    def __init__(
        self,
        spec: Source,
        *,
        copies: int | None = None,
        local_steps: int = 4,
        codec: str = "lossless",
        timeout: float = 300.0,
        token: str | None = None,
        tls_ca: str | None = None,
        resume: bool = False,
    ) -> None:
        super().__init__()
        for name, value in (("local_steps", local_steps), ("copies", 1 if copies is None else copies)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}, expected a whole number from 1")
        if codec not in codecs.BY_NAME:
            raise InputError(f"codec is {codec!r}, expected one of {', '.join(codecs.BY_NAME)}")
        self._target = Target.of(spec, timeout, token, tls_ca)
        self._copies, self._local_steps, self._codec = copies, local_steps, codecs.BY_NAME[codec]
        self._open, self._resume = contextlib.ExitStack(), resume

    def on_train_begin(self, logs: Any = None) -> None:
        self._open.close()  # of a fit that raised
        if not self.model.built:
            raise InputError("the model has no weights yet; give it an Input layer, or call build(), before fit")
        self._layout, self._vocabularies = roles.layout_of(self.model), roles.vocabularies(self.model)
        self._planned = math.ceil(self.params["epochs"] * (self.params["steps"] or 0) / self._local_steps)
        with contextlib.ExitStack() as stack:
            channel = stack.enter_context(contextlib.closing(Channel(self._target)))
            description = channel.call("describe")
            job = Description.from_json(description.job).job
            if job.mode == "sync":
                raise InputError("model.fit cannot take part in --mode sync; start the ps without it")
            self._peers = Peers(channel, self._copies, self._target.patience)
            self._membership = stack.enter_context(contextlib.ExitStack())
            self._session = session = Session(self._target, self._codec, device=f"fit:{keras.backend.backend()}")
            self._membership.callback(lambda: session.close(self._report(), finish=False))
            self._replica = replica = _Replica(lambda: self.model)
            if description.layout is None:
                session.initialize(self._layout, replica.weights.read())
            else:
                self._check_layout(Layout.of(description.layout))
                self._check_experiment(channel.call("get_global_status"))
            session.main.call("heartbeat", session=session.id, report=self._report())
            self._peers.check_vocabularies(self._vocabularies)
            self._membership.enter_context(heartbeat.beating(session, self._report, job.heartbeat_timeout))
            self._peers.await_start()
            self._driver = PeerRounds(session, replica, self._peers, self._local_steps, self._planned)
            self._driver.begin(snapshot := session.download())
            if snapshot.version.step:
                replica.note_missed_training()
            replica.prepare_step()
            self._open = stack.pop_all()
        _last_trained[self._target.address] = weakref.ref(self.model)
        self._as_trained, self._mark = replica.weights.read(), session.stopwatch.start()

    def _check_layout(self, held: Layout) -> None:
        if difference := self._layout.difference(held):
            if [tensor.shape for tensor in self._layout] == [tensor.shape for tensor in held]:
                raise InputError(
                    f"other layers are frozen than when the ps got its weights ({difference}); "
                    "to train in stages use psserver.keras.fit, or a new ps for each stage"
                )
            raise InputError(f"the ps holds another model: this one has {difference}")

    def _check_experiment(self, status: idl.Status) -> None:
        """A new model takes trained weights without a word only from copies that are still training them."""
        others = [each for each in status.workers if each.is_worker and each.name != self._session.name]
        last = _last_trained.get(self._target.address)
        mine = last is not None and last() is self.model
        joins = any(each.state == "active" for each in others)
        if self._resume or mine or joins or not (status.totals.updates_applied and self.params["epochs"]):
            return
        remedy = "give each experiment a new ps, or use psserver.keras.fit; pass resume=True if you want them"
        if last is not None:
            raise InputError(f"the ps holds the weights that this program trained for another model; {remedy}")
        log.warning("warning: this model starts from the weights that an earlier run left on the ps; %s", remedy)

    def _report(self) -> idl.Report:
        timings = self._session.stopwatch.timings()
        return idl.Report(stopwatch=timings, planned_uploads=self._planned, vocabularies=self._vocabularies)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch, self._counted = -1, 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._as_trained = self._replica.weights.read()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps, self._batch = batch - self._batch, batch  # several, with steps_per_execution
        driver, stopwatch = self._driver, self._session.stopwatch
        stopwatch.stop("compute", self._mark)
        is_counted = getattr(self._model, "_loss_tracker", None)  # Keras's own step weighs the loss by the batch's size
        if is_counted and (driver.ends_round(steps) or self.params["steps"] in (None, batch + 1)):
            counted = int(keras.ops.convert_to_numpy(self.model._loss_tracker.count))
            driver.samples, self._counted = driver.samples + max(0, counted - self._counted), counted
        self._replica.note_step(logs)
        driver.after_step(count=steps)
        self._mark = stopwatch.start()

    def on_train_end(self, logs: Any = None) -> None:
        """Weights that an earlier callback has just restored stay in this model, and are no step for the others."""
        weights = self._replica.weights
        restored = weights.read()
        is_restored = not all(map(np.array_equal, restored, self._as_trained))
        with self._open:
            if is_restored:
                weights.load(self._as_trained)
            self._driver.finish()
            self._session.drain()
            self._membership.close()
            self._peers.await_end()
            with contextlib.closing(Session(self._target, idl.Codec.LOSSLESS)) as exact:
                self._driver.load(list(exact.download().values()))
        roles.apply_constraints(self.model)
        if is_restored:
            weights.load(restored)
