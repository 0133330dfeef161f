"""One host as the launcher sees it, through the system's ssh."""

import contextlib
import importlib.metadata
import json
import secrets
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

import xxhash

from psserver.config import gpus
from psserver.config.spec import Address
from psserver.errors import PSError, first_line
from psserver.launch import host, mirror
from psserver.launch.bundle import Bundle

LOST = 255  # ssh's own exit status

# BatchMode turns each question into a failure, so it loosens no check.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=10", "ServerAliveInterval=3", "ServerAliveCountMax=3")
_MODULE = "psserver.launch.host"
_ENVIRONMENT = ".psserver"  # in a host's home folder
_NOT_FOUND = 97
_FIND_AND_CHECK = (
    'test $# = 1 || set -- "$@" "$(dirname "$(command -v psctl)")/python" python3; for p; do '
    f'"$p" -P -m {_MODULE} is "$0" </dev/null 2>/dev/null && exec "$p" -P -m {_MODULE} check; done; exit {_NOT_FOUND}'
)


class Tunnel(NamedTuple):
    """A port on a host's loopback that ssh carries to an address here."""

    entrance: Address
    target: Address

    @classmethod
    def to(cls, target: Address) -> "Tunnel":
        """Draws a new port each time, below those that systems hand out: a cut link leaves the last one taken."""
        return cls(Address("127.0.0.1", 20000 + secrets.randbelow(12000)), target)

    def flags(self, *, is_required: bool) -> list[str]:
        return ["-R", f"{self.entrance}:{self.target}", *["-o", "ExitOnForwardFailure=yes"] * is_required]


class Host:
    def __init__(self, destination: str) -> None:
        self.destination, self.name = destination, destination.removeprefix("ssh://").rpartition("@")[2]
        own = socket.gethostname()
        self.is_here = destination in ("localhost", own, own.partition(".")[0])
        self.python, self.mirror, self.gpus = sys.executable, "", 0
        self.reaches: list[str] = []
        self.absent: list[str] = []
        self.sent: list[str] = []
        self._linked: list[str] = []
        self._free = 0
        # Hosts may share a home folder, and several machines may launch on one host.
        self._key = xxhash.xxh3_64_hexdigest(f"{own} {destination}".encode(errors="replace"))

    def command(self, *words: str, greets: bool = False, flags: Sequence[str] = ()) -> list[str]:
        """Makes the ssh command that runs `words` there. One that `greets` prints a line once it has logged in."""
        options = (word for option in _OPTIONS for word in ("-o", option))
        return [
            "ssh",
            "-T",
            *options,
            *flags,
            "--",
            self.destination,
            "echo logged in; " * greets + f"exec {shlex.join(words)}",
        ]

    def address(self) -> str:
        """Looks up the host's address in the user's ssh configuration."""
        found = subprocess.run(["ssh", "-G", "--", self.destination], capture_output=True, text=True, input="")
        lines = (line.removeprefix("hostname ") for line in found.stdout.splitlines() if line.startswith("hostname "))
        return next(lines, self.name)

    def check(self, bundle: Bundle, addresses: dict[str, int], python: str | None, flags: Sequence[str] = ()) -> None:
        """Learns what the host has. The error says what is wrong, without the host's name."""
        if self.is_here:
            self.gpus, self.reaches = len(gpus.visible()), list(addresses)
            return
        pythons, version = [python] if python else [sys.executable, f"{_ENVIRONMENT}/bin/python"], host.version()
        request = self._request(bundle=vars(bundle), addresses=list(addresses.items()))
        command = self.command("sh", "-c", _FIND_AND_CHECK, version, *pythons, flags=flags)
        result = subprocess.run(command, input=request, capture_output=True)
        answers = list(_answers(iter(result.stdout.splitlines())))
        if result.returncode == _NOT_FOUND:
            other = answers and f"has psserver {answers[0]['version']}, and this machine has {version}"
            raise PSError(f"{other or 'has no psserver, or an older one'}; install it with: {self._installation()}")
        if result.returncode or not answers:
            raise PSError(self._explain(result.returncode, result.stderr))
        found = answers[-1]
        self.python, self.mirror, self.gpus, self._free = found["python"], found["mirror"], found["gpus"], found["free"]
        self.reaches, self.absent = found["reaches"], found["absent"]
        for path, digest in found["missing"].items():
            if path in bundle.files:
                (self._linked if digest and digest == mirror.digest(path) else self.sent).append(path)

    def shortfall(self, bundle: Bundle) -> tuple[int, int] | None:
        """Returns the bytes that the host needs and those that it has, if it has too few."""
        needed = sum(bundle.files[path][0] for path in self.sent)
        return (needed, self._free) if needed > self._free else None

    def send(self, bundle: Bundle, on_bytes: Callable[[int], object]) -> None:
        with self._calling("receive", bundle=vars(bundle), linked=self._linked, sent=self.sent) as (target, _):
            for path in self.sent:
                with Path(path).open("rb") as file:
                    mirror.copy_bytes(file, target, bundle.files[path][0], on_bytes)

    def fetch(self, roots: list[str]) -> list[str]:
        """Brings back what a script wrote in these folders."""
        with self._calling("send-back", roots=roots) as (target, source):
            files: mirror.Stamps = next(_answers(source), {"files": {}})["files"]
            for name, stamp in files.items():
                if ".." in Path(name).parts or not any(Path(name).is_relative_to(root) for root in roots):
                    raise OSError(f"it offers {name!r}, which is outside the job's folders")
                mirror.receive_file(source, Path(name), stamp)
            target.write(b"\n")
        return list(files)

    def _request(self, **fields: Any) -> bytes:
        return json.dumps({"key": self._key, **fields}).encode() + b"\n"

    @contextlib.contextmanager
    def _calling(self, action: str, **fields: Any) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        command, cause = self.command(self.python, "-P", "-m", _MODULE, action), None
        with tempfile.TemporaryFile() as errors:
            try:
                with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as ssh:
                    assert ssh.stdin is not None and ssh.stdout is not None
                    ssh.stdin.write(self._request(**fields))
                    ssh.stdin.flush()
                    yield ssh.stdin, ssh.stdout
                    ssh.communicate()
            except BrokenPipeError:
                pass  # its standard error says why
            except OSError as error:
                cause = f"{error.filename or 'the copy failed'}: {first_line(error)}"
            if cause or ssh.wait():
                errors.seek(0)
                raise PSError(f"{self.name}: {cause or self._explain(ssh.returncode, errors.read())}")

    def _explain(self, status: int, errors: bytes) -> str:
        words = (errors.decode(errors="replace").strip().splitlines() or [f"exit status {status}"])[-1][:300]
        if status != LOST:
            return f"failed: {words}"
        return f"is unreachable ({words}); `ssh {shlex.quote(self.destination)} true` must work with no question asked"

    def _installation(self) -> str:
        """Makes a command that installs this machine's psserver there, from wherever this one came."""
        records = (
            package.read_text("direct_url.json") for package in importlib.metadata.distributions(name="psserver")
        )
        origin, version = json.loads(next(filter(None, records), "{}")), importlib.metadata.version("psserver")
        url, ssh = origin.get("url", ""), ["ssh", "--", self.destination]
        pip = f"python3 -m venv {_ENVIRONMENT} && {_ENVIRONMENT}/bin/pip install"
        if not url.startswith("file:"):
            commit = origin.get("vcs_info")
            source = f"{commit['vcs']}+{url}@{commit['commit_id']}" if commit else url or f"psserver=={version}"
            return shlex.join([*ssh, f"{pip} --force-reinstall {shlex.quote(source)}"])
        path = Path(unquote(urlsplit(url).path))
        parts = [*host.PACKAGES, "setup.cfg", "pyproject.toml", "README.md", "LICENSE"]
        folder, names, what = (path, parts, ".") if path.is_dir() else (path.parent, [path.name], "*")
        there = f'd=$(mktemp -d) && tar -xC "$d" && {pip} --force-reinstall "$d"/{what}'
        return f"{shlex.join(['tar', '-cC', str(folder), *names])} | {shlex.join([*ssh, there])}"


def _answers(lines: Iterator[bytes]) -> Iterator[dict[str, Any]]:
    return (json.loads(line.removeprefix(host.MARK)) for line in lines if line.startswith(host.MARK))
