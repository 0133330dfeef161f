"""Coverage-guided fuzzing with atheris: `python -m benchmarks.fuzz frame|blob|checkpoint -max_total_time=60`.

A parser may return or raise PSError. Checksums are made good, or no input would get past them.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
import xxhash

with atheris.instrument_imports(include=["psserver"]):
    import idl
    from psserver.errors import PSError
    from psserver.storage import checkpoint
    from psserver.tensors.layout import Array, Layout, Tensor
    from psserver.wire import blobs, messages, pieces
    from psserver.wire.codecs import CODECS

from tests.psserver.wire.test_codecs import sealed
from tests.psserver.wire.test_messages import HEARTBEAT, INITIALIZE, bounded
from tests.sockets import Bytes, framed, parse

LAYOUT = Layout([Tensor("w", (300,), "float32")])
VALUES: Array = np.linspace(-1, 1, 300, dtype=np.float32)
BODIES = [
    cls
    for service in (idl.Store, idl.Predict, idl.Shards)
    for cls in vars(service).values()
    if hasattr(cls, "thrift_spec")
]


def frame(data: bytes) -> None:
    parse(Bytes(framed(data[1:])), BODIES[data[0] % len(BODIES)], pieces.Assembly(bounded))


def blob(data: bytes) -> None:
    section, codec = sealed(data[1:]), list(CODECS)[data[0] % len(CODECS)]
    blobs.decode(LAYOUT, [idl.Section(tensor=0, size=len(section), codec=codec, dithered=data[0] > 127)], section)


def saved(data: bytes) -> None:
    checkpoint.read(io.BytesIO(data + xxhash.xxh3_128_digest(data)))


def seeds(target: str) -> list[bytes]:
    if target == "frame":
        header = messages.Header("m", 1, 1)
        return [
            bytes([BODIES.index(type(b))]) + b"".join(messages.serialize(header, b)) for b in (HEARTBEAT, INITIALIZE)
        ]
    if target == "blob":
        return [bytes([i]) + blobs.encode(0, VALUES, codec).joined()[:-8].tobytes() for i, codec in enumerate(CODECS)]
    file = io.BytesIO()
    checkpoint.write(checkpoint.Checkpoint({"step": 1}, [VALUES[:3], np.array(7), np.zeros((0, 2))]), file)
    return [file.getvalue()[:-16]]


def main() -> None:
    target, *options = sys.argv[1:]
    parser = {"frame": frame, "blob": blob, "checkpoint": saved}[target]

    def one(data: bytes) -> None:
        with contextlib.suppress(PSError):
            parser(data or b"\0")

    corpus = tempfile.mkdtemp(prefix="psserver-fuzz-")
    for index, seed in enumerate(seeds(target)):
        Path(corpus, str(index)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], "-timeout=5", "-rss_limit_mb=1024", f"-artifact_prefix={corpus}/", *options, corpus], one
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
