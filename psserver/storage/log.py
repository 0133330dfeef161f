"""The write-ahead log's files. docs/guarantees.md gives the format.

A segment holds the records of consecutive steps of one generation. A mark beside the segments names the last version
that was acknowledged, which is how a log that has lost its end is told from one that a crash ended.
One thread at a time writes.
"""

import contextlib
import json
import mmap
import os
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import xxhash

import idl
from psserver.storage import places, remote
from psserver.storage.schema import Plain, Record, SavedStep
from psserver.tensors.layout import Version

MARK = "acknowledged"
SET_ASIDE = "set-aside"

_SEGMENT = re.compile(r"log-(\d+)-(\d+)\.wal")
_PREFIX = struct.Struct("<QQQ")  # the lengths of the header and of the blobs, and the XXH3-64 of both
_HEADER = re.compile(rb'\{"(?:entries|action)": ')


def folder_of(out: str, identity: str) -> Path:
    """Names the folder of a job's log. A remote store cannot be appended to, so its job's log is on this machine."""
    if not remote.is_url(out):
        return Path(out)
    return places.state_folder() / f"log-{xxhash.xxh3_64_hexdigest(os.fsencode(out.rstrip('/') + identity))}"


def _name(first: Version) -> str:
    return f"log-{first.generation}-{first.step:012}.wal"


def _segments(folder: Path) -> list[tuple[Version, Path]]:
    """Lists the segments, each with its first version, oldest first."""
    matches = filter(None, (_SEGMENT.fullmatch(path.name) for path in folder.glob("log-*")))
    return sorted((Version(int(match[1]), int(match[2])), folder / match[0]) for match in matches)


class Writer:
    def __init__(self, folder: Path, first: Version) -> None:
        self._file = (folder / _name(first)).open("wb")
        places.sync(folder)

    def append(self, records: Sequence[Record]) -> None:
        """Returns once they would survive a power cut. After a failure, the segment is as before and takes no more."""
        size = self._file.tell()
        try:
            self._append(records)
        except OSError:
            with contextlib.suppress(OSError):
                self._file.close()
            with contextlib.suppress(OSError):  # on a full disk, the next checkpoint needs the room
                os.truncate(self._file.name, size)
            raise

    def _append(self, records: Sequence[Record]) -> None:
        for record in records:
            header, digest = json.dumps(record.header).encode(), xxhash.xxh3_64()
            parts = [memoryview(header), *(blob.data for blob in record.blobs)]
            for part in parts:
                digest.update(part)
            self._file.write(_PREFIX.pack(len(header), sum(map(len, record.blobs)), digest.intdigest()))
            self._file.writelines(parts)
        self._file.flush()
        places.sync_open(self._file.fileno())
        if not os.fstat(self._file.fileno()).st_nlink:
            raise OSError("its file was deleted")

    def close(self) -> None:
        self._file.close()


def write_mark(folder: Path, safe: Version) -> None:
    """Notes a version that is on the disk already. The mark needs no sync: one that lags is still true."""
    descriptor = os.open(folder / MARK, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        os.write(descriptor, f"{safe.generation:020} {safe.step:020}\n".encode())
    finally:
        os.close(descriptor)


def read_mark(folder: Path) -> Version | None:
    with contextlib.suppress(OSError, ValueError):
        generation, step = map(int, (folder / MARK).read_bytes().split())
        return Version(generation, step)
    return None


class End(NamedTuple):
    """Where and how a log ends."""

    path: Path
    fault: str  # what is wrong with that file, if later steps should be there
    is_torn: bool = False  # in the middle of a record, as a crash leaves it
    last_seen: int = 0  # the last step that lies whole behind the damage


class Reader:
    """Gives the steps that follow a version, up to the first that is not whole. `end` then says what stopped it."""

    def __init__(self, folder: Path, after: Version) -> None:
        self._folder, self._after, self._due = folder, after, after.step + 1
        self.end = End(folder / _name(after._replace(step=self._due)), "is missing")

    def __iter__(self) -> Iterator[Record]:
        for first, path in _segments(self._folder):
            if first == self._after._replace(step=self._due):
                with path.open("rb") as file:
                    yield from self._records(path, file)

    def _records(self, path: Path, file: BinaryIO) -> Iterator[Record]:
        size = os.fstat(file.fileno()).st_size  # a running ps may append more
        with contextlib.suppress(OSError):  # a ps that was killed may not have synced what is now read
            places.sync_open(file.fileno())
        while (start := file.tell()) < size:
            if (record := _read_record(file, size)) is None or _step_of(record) != self._due:
                is_torn = record is None and file.tell() <= start + _PREFIX.size
                last_seen = _last_step_after(file, start + _PREFIX.size + 1, size)
                fault = "is cut short in" if is_torn and not last_seen else "is damaged at"
                self.end = End(path, f"{fault} step {self._due:,}", is_torn and not last_seen, last_seen)
                return
            self._due += 1
            yield record
        self.end = End(path, f"ends at step {self._due - 1:,}")


def _step_of(record: Record) -> int:
    return record.header["coordinator"]["step"]


def _last_step_after(file: BinaryIO, start: int, size: int) -> int:
    """Searches the rest of a damaged file for whole records. Returns the last one's step, or 0."""
    with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as content:
        headers = [match.start() for match in _HEADER.finditer(content, start)]
    for header in reversed(headers):
        file.seek(header - _PREFIX.size)
        if (record := _read_record(file, size)) is not None:
            return _step_of(record)
    return 0


def _read_record(file: BinaryIO, size: int) -> Record | None:
    """Reads a whole record. It reads no further than the prefix of one that passes the file's `size`."""
    if len(prefix := file.read(_PREFIX.size)) < _PREFIX.size:
        return None
    header_bytes, blob_bytes, checksum = _PREFIX.unpack(prefix)
    if header_bytes + blob_bytes > size - file.tell():
        return None
    digest = xxhash.xxh3_64(header := file.read(header_bytes))
    digest.update((blobs := np.fromfile(file, np.uint8, blob_bytes)).data)
    return Record(_step(json.loads(header)), [blobs]) if digest.intdigest() == checksum else None


def _step(header: Plain) -> SavedStep:
    """Reads a record's header. The first format has the uploads, and one action and rate for the whole step."""
    if "entries" not in header:
        last = {"action": header.pop("action"), "rate": header.pop("rate")}
        action = {idl.Action.APPLY: idl.Action.GATHER, idl.Action.MERGE: idl.Action.HOLD}.get(last["action"])
        header["entries"] = [
            {"action": action or last["action"], "rate": upload.pop("weight") or 0.0, "upload": upload}
            for upload in header.pop("uploads")
        ] + [last] * (action is not None)
    return cast(SavedStep, header)


def cut(folder: Path, checkpointed: Version) -> None:
    """Removes what a checkpoint holds. A new segment begins after each checkpoint's version."""
    for first, path in _segments(folder):
        if first <= checkpointed:
            path.unlink(missing_ok=True)


def set_aside(folder: Path) -> None:
    """Moves the whole log to where no ps reads or removes it."""
    for _, path in _segments(folder):
        (folder / SET_ASIDE).mkdir(exist_ok=True)
        path.rename(folder / SET_ASIDE / path.name)
    (folder / MARK).unlink(missing_ok=True)
