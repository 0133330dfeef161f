"""A daemon that runs as an engine's task, whose result is its exit status and its log."""

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path

from psserver.errors import first_line
from psserver.launch.node import Outcome


def cause_in(error: Exception) -> str:
    """Engines wrap the cause in a traceback, of which it is the last error."""
    lines = [line.strip() for line in str(error).splitlines() if "Error: " in line or "Exception: " in line]
    lines = [line for line in lines if "Error: " in line] or lines
    return lines[-1][:300] if lines else first_line(error)


class EngineTask:
    def __init__(self, result: Callable[[], Outcome], cancel: Callable[[], None], log_file: Path) -> None:
        """`result` waits, and raises if the engine lost the task."""
        self._cancel, self._log_file = cancel, log_file
        self._outcome: Outcome | None = None
        self._thread = threading.Thread(target=self._await, args=(result,), daemon=True)
        self._thread.start()

    def _await(self, result: Callable[[], Outcome]) -> None:
        try:
            outcome = result()
        except Exception as error:
            outcome = Outcome(1, cause_in(error), f"{error}\n".encode())
        with contextlib.suppress(OSError), self._log_file.open("ab") as log:
            log.write(outcome.log)
        self._outcome = outcome

    def poll(self, seconds: float = 0) -> int | None:
        self._thread.join(seconds)
        return None if self._outcome is None else self._outcome.status

    def cause(self) -> str:
        assert self._outcome is not None
        return self._outcome.cause

    def terminate(self) -> None:
        """The ps tells it to stop. Cancelling it would lose its log."""

    def kill(self) -> None:
        if self._outcome is None:
            with contextlib.suppress(Exception):  # the engine itself may be gone
                self._cancel()
            self._thread.join(10)
