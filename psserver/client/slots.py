"""Leaves an optimizer's slots with the ps, and fetches them. New slots take full-size steps on a converged model."""

import itertools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from psserver.client.connection import Connection
from psserver.client.replica import Replica
from psserver.client.session import Session
from psserver.limits import PIECE_BYTES
from psserver.store.attachments import OPTIMIZER
from psserver.tensors import spill
from psserver.tensors.layout import Array
from psserver.wire import pieces

_CHEAP = 0.01  # of the time
_ASSUMED_RATE = 10e6  # bytes a second, until one upload has been timed
_SHORTEST_SECONDS = 1.0  # between two uploads
_TRIES = 10  # of a second each
ANY_SIZE = 1 << 62


def append(connection: Connection, session: Session, stretches: Sequence[Array]) -> None:
    """Uploads bytes for the connection's next call that takes some. Small stretches go together."""
    parts, room = [list[memoryview]()], PIECE_BYTES
    for block in itertools.chain(*map(spill.blocks, stretches)):
        if len(block) > room:
            parts, room = [*parts, []], PIECE_BYTES
        parts[-1].append(block)
        room -= len(block)
    for number, chunks in enumerate(parts):
        connection.call("append", session=session.id, piece=pieces.split(chunks)[0], is_first=not number)
        for chunk in chunks[-1:]:
            spill.release(chunk)


def attach(session: Session, name: str, data: Array) -> None:
    session.main.run(partial(_put, session, name, data))


def _put(session: Session, name: str, data: Array, connection: Connection) -> None:
    append(connection, session, [data])
    connection.call("put_attachment", session=session.id, name=name)


def fetch(session: Session, method: str = "attachment", **arguments: object) -> Array | None:
    """Downloads an attachment. It waits a little for one that a worker has been asked for."""

    def ask(connection: Connection) -> tuple[Array | None, bool]:
        reply = connection.call(method, (), ANY_SIZE, session=session.id, **arguments)
        return None if reply.piece is None else connection.take(reply.piece), reply.is_coming

    for _ in range(_TRIES):
        data, is_coming = session.main.run(ask)
        if not is_coming:
            break
    return data


class SlotSender:
    """Uploads a session's slots on a connection of its own, so that no exchange waits behind them."""

    def __init__(self, session: Session) -> None:
        self._session, self._channel = session, session.open_channel()
        self._thread = ThreadPoolExecutor(1, "psserver-slots")
        self._last: Future[None] | None = None
        self.seconds: float | None = None  # that the last upload took

    @property
    def is_busy(self) -> bool:
        return self._last is not None and not self._last.done()

    def connect(self) -> None:
        """Connects in the background. On a busy link, each call of the handshake would queue behind blobs."""
        self._thread.submit(self._channel.run, lambda _: None, patience=0)

    def start(self, data: Array) -> None:
        """Begins an upload. One that fails is made up for by the next."""

        def send() -> None:
            began = time.monotonic()
            self._channel.run(partial(_put, self._session, OPTIMIZER, data), patience=0)
            self.seconds = time.monotonic() - began

        self._last = self._thread.submit(send)

    def finish(self) -> bool:
        """Waits for the uploads that were begun. Returns whether there was one since the last call."""
        last, self._last = self._last, None
        return last is not None and last.exception() is None


class SlotKeeper:
    def __init__(
        self,
        session: Session,
        replica: Replica,
        weight_bytes: int,
        clock: Callable[[], float],
        sender: SlotSender | None = None,
    ) -> None:
        self._session, self._replica, self._clock = session, replica, clock
        self._sender, self._sent_at = sender or SlotSender(session), clock()
        self._assumed_seconds = 2 * weight_bytes / _ASSUMED_RATE

    def is_due(self) -> bool:
        seconds = self._sender.seconds or self._assumed_seconds
        return self._clock() - self._sent_at >= max(_SHORTEST_SECONDS, seconds / _CHEAP)

    def send(self, *, waits: bool = False) -> None:
        """Copies the slots and begins to upload them, unless earlier ones are on their way."""
        if not self._sender.is_busy:
            self._sent_at, data = self._clock(), self._replica.slots()
            self._sender.start(np.zeros(0, np.uint8) if data is None else data)
        if waits:
            self._sender.finish()

    def load(self) -> None:
        if (data := fetch(self._session, name=OPTIMIZER)) is not None and len(data):
            self._replica.load_slots(data)

    def catch_up(self) -> None:
        """Loads them for a worker that has missed some training. They may be too old for their momentum to hold."""
        self.load()
        self._replica.drop_momentum()
