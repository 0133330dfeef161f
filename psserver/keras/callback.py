"""Makes an ordinary `model.fit` a worker. It trains as ever, and every few batches its delta goes up."""

import contextlib
import logging
import math
import weakref
from concurrent.futures import Future
from typing import Any

import keras
import numpy as np

import idl
from psserver.client import heartbeat
from psserver.client.channel import Channel, Target
from psserver.client.local_steps import changes, with_delta
from psserver.client.outgoing import Outgoing
from psserver.client.peers import Peers
from psserver.client.session import Session
from psserver.client.snapshot import Snapshot
from psserver.client.squares import SharedSquares
from psserver.config.description import Description
from psserver.config.spec import Address, Source
from psserver.errors import InputError
from psserver.keras import optimizers, roles
from psserver.keras.optimizer_state import OptimizerState
from psserver.tensors.layout import Array, Layout
from psserver.wire import codecs

log = logging.getLogger(__name__)

_MOMENTUM = 0.5  # of copies that keep level; more overshoots, as their optimizers keep their own
_last_trained: dict[Address, weakref.ref[Any]] = {}  # the model, of this process's, whose weights each ps holds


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
            if description.layout is None:
                session.initialize(self._layout, self.model.get_weights())
            else:
                self._check_layout(Layout.of(description.layout))
                self._check_experiment(channel.call("get_global_status"))
            session.main.call("heartbeat", session=session.id, report=self._report())
            self._peers.check_vocabularies(self._vocabularies)
            self._membership.enter_context(heartbeat.beating(session, self._report, job.heartbeat_timeout))
            self._peers.await_start()
            snapshot = session.download()
            self._adopt(list(snapshot.values()))
            roles.adopt_statistics(self.model)
            self._open = stack.pop_all()
        _last_trained[self._target.address] = weakref.ref(self.model)
        self._pending: Future[Snapshot] | None = None
        self._base, self._as_trained = snapshot.version, self.model.get_weights()
        self._steps, self._samples, self._batch, self._counted, self._loss = 0, 0, -1, 0, math.nan
        self._squares = SharedSquares(session, OptimizerState(optimizers.all_of(self.model)))
        self._place, self._velocity = self._peers.place_of(session.name), dict[int, Array]()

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

    def _adopt(self, weights: list[Array]) -> None:
        self.model.set_weights(weights)
        roles.apply_constraints(self.model)
        self._start, self._mark = weights, self._session.stopwatch.start()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch, self._counted = -1, 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._as_trained = self.model.get_weights()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += batch - self._batch  # several, with steps_per_execution
        tracker = getattr(self._model, "_loss_tracker", None)  # Keras's own step weighs the loss by the batch's size
        if tracker is None or self._steps >= self._local_steps or self.params["steps"] in (None, batch + 1):
            counted = int(keras.ops.convert_to_numpy(self.model._loss_tracker.count)) if tracker else 0
            self._samples, self._counted = self._samples + max(0, counted - self._counted), counted
        self._batch = batch
        if self._steps >= self._local_steps:
            self._loss = float((logs or {}).get("loss", math.nan))
            self._exchange(self.model.get_weights())

    def _exchange(self, now: list[Array]) -> None:
        self._session.stopwatch.stop("compute", self._mark)
        arrays = changes(self._layout, self._start, now, self._steps)
        # Deltas made side by side overshoot if summed and crawl if averaged. Those that pull apart must be averaged.
        scale, samples = self._peers.active ** (-1 if self._copies else -0.5), self._samples or self._steps
        outgoing = Outgoing(arrays, idl.Kind.DELTA, self._base, samples, self._steps, scale, self._loss)
        self._steps = self._samples = 0
        (self._merge_level if (self._copies or 0) > 1 else self._merge_late)(outgoing)

    def _merge_late(self, outgoing: Outgoing) -> None:
        """Takes the ps's weights when they are a round old, and adds this copy's latest steps to them."""
        with self._session.stopwatch.waiting():
            taken = None if self._pending is None else self._pending.result()
        weights, self._base = (self._start, self._base) if taken is None else (list(taken.values()), taken.version)
        self._pending = self._session.in_background(lambda: self._send(outgoing))
        self._adopt(with_delta(self._layout, weights, outgoing))

    def _merge_level(self, outgoing: Outgoing) -> None:
        """Waits for the round's mean, since a copy with data of its own would drift from weights that lack the rest.

        Block momentum is linear, so each copy keeps the velocity of its own deltas.
        """
        arrays = dict(outgoing.arrays)
        for position in self._layout.trainable if self._peers.active > 1 else ():
            self._velocity[position] = _MOMENTUM * self._velocity.get(position, 0.0) + arrays[position]
            arrays[position] = np.asarray(arrays[position] + _MOMENTUM * self._velocity[position])
        with self._session.stopwatch.waiting():
            snapshot = self._send(outgoing._replace(arrays=arrays))
        self._squares.after_round(outgoing.steps, self._place, self._copies or 1)
        self._base = snapshot.version
        self._adopt(list(snapshot.values()))

    def _send(self, outgoing: Outgoing) -> Snapshot:
        """A delta that is too stale for a bounded ps is dropped."""
        self._session.upload(outgoing)
        self._peers.keep_pace(self._session.name, self._planned)
        return self._session.download()

    def on_train_end(self, logs: Any = None) -> None:
        """Weights that an earlier callback has just restored stay in this model, and are no step for the others."""
        restored = self.model.get_weights()
        with self._open:
            if self._steps:
                self._exchange(self._as_trained)
            if self._pending is not None:
                self._pending.result()
            self._session.drain()
            self._membership.close()
            self._peers.await_end()
            with contextlib.closing(Session(self._target, idl.Codec.LOSSLESS)) as exact:
                self.model.set_weights(list(exact.download().values()))
        roles.apply_constraints(self.model)
        if not all(map(np.array_equal, restored, self._as_trained)):
            self.model.set_weights(restored)
