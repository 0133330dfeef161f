"""One daemon as a child process, which cannot outlive its launcher."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from psserver.config.commands import ERROR_MARK, LIFELINE_VARIABLE

PS, WORKER, SCRIPT = "psserver.server.command", "worker.command", "psserver.launch.script"

_HEARTBEAT_SECONDS = 2.0


def python(module: str, *arguments: str) -> list[str]:
    """Makes the command that runs a module. Without -P, a worker.py in the current folder would replace ours."""
    return [sys.executable, "-P", "-m", module, *arguments]


class Process:
    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        log_file: Path,
        on_line: Callable[[str], None] = lambda _: None,
        first_line: str | None = None,
        *,
        attached: bool = False,
        stopped_seconds: float | None = None,
    ) -> None:
        """Starts it. An `attached` one writes where the launcher does, and keeps no log.

        After `first_line`, its input gets an empty line as a heartbeat. If a signal has stopped it for
        `stopped_seconds`, `poll` kills it.
        """
        self.log_file, self._on_line = log_file, on_line
        self._stopped_seconds, self._is_frozen = stopped_seconds, False
        self._stopped_at: float | None = None
        self._last_lines: deque[str] = deque(maxlen=20)
        # Its own session, so that Ctrl-C reaches only the launcher, which then ends things in order.
        self._child = subprocess.Popen(
            command,
            env={**os.environ, **environment, LIFELINE_VARIABLE: "1", "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=None if attached else subprocess.PIPE,
            stderr=None if attached else subprocess.STDOUT,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, args=(self._child,), daemon=True)
        self._reader.start()
        self._input_ended = threading.Event()
        threading.Thread(target=self._write, args=(first_line,), daemon=True).start()

    def _write(self, line: str | None) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(OSError), self._child.stdin as pipe:  # it may end first
            while line is not None:
                pipe.write(line.encode() + b"\n")
                pipe.flush()
                line = None if self._input_ended.wait(_HEARTBEAT_SECONDS) else ""
            self._input_ended.wait()

    @property
    def has_printed(self) -> bool:
        return bool(self._last_lines)

    def end_input(self) -> None:
        self._input_ended.set()

    def _read(self, child: subprocess.Popen[bytes]) -> None:
        if child.stdout is None:
            return
        with child.stdout:
            for data in child.stdout:
                with contextlib.suppress(OSError), self.log_file.open("ab") as log:  # a full disk stops nothing
                    log.write(data)
                self._last_lines.append(line := data.decode(errors="replace").rstrip())
                if ERROR_MARK not in line:
                    with contextlib.suppress(OSError):
                        self._on_line(line)

    def poll(self, seconds: float = 0) -> int | None:
        """Waits this long for its end. Returns the exit status once it has ended and all that it printed is read."""
        if (was_running := self._child.returncode is None) and self._stopped_seconds is not None:
            self._kill_if_stopped_for(self._stopped_seconds)
        try:
            status = self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        if was_running and status:  # a loader's processes outlive a script that is killed
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._reader.join(5)
        self.end_input()
        return status

    def _kill_if_stopped_for(self, seconds: float) -> None:
        """Asks the kernel, which tells a stopped process from a busy one. A missing heartbeat does not."""
        has_changed, change = os.waitpid(self._child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if has_changed:
            self._stopped_at = time.monotonic() if os.WIFSTOPPED(change) else None
            if os.WIFEXITED(change) or os.WIFSIGNALED(change):
                self._child.returncode = os.waitstatus_to_exitcode(change)
        elif self._stopped_at is not None and time.monotonic() - self._stopped_at > seconds:
            self._is_frozen = True
            self.kill()

    def cause(self) -> str:
        """Says in one line why it ended."""
        status = self._child.returncode
        if self._is_frozen:
            return f"frozen by a signal for {self._stopped_seconds:g} s"
        if status < 0:
            return f"killed by {next((s.name for s in signal.Signals if s == -status), -status)}"
        for line in reversed(self._last_lines):
            if ERROR_MARK in line and not line.startswith("srun"):
                return line.partition(ERROR_MARK)[2]
        return f"{self._last_lines[-1]} (see {self.log_file})" if self._last_lines else f"exit status {status}"

    def terminate(self) -> None:
        self._child.terminate()
        self._child.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        """Kills it, with whatever it has started."""
        if self._child.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.pid, signal.SIGKILL)
        self._child.wait()
        self.end_input()
