"""Tells the ps that this process is alive, however long a step takes, and carries its stopwatch.

It also tells what the training thread cannot: that it hangs in a callback, or has ended by diverging.
"""

import contextlib
import gc
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

import idl
from psserver.client.connection import Connection
from psserver.client.session import Session
from psserver.errors import Diverged, PSError

_HOOK = re.compile(r"on_\w+_(begin|end)")
_OUTER_FRAMES, _INNER_FRAMES = 4, 4


def _stack_of(thread: int) -> list[FrameType]:
    """Lists another thread's frames, the outermost first."""
    # Python 3.11 may collect garbage while it makes a frame's object. If the thread returns meanwhile, it crashes.
    collects = gc.isenabled()
    gc.disable()
    try:
        innermost = sys._current_frames().get(thread)
        return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []
    finally:
        if collects:
            gc.enable()


class CallbackWatch:
    """Finds, from another thread, the callback that the thread that made it stays in."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._thread, self._clock = threading.get_ident(), clock
        self._hook: FrameType | None = None  # each call has its own frame, which tells one long call from many
        self._since = 0.0

    def look(self) -> idl.Callback | None:
        """Describes the call of a hook that was under way at the last look too."""
        frames = _stack_of(self._thread)
        hooks = [frame for frame in frames if _HOOK.fullmatch(frame.f_code.co_name)]
        if not hooks or hooks[0] is not self._hook:
            self._hook, self._since = hooks[0] if hooks else None, self._clock()
            return None
        own = next((hook for hook in hooks if not hook.f_code.co_qualname.startswith("CallbackList.")), hooks[0])
        places = [
            f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} in {frame.f_code.co_name}"
            for frame in frames[frames.index(own) :]
        ]
        if len(places) > _OUTER_FRAMES + _INNER_FRAMES:
            places[_OUTER_FRAMES:-_INNER_FRAMES] = ["..."]
        return idl.Callback(name=own.f_code.co_qualname, seconds=self._clock() - self._since, stack=" > ".join(places))


@contextlib.contextmanager
def beating(session: Session, report: Callable[[], idl.Report], timeout: float) -> Iterator[None]:
    channel, stopped, watch = session.open_channel(), threading.Event(), CallbackWatch()

    def call(connection: Connection) -> None:
        latest = report()
        latest.callback = watch.look()
        connection.call("heartbeat", session=session.id, report=latest, spans=session.stopwatch.take_spans())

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
    except Diverged as error:
        cause = f"{session.name}: {error}"
        with contextlib.suppress(PSError):
            channel.run(lambda c: c.call("report_ending", ending=idl.Ending.DIVERGED, cause=cause), patience=0)
        raise
    finally:
        stopped.set()
