"""Tells the ps that this process is alive, however long a step takes, and carries its stopwatch."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import idl
from psserver.client.connection import Connection
from psserver.client.session import Session
from psserver.errors import PSError


@contextlib.contextmanager
def beating(session: Session, report: Callable[[], idl.Report], timeout: float) -> Iterator[None]:
    channel, stopped = session.open_channel(), threading.Event()

    def call(connection: Connection) -> None:
        connection.call("heartbeat", session=session.id, report=report(), spans=session.stopwatch.take_spans())

    def beat() -> None:
        while True:
            # The training loop meets the same trouble, and is the one to report it.
            with contextlib.suppress(PSError):
                channel.run(call, patience=0)
            if stopped.wait(min(1.0, timeout / 5)):
                return

    threading.Thread(target=beat, name="psserver-heartbeat", daemon=True).start()
    try:
        yield
    finally:
        stopped.set()
