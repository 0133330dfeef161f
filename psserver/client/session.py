"""One session with a ps: its uploads, in order and exactly once, and its copy of the weights.

`Client` and `worker-daemon` are both built on this. Any thread may call it.
"""

import contextlib
import os
import secrets
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, TypeVar

import idl
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.client.snapshot import Snapshot
from psserver.errors import InputError, PSError
from psserver.layout import Array, Layout, Version
from psserver.stopwatch import Stopwatch
from psserver.wire import blobs
from psserver.wire.feedback import UploadEncoder

T = TypeVar("T")

_QUEUED = 4  # background calls; one more waits, so a fast producer cannot fill the memory


class Outgoing(NamedTuple):
    """An upload before it is encoded. Its arrays must not change until it is answered."""

    arrays: Mapping[int, Array]
    kind: int = idl.Kind.GRADIENT
    base: Version | None = None
    samples: int = 1
    steps: int = 1
    scale: float = 1.0
    loss: float | None = None
    lease: idl.Lease | None = None
    want_leases: int = 0


class Received(NamedTuple):
    """Weights off the wire, and the snapshot that they are changes to."""

    weights: idl.Weights
    data: Array
    base: Snapshot | None


Answer = Callable[[], tuple[Any, Received | None]]  # waits for a reply, and for the weights in it


class Session:
    def __init__(
        self,
        target: Target,
        codec: int,
        name: str | None = None,
        device: str = "",
        check_job: Callable[[idl.Description], None] = lambda _: None,
    ) -> None:
        """`check_job` sees the ps's description at each reconnection, and raises if the job has changed."""
        self.id = secrets.token_hex(16)
        self.name = name or f"{socket.gethostname()}:{os.getpid()}:{self.id[:4]}"
        self.stopwatch = Stopwatch()
        self.latest: Snapshot | None = None
        self._target, self._codec, self._device, self._check_job = target, codec, device, check_job
        self._layout: Layout | None = None
        self._channels: list[Channel] = []
        self.main = self.open_channel()
        self.control = self.open_channel()  # small calls, which must not queue behind a blob
        self._encoder = UploadEncoder(codec)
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

    def _greet(self, connection: Connection) -> None:
        self._learn(connection.call("describe"))
        connection.call("join", session=self.id, name=self.name, device=self._device)

    def _learn(self, description: idl.Description) -> None:
        self._check_job(description)
        if description.layout is not None:
            layout = Layout.of(description.layout)
            if self._layout is None:
                self._layout = layout
            elif difference := layout.difference(self._layout) or layout.difference_by_name(self._layout):
                raise InputError(f"the ps at {self._target.address} now holds other weights: {difference}")

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            self._learn(self.main.call("describe"))
        if self._layout is None:
            raise PSError("the ps has no weights yet; call initialize first", idl.ErrorCode.NOT_READY)
        return self._layout

    def initialize(self, layout: Layout, arrays: Sequence[Array]) -> bool:
        encoded = [blobs.encode(position, array, idl.Codec.RAW) for position, array in enumerate(arrays)]
        blob, staged = blobs.pack(encoded, reply=False)
        first = self.main.run(lambda c: c.call("initialize", staged, layout=layout.message(), blob=blob))
        self._learn(self.main.call("describe"))  # now, so that a non-blocking call need never wait for it
        return bool(first)

    # Order: a blocking call waits for the queue, then does on this thread what a queued one does on that.

    def _note_thread(self) -> None:
        self._background_thread = threading.current_thread()

    def in_background(self, work: Callable[[], T]) -> Future[T]:
        self._room.acquire()
        with self._queueing:
            try:
                future = self._last_queued = self._background.submit(work)
            except RuntimeError:
                self._room.release()
                raise PSError("the client is closed") from None
        future.add_done_callback(lambda _: self._room.release())
        return future

    def drain(self) -> None:
        """Wait for all that has been queued so far."""
        if threading.current_thread() is self._background_thread:
            return  # a future's callback, which the queue is itself waiting for
        if (future := self._last_queued) is not None and not future.done():
            wait([future])
        if future is not None and future.cancelled():
            wait([self.in_background(lambda: None)])  # those before a cancelled call may still be running

    def upload(self, outgoing: Outgoing, *, until_applied: bool = True) -> idl.Receipt:
        method = "upload" if until_applied else "non_blocking_upload"
        receipt, _ = self._upload(outgoing, method)
        return receipt

    def exchange(self, outgoing: Outgoing) -> tuple[idl.Receipt, Snapshot | None]:
        """The snapshot is None if the upload was refused."""
        receipt, received = self._upload(outgoing, "exchange")
        if receipt.outcome != idl.Outcome.APPLIED:
            return receipt, None
        return receipt, self.download() if received is None else self.absorb(received)

    def _upload(self, outgoing: Outgoing, method: str) -> tuple[idl.Receipt, Received | None]:
        layout = self.layout
        with self._uploading:
            with self.stopwatch.measure("encode"):
                encoded, residuals = self._encoder.encode(layout, outgoing.arrays, outgoing.kind)
                blob, staged = blobs.pack(encoded, reply=False)
            self._sequence += 1
            fields: dict[str, Any] = outgoing._asdict() | {"base": outgoing.base and outgoing.base.message()}
            del fields["arrays"]
            upload = idl.Upload(sequence=self._sequence, blob=blob, **fields)

            def send(connection: Connection) -> tuple[idl.Receipt, Received | None]:
                received = None
                if method == "exchange":
                    reply, received = self.ask(connection, method, staged, upload=upload)()
                    receipt = reply.receipt
                else:
                    receipt = connection.call(method, staged, session=self.id, upload=upload)
                while receipt.outcome == idl.Outcome.GATHERED and method != "non_blocking_upload":
                    receipt = connection.call("await_receipt", session=self.id)
                return receipt, received

            with self.stopwatch.measure("upload"):
                receipt, received = self.main.run(send)
            if receipt.outcome != idl.Outcome.REFUSED:
                self._encoder.commit(residuals)
            return receipt, received

    def download(self, positions: list[int] | None = None, channel: Channel | None = None) -> Snapshot:
        with self.stopwatch.measure("download"):
            _, received = (channel or self.main).run(lambda c: self.ask(c, "download", positions=positions)())
        assert received is not None
        return self.absorb(received, positions)

    def ask(
        self,
        connection: Connection,
        method: str,
        staged: Sequence[idl.Piece] = (),
        positions: list[int] | None = None,
        **arguments: Any,
    ) -> Answer:
        """Send a call that may be answered with weights."""
        if self._layout is None:
            self._learn(connection.call("describe"))
        base = self.latest if positions is None else None
        have = None if base is None else base.version.message()
        download = idl.Download(codec=self._codec, have=have, tensors=positions)
        limit = 0 if self._layout is None else blobs.largest_size(self._layout)
        await_reply = connection.begin(method, staged, limit, session=self.id, download=download, **arguments)

        def answer() -> tuple[Any, Received | None]:
            reply = await_reply()
            weights = reply if isinstance(reply, idl.Weights) else reply.weights
            return reply, Received(weights, connection.take(weights.blob.piece), base) if weights else None

        return answer

    def absorb(self, received: Received, positions: list[int] | None = None) -> Snapshot:
        """The base is immutable and is named in the call, so a lost reply or a race cannot cause drift."""
        layout, (weights, data, base) = self.layout, received
        with self.stopwatch.measure("decode"):
            old = None if base is None else list(base.values())
            arrays = dict(enumerate(old or ())) | blobs.decode(layout, weights.blob.sections, data, old)
            if arrays.keys() != set(range(len(layout)) if positions is None else positions):
                raise PSError("the ps sent other tensors than were asked for")
            snapshot = Snapshot(Version.of(weights.version), layout, arrays)
        if positions is None:
            self.latest = snapshot
        return snapshot

    def close(self, report: idl.Report | None = None, *, finish: bool = True) -> None:
        """With `finish`, queued calls are completed first; otherwise they fail."""
        self._background.shutdown(wait=finish)
        for channel in self._channels:
            if channel is not self.control:
                channel.close()
        with contextlib.suppress(PSError):  # a ps that misses the goodbye lets the session expire
            self.control.run(lambda c: c.call("leave", session=self.id, report=report), patience=0)
        self.control.close()
