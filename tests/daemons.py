"""The installed commands as real processes, and ways to wait on them."""

import json
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path

from psserver.config.addresses import free_address

PATIENCE = 240
ONE_THREAD = {"TF_NUM_INTRAOP_THREADS": "1", "TF_NUM_INTEROP_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def command(name, *arguments):
    return [str(Path(sys.executable).parent / name), *map(str, arguments)]


def run(name, *arguments, timeout=PATIENCE, **options):
    return subprocess.run(command(name, *arguments), capture_output=True, text=True, timeout=timeout, **options)


def capped(name, *arguments):
    """With 2 GiB of memory to write to, and 20 s of CPU."""
    caps = ["prlimit", f"--data={2 << 30}", "--cpu=20"]
    return subprocess.run([*caps, *command(name, *arguments)], capture_output=True, text=True, timeout=PATIENCE)


def assert_one_line(result, status, *words):
    assert result.returncode == status, result.stderr
    assert len(result.stderr.splitlines()) == 1, result.stderr
    for word in words:
        assert word in result.stderr


def until(condition, what="the condition"):
    """Poll for a state of another process."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        threading.Event().wait(0.005)
    return value


class Daemon:
    def __init__(self, name, arguments, folder, limits=None, before=()):
        self.lines = []
        self._changed = threading.Condition()
        self._ended = False
        self.process = subprocess.Popen(
            [*before, *command(name, *arguments)],
            cwd=folder,
            env=os.environ | ONE_THREAD,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for kind, value in (limits or {}).items():
            resource.prlimit(self.process.pid, kind, (value, resource.getrlimit(kind)[1]))
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                with self._changed:
                    self.lines.append(line)
                    self._changed.notify_all()
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    @property
    def output(self):
        return "".join(self.lines)

    def expect(self, text):
        with self._changed:
            self._changed.wait_for(lambda: text in self.output or self._ended, PATIENCE)
        assert text in self.output, self.output
        return self

    def wait(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self._ended, PATIENCE), self.output
        return self.process.wait()

    def signal(self, number):
        self.process.send_signal(number)

    def kill(self):
        self.process.kill()
        self.process.wait()


class Daemons:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def start(self, name, *arguments, limits=None, before=()):
        self._started.append(Daemon(name, arguments, self.folder, limits, before))
        return self._started[-1]

    def ps(self, *flags, address=None, out=None, **options):
        address = address or str(free_address())
        out = out or self.folder / f"out{len(self._started)}"
        daemon = self.start("ps-daemon", "--cluster-spec", address, "--out", out, *flags, **options)
        daemon.address, daemon.out, daemon.flags = address, out, flags
        return daemon

    def plain_store(self, *flags):
        """With capped memory, so that a runaway allocation fails the test rather than the machine."""
        cap = {resource.RLIMIT_AS: 3 << 29}
        return self.ps("--model", "none", "--learning-rate", 1, *flags, limits=cap).expect("listening on")

    def shards(self, count, *flags, first=None, out=None):
        """From one spec file, with the same flags for all."""
        addresses = [first or str(free_address()), *(str(free_address()) for _ in range(1, count))]
        (spec := self.folder / f"spec{len(self._started)}.json").write_text(json.dumps({"ps": addresses}))
        out = out or self.folder / f"out{len(self._started)}"
        return [
            self.ps(*flags, "--cluster-spec", spec, "--index", i, address=a, out=out) for i, a in enumerate(addresses)
        ]

    def again(self, ps, *flags):
        """The same ps command, started anew."""
        return self.ps(*ps.flags, *flags, address=ps.address, out=ps.out)

    def worker(self, ps, index, *flags):
        return self.start("worker-daemon", "--cluster-spec", ps.address, "--index", index, *flags)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for daemon in self._started:
            daemon.kill()
