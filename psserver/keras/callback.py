"""Makes an ordinary `model.fit` a worker. It trains as ever; every few batches its delta goes up in the background."""

import contextlib
import math
from concurrent.futures import Future
from typing import Any

import keras

import idl
from psserver.client import heartbeat
from psserver.client.channel import Channel, Target
from psserver.client.local_steps import changes, with_delta
from psserver.client.outgoing import Outgoing
from psserver.client.peers import Peers
from psserver.client.session import Session
from psserver.config.description import Description
from psserver.config.spec import Source
from psserver.errors import InputError
from psserver.keras import roles
from psserver.tensors.layout import Array, Layout
from psserver.wire import codecs


class ParameterServer(keras.callbacks.Callback):  # type: ignore[misc]
    """`model.fit(x, y, callbacks=[ParameterServer("node1:9090")])`, against a `ps-daemon --model none`.

    The first copy's weights start the job, and each ends with the ps's. With `copies`, that many start
    together, keep pace and end together, which copies that have different kinds of data need.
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
    ) -> None:
        super().__init__()
        for name, value in (("local_steps", local_steps), ("copies", 1 if copies is None else copies)):
            if not isinstance(value, int) or value < 1:
                raise InputError(f"{name} is {value!r}, expected a whole number from 1")
        if codec not in codecs.BY_NAME:
            raise InputError(f"codec is {codec!r}, expected one of {', '.join(codecs.BY_NAME)}")
        self._target = Target.of(spec, timeout, token, tls_ca)
        self._copies, self._local_steps, self._codec = copies, local_steps, codecs.BY_NAME[codec]
        self._open = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        self._open.close()  # of a fit that raised
        if not self.model.built:
            raise InputError("the model has no weights yet; give it an Input layer, or call build(), before fit")
        self._layout = roles.layout_of(self.model)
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
            elif difference := self._layout.difference(Layout.of(description.layout)):
                raise InputError(f"the ps holds another model: this one has {difference}")
            self._membership.enter_context(heartbeat.beating(session, self._report, job.heartbeat_timeout))
            self._peers.await_start()
            self._adopt(list(session.download().values()))
            roles.adopt_statistics(self.model)
            self._open = stack.pop_all()
        self._pending: Future[list[Array]] | None = None
        self._steps, self._uploads, self._batch, self._loss = 0, 0, -1, math.nan

    def _report(self) -> idl.Report:
        return idl.Report(stopwatch=self._session.stopwatch.timings(), planned_uploads=self._planned)

    def _adopt(self, weights: list[Array]) -> None:
        self.model.set_weights(weights)
        self._start, self._mark = weights, self._session.stopwatch.start()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batch = -1

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._steps += batch - self._batch  # several, with steps_per_execution
        self._batch = batch
        if self._steps >= self._local_steps:
            self._loss = float((logs or {}).get("loss", math.nan))
            self._exchange()

    def _exchange(self) -> None:
        """The ps's weights are a round old when they are taken, so this copy's latest steps are added to them."""
        layout, now, steps = self._layout, self.model.get_weights(), self._steps
        self._session.stopwatch.stop("compute", self._mark)
        arrays = changes(layout, self._start, now, steps)
        with self._session.stopwatch.waiting():
            weights = list(self._start) if self._pending is None else self._pending.result()
        # Deltas made side by side overshoot if summed and crawl if averaged. Those that pull apart must be averaged.
        scale = self._peers.active ** (-1 if self._copies else -0.5)
        outgoing = Outgoing(arrays, idl.Kind.DELTA, samples=steps, steps=steps, scale=scale, loss=self._loss)
        self._pending, self._steps = self._session.in_background(lambda: self._send(outgoing)), 0
        self._adopt(with_delta(layout, weights, outgoing))

    def _send(self, outgoing: Outgoing) -> list[Array]:
        self._session.upload(outgoing)
        self._uploads += 1
        self._peers.keep_pace(self._uploads, self._planned)
        return list(self._session.download().values())

    def on_train_end(self, logs: Any = None) -> None:
        with self._open:
            if self._steps:
                self._exchange()
            if self._pending is not None:
                self._pending.result()
            self._membership.close()
            self._peers.await_end()
            with contextlib.closing(Session(self._target, idl.Codec.LOSSLESS)) as exact:
                self.model.set_weights(list(exact.download().values()))
