"""One session with a ps: its uploads, in order and exactly once, and its copy of the weights.

`Client` and `worker-daemon` are both built on this. Any thread may call it.
"""

import contextlib
import os
import secrets
import socket
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import idl
from psserver.client.background import CallQueue
from psserver.client.channel import Channel, Target
from psserver.client.connection import Connection
from psserver.client.outgoing import Outgoing, Packed
from psserver.client.route import Route, Router
from psserver.client.shards import Shards, Slice
from psserver.client.snapshot import Snapshot
from psserver.errors import PSError
from psserver.tensors import buffers
from psserver.tensors.layout import NO_ROWS, Array, Layout, Rows, Version
from psserver.timing import Stopwatch
from psserver.wire import blobs, rows
from psserver.wire.codecs import ADDITIVE, LOSSY, LOW_BIT

T = TypeVar("T")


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
    known: dict[int, Array]  # that the ps has left out if it has the same

    @property
    def size(self) -> int:
        return sum(len(each.data) for each in self.slices)


Answer = Callable[[], tuple[Any, Received | None]]  # waits for a reply, and for the weights in it


class Session:
    def __init__(
        self,
        target: Target,
        codec: int,
        name: str | None = None,
        device: str | None = None,
        check_job: Callable[[idl.Description], None] = lambda _: None,
    ) -> None:
        """Connects at the first call. A worker gives its `device`; `check_job` may refuse the ps's description."""
        self.id = secrets.token_hex(16)
        self.name = name or f"{socket.gethostname()}:{os.getpid()}:{self.id[:4]}"
        self.stopwatch = Stopwatch()
        self.latest: Snapshot | None = None
        self.known: dict[int, Array] = {}  # frozen tensors that the caller has, which then need not travel
        self.overwrites = False  # whether a download may change the arrays of the one before, to save their memory
        self._target, self.codec, self._device, self._check_job = target, codec, device, check_job
        self._router, self._queue = Router(target, self.id), CallQueue()
        self._channels: list[Channel] = []
        self.main = self.open_channel()
        self.control = self.open_channel()  # small calls, which must not queue behind a blob
        self._sequence = 0
        self._uploading = threading.Lock()
        if device is not None:
            _of_workers.add(self)

    def open_channel(self) -> Channel:
        self._channels.append(Channel(self._target, self._greet))
        return self._channels[-1]

    def use_codec(self, codec: int) -> None:
        """Sets the codec of downloads and of the deltas of rounds, from the next call on."""
        if codec != self.codec and not (codec in LOW_BIT and self.codec in LOW_BIT):
            self.latest = None  # changes to the shared view fit no other copy of the weights
        self.codec = codec

    def claim(self, leases: int) -> idl.Grant:
        """Asks to hold so many leases of a job that goes step by step."""
        grant: idl.Grant = self.main.call("claim", session=self.id, want_leases=leases)
        return grant

    def expect(self, layout: Layout) -> None:
        """Passes over the ps's weights until they have this layout. Each call of a script has its own."""
        self._router.expect(layout)
        self.latest, self.known = None, {}

    def _greet(self, connection: Connection) -> None:
        self._learn(connection.call("describe"))
        connection.call(
            "join_as", session=self.id, name=self.name, device=self._device, is_worker=self._device is not None
        )

    def _learn(self, description: idl.Description) -> None:
        self._check_job(description)
        self._router.learn(description, self.codec)

    def _known_route(self) -> Route:
        if self._router.route is None:
            self._learn(self.main.call("describe"))
        if (route := self._router.route) is None:
            raise PSError("the ps has no weights yet; call initialize first", idl.ErrorCode.NOT_READY)
        return route

    @property
    def layout(self) -> Layout:
        return self._known_route().layout

    def initialize(self, layout: Layout, arrays: Sequence[Array]) -> bool:
        blob, staged = blobs.pack_raw(arrays)
        first = self.main.run(lambda c: c.call("initialize", staged, layout=layout.message(), blob=blob))
        self._learn(self.main.call("describe"))  # now, so that a non-blocking call need never wait for it
        return bool(first)

    def in_background(self, work: Callable[[], T], given: Future[T] | None = None) -> Future[T]:
        """Queues a call. Its result goes to the `given` future, or to a new one."""
        self.main.check_process()
        return self._queue.submit(work, Future[T]() if given is None else given)

    def drain(self) -> None:
        """Waits for all that has been queued so far."""
        self.main.check_process()
        self._queue.drain()

    def upload(self, outgoing: Outgoing, *, until_applied: bool = True) -> idl.Receipt:
        method = "upload" if until_applied else "non_blocking_upload"
        receipt, _ = self._upload(outgoing, method)
        return receipt

    def exchange(
        self, outgoing: Outgoing, wanted: Wanted | None = None, on_applied: Callable[[], None] = lambda: None
    ) -> tuple[idl.Receipt, Snapshot | None]:
        """Uploads and downloads in one round trip. The snapshot is None if the upload was refused.

        `on_applied` runs before the download is decoded.
        """
        receipt, received = self._upload(outgoing, "exchange", wanted)
        if receipt.outcome != idl.Outcome.APPLIED:
            return receipt, None
        on_applied()
        return receipt, self.download(wanted) if received is None else self.absorb(received)

    def _upload(
        self, outgoing: Outgoing, method: str, wanted: Wanted | None = None
    ) -> tuple[idl.Receipt, Received | None]:
        route: Route
        packed: Packed

        def pack() -> tuple[Route, Packed]:
            route = self._known_route()
            with self.stopwatch.measure("encode"):
                return route, route.packer.pack(outgoing, self._sequence, self._router.optimizer, self.codec)

        def send(connection: Connection) -> tuple[idl.Receipt, Received | None]:
            nonlocal route, packed
            if route is not self._router.route:  # the ps came back with another number of shards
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

    def download(
        self, wanted: Wanted | None = None, channel: Channel | None = None, *, exact: bool = False
    ) -> Snapshot:
        with self.stopwatch.measure("download"):
            _, received = (channel or self.main).run(lambda c: self.ask(c, "download", wanted=wanted, exact=exact)())
        assert received is not None
        return self.absorb(received)

    def download_exactly(self) -> Snapshot:
        """Downloads the weights themselves, where the codec gives only what is near them."""
        near, lossy = self.download(), [p for p, tensor in enumerate(self.layout) if tensor.tolerates_loss]
        if self.codec not in LOSSY or not lossy:
            return near
        if self.codec not in ADDITIVE:
            exact = dict(zip(lossy, self.download(Wanted(lossy, codec=idl.Codec.RAW)).values(), strict=True))
            return Snapshot(near.version, self.layout, dict(enumerate(near.values())) | exact)
        try:
            return self.download(exact=True)
        finally:
            self.latest = None  # changes to the shared view fit no other copy of the weights

    def ask(
        self,
        connection: Connection,
        method: str,
        staged: Sequence[idl.Piece] = (),
        wanted: Wanted | None = None,
        *,
        exact: bool = False,
        **arguments: Any,
    ) -> Answer:
        """Sends a call that may be answered with weights."""
        if self._router.route is None:
            self._learn(connection.call("describe"))
        route, base = self._router.route, self.latest if wanted is None else None
        download = idl.Download(codec=self.codec, have=None if base is None else base.version.message(), by_rows=True)
        download.exact, download.dithered = exact or None, True
        known = self.known if base is None and wanted is None and route is not None and route.shards is None else {}
        download.digests = {position: buffers.digest(array) for position, array in known.items()} or None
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
            return reply, Received(Version.of(weights.version), slices, shards, base, wanted, known)

        return answer

    def absorb(self, received: Received) -> Snapshot:
        """Decodes received weights. Their base was named in the call, so no race causes drift."""
        layout, (version, slices, shards, base, wanted, known) = self.layout, received
        positions, ids, _ = wanted or Wanted(list(range(len(layout))))
        with self.stopwatch.measure("decode"):
            old = None if base is None else list(base.values())
            if overwrites := self.overwrites and wanted is None:
                self.latest = None  # in case this fails halfway
            if shards is None:
                new = blobs.decode(layout.narrowed(ids), *slices[0], old, overwrites=overwrites)
            else:
                new = shards.decode(slices, old, ids)
            arrays = known | dict(enumerate(old or ())) | new
            if arrays.keys() != set(positions):
                raise PSError("the ps sent other tensors than were asked for")
            snapshot = Snapshot(version, layout, arrays)
        if wanted is None:
            self.latest, self.known = snapshot, {position: arrays[position] for position in self.known}
        return snapshot

    def abandon_calls(self) -> None:
        """Makes the call that runs fail, and all later ones but the goodbye."""
        for channel in self._channels:
            if channel is not self.control:
                channel.close()

    def close(self, report: idl.Report | None = None, *, finish: bool = True) -> None:
        """Says goodbye. With `finish`, queued calls are completed first; otherwise they fail."""
        if self.main.is_inherited:
            return
        self._queue.close(finish=finish)
        self.abandon_calls()
        with contextlib.suppress(PSError):  # a ps that misses the goodbye lets the session expire
            spans = self.stopwatch.take_spans()
            self.control.run(lambda c: c.call("leave", session=self.id, report=report, spans=spans), patience=0)
        self.control.close()


_of_workers: weakref.WeakSet[Session] = weakref.WeakSet()


def _abandon_workers_calls() -> None:
    """Lets a process end while an exchange waits for a dead ps. The job redoes a worker's work, but not a client's."""
    for session in list(_of_workers):
        session.abandon_calls()


# Python joins the executors' threads before it calls what `atexit` holds. This hook is theirs, and ours runs first.
threading._register_atexit(_abandon_workers_calls)  # type: ignore[attr-defined]
