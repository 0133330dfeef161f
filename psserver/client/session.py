"""One session with a ps: its uploads, in order and exactly once, and its copy of the weights.

`Client` and `worker-daemon` are both built on this. Any thread may call it.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import idl
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.client.outgoing import Outgoing, Packed, Packer
from psserver.client.shards import Shards, Slice
from psserver.client.snapshot import Snapshot
from psserver.config.description import Description
from psserver.errors import InputError, PSError
from psserver.optim.optimizers import Optimizer
from psserver.tensors.layout import NO_ROWS, Array, Layout, Rows, Version
from psserver.timing import Stopwatch
from psserver.wire import blobs, rows
from psserver.wire.codecs import LOW_BIT

T = TypeVar("T")

_QUEUED = 3  # background calls behind the one that runs; one more waits, so a fast producer cannot fill the memory


class Wanted(NamedTuple):
    """Part of the weights."""

    positions: list[int]
    rows: Rows = NO_ROWS
    codec: int | None = None  # in place of the session's


class Received(NamedTuple):
    """Weights off the wire, and the snapshot that they are changes to."""

    version: Version
    slices: list[Slice]
    shards: Shards | None
    base: Snapshot | None
    wanted: Wanted | None

    @property
    def size(self) -> int:
        return sum(len(each.data) for each in self.slices)


Answer = Callable[[], tuple[Any, Received | None]]  # waits for a reply, and for the weights in it


class _Route(NamedTuple):
    """What the ps holds, and how to reach it."""

    layout: Layout
    shards: Shards | None
    packer: Packer


class Session:
    def __init__(
        self,
        target: Target,
        codec: int,
        name: str | None = None,
        device: str | None = None,
        check_job: Callable[[idl.Description], None] = lambda _: None,
    ) -> None:
        """A worker gives its `device`. `check_job` sees each description that the ps gives, and may refuse it."""
        self.id = secrets.token_hex(16)
        self.name = name or f"{socket.gethostname()}:{os.getpid()}:{self.id[:4]}"
        self.stopwatch = Stopwatch()
        self.latest: Snapshot | None = None
        self._target, self.codec, self._device, self._check_job = target, codec, device, check_job
        self._route: _Route | None = None
        self._expected: Layout | None = None
        self._optimizer = Optimizer()
        self._identity: str | None = None
        self._learning = threading.Lock()
        self._channels: list[Channel] = []
        self.main = self.open_channel()
        self.control = self.open_channel()  # small calls, which must not queue behind a blob
        self._sequence = 0
        self._uploading = threading.Lock()
        self._background_thread: threading.Thread | None = None
        self._background = ThreadPoolExecutor(1, "psserver-session", self._note_thread)
        self._room = threading.Semaphore(_QUEUED)
        self._last_queued: Future[Any] | None = None
        self._queueing = threading.Lock()

    def open_channel(self) -> Channel:
        self._channels.append(Channel(self._target, self._greet))
        return self._channels[-1]

    def use_codec(self, codec: int) -> None:
        """For downloads and for the deltas of rounds, from the next call on."""
        if codec != self.codec and not (codec in LOW_BIT and self.codec in LOW_BIT):
            self.latest = None  # changes to the shared view fit no other copy of the weights
        self.codec = codec

    def expect(self, layout: Layout) -> None:
        """For a script, each of whose calls has its own weights. The ps's are passed over while they are others."""
        with self._learning:
            self._expected, self._route, self.latest = layout, None, None

    def _greet(self, connection: Connection) -> None:
        self._learn(connection.call("describe"))
        connection.call(
            "join_as", session=self.id, name=self.name, device=self._device, is_worker=self._device is not None
        )

    def _learn(self, description: idl.Description) -> None:
        self._check_job(description)
        job = Description.from_json(description.job)
        if self._identity not in (None, job.identity):
            raise InputError(f"the ps at {self._target.address} now runs another job, in {job.job.out}")
        self._identity, self._optimizer = job.identity or None, job.optimizer
        if description.layout is None:
            return
        layout, addresses = Layout.of(description.layout), description.shards or ()
        if len(addresses) == len(self._target.shards):  # this machine's own way to them, which may be a tunnel
            addresses = list(map(str, self._target.shards))
        with self._learning:
            if self._expected is not None and layout.difference(self._expected):
                return
            if (route := self._route) is not None:
                if difference := layout.difference(route.layout) or layout.difference_by_name(route.layout):
                    raise InputError(f"the ps at {self._target.address} now holds other weights: {difference}")
                if len(addresses) == (route.shards.sharding.count if route.shards else 0):
                    if route.shards:
                        route.shards.addresses = addresses
                    return
            shards = Shards(layout, addresses, self.id) if addresses else None
            self._route = _Route(layout, shards, Packer(layout, self.codec, shards.sharding if shards else None))

    def _known_route(self) -> "_Route":
        if self._route is None:
            self._learn(self.main.call("describe"))
        if self._route is None:
            raise PSError("the ps has no weights yet; call initialize first", idl.ErrorCode.NOT_READY)
        return self._route

    @property
    def layout(self) -> Layout:
        return self._known_route().layout

    def initialize(self, layout: Layout, arrays: Sequence[Array]) -> bool:
        blob, staged = blobs.pack_raw(arrays)
        first = self.main.run(lambda c: c.call("initialize", staged, layout=layout.message(), blob=blob))
        self._learn(self.main.call("describe"))  # now, so that a non-blocking call need never wait for it
        return bool(first)

    # Order: a blocking call waits for the queue, then does on this thread what a queued one does on that.

    def _note_thread(self) -> None:
        self._background_thread = threading.current_thread()

    def in_background(self, work: Callable[[], T], given: Future[T] | None = None) -> Future[T]:
        """The result goes to the `given` future, or to a new one."""
        future = Future[T]() if given is None else given

        def run() -> None:
            self._room.release()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)

        self.main.check_process()
        self._room.acquire()
        with self._queueing:
            try:
                self._last_queued = self._background.submit(run)
            except RuntimeError:
                self._room.release()
                raise PSError("the client is closed") from None
        return future

    def drain(self) -> None:
        """Wait for all that has been queued so far."""
        self.main.check_process()
        if threading.current_thread() is self._background_thread:
            return  # a future's callback, which the queue is itself waiting for
        if (future := self._last_queued) is not None and not future.done():
            wait([future])

    def upload(self, outgoing: Outgoing, *, until_applied: bool = True) -> idl.Receipt:
        method = "upload" if until_applied else "non_blocking_upload"
        receipt, _ = self._upload(outgoing, method)
        return receipt

    def exchange(self, outgoing: Outgoing, wanted: Wanted | None = None) -> tuple[idl.Receipt, Snapshot | None]:
        """The snapshot is None if the upload was refused."""
        receipt, received = self._upload(outgoing, "exchange", wanted)
        if receipt.outcome != idl.Outcome.APPLIED:
            return receipt, None
        return receipt, self.download(wanted) if received is None else self.absorb(received)

    def _upload(
        self, outgoing: Outgoing, method: str, wanted: Wanted | None = None
    ) -> tuple[idl.Receipt, Received | None]:
        route: _Route
        packed: Packed

        def pack() -> tuple[_Route, Packed]:
            route = self._known_route()
            with self.stopwatch.measure("encode"):
                return route, route.packer.pack(outgoing, self._sequence, self._optimizer, self.codec)

        def send(connection: Connection) -> tuple[idl.Receipt, Received | None]:
            nonlocal route, packed
            if route is not self._route:  # the ps came back with another number of shards
                route, packed = pack()
            (upload, staged), received = packed.uploads[0], None
            if route.shards is not None:
                key, (nothing, staged) = route.shards.deposit(connection, packed.uploads), blobs.pack([], reply=False)
                upload = idl.Upload(sequence=upload.sequence, blob=nothing, want_leases=upload.want_leases, deposit=key)
            if method == "exchange":
                reply, received = self.ask(connection, method, staged, wanted, upload=upload)()
                receipt = reply.receipt
            else:
                receipt = connection.call(method, staged, session=self.id, upload=upload)
            while receipt.outcome == idl.Outcome.GATHERED and method != "non_blocking_upload":
                receipt = connection.call("await_receipt", session=self.id)
            return receipt, received

        with self._uploading:
            self._sequence += 1
            route, packed = pack()
            with self.stopwatch.measure("upload"):
                receipt, received = self.main.run(send)
            if receipt.outcome != idl.Outcome.REFUSED:
                route.packer.commit(packed)
            return receipt, received

    def download(self, wanted: Wanted | None = None, channel: Channel | None = None) -> Snapshot:
        with self.stopwatch.measure("download"):
            _, received = (channel or self.main).run(lambda c: self.ask(c, "download", wanted=wanted)())
        assert received is not None
        return self.absorb(received)

    def ask(
        self,
        connection: Connection,
        method: str,
        staged: Sequence[idl.Piece] = (),
        wanted: Wanted | None = None,
        **arguments: Any,
    ) -> Answer:
        """Send a call that may be answered with weights."""
        if self._route is None:
            self._learn(connection.call("describe"))
        route, base = self._route, self.latest if wanted is None else None
        download = idl.Download(codec=self.codec, have=None if base is None else base.version.message())
        if wanted is not None:
            download.tensors, download.rows = wanted.positions, rows.pack(wanted.rows)
            download.codec = wanted.codec or self.codec
        limit = 0 if route is None else blobs.largest_size(route.layout)
        await_reply = connection.begin(method, staged, limit, session=self.id, download=download, **arguments)

        def answer() -> tuple[Any, Received | None]:
            reply = await_reply()
            if (weights := reply if isinstance(reply, idl.Weights) else reply.weights) is None:
                return reply, None
            slices, shards = [Slice(weights.blob.sections, connection.take(weights.blob.piece))], None
            if weights.ticket is not None:
                if route is None or (shards := route.shards) is None:
                    raise PSError("it has only now got its weights", idl.ErrorCode.BUSY)
                slices = shards.collect(connection, weights.version.generation, weights.ticket)
            return reply, Received(Version.of(weights.version), slices, shards, base, wanted)

        return answer

    def absorb(self, received: Received) -> Snapshot:
        """The base is immutable and is named in the call, so a lost reply or a race cannot cause drift."""
        layout, (version, slices, shards, base, wanted) = self.layout, received
        positions, ids, _ = wanted or Wanted(list(range(len(layout))))
        with self.stopwatch.measure("decode"):
            old = None if base is None else list(base.values())
            new = shards.decode(slices, old, ids) if shards else blobs.decode(layout.narrowed(ids), *slices[0], old)
            arrays = dict(enumerate(old or ())) | new
            if arrays.keys() != set(positions):
                raise PSError("the ps sent other tensors than were asked for")
            snapshot = Snapshot(version, layout, arrays)
        if wanted is None:
            self.latest = snapshot
        return snapshot

    def close(self, report: idl.Report | None = None, *, finish: bool = True) -> None:
        """With `finish`, queued calls are completed first; otherwise they fail."""
        if self.main.is_inherited:
            return
        self._background.shutdown(wait=finish)
        for channel in self._channels:
            if channel is not self.control:
                channel.close()
        with contextlib.suppress(PSError):  # a ps that misses the goodbye lets the session expire
            spans = self.stopwatch.take_spans()
            self.control.run(lambda c: c.call("leave", session=self.id, report=report, spans=spans), patience=0)
        self.control.close()
