"""The files under a folder, archive or glob, and their bytes and lines, whether gzipped or not."""

import codecs
import contextlib
import glob
import gzip
import io
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO, Any, BinaryIO, cast

import numpy as np

from psserver.data import spool
from psserver.errors import InputError, first_line

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?])")  # but not a spreadsheet's error value
_READ_ERRORS = (OSError, EOFError, zlib.error, tarfile.TarError, zipfile.BadZipFile)


@dataclass(frozen=True)
class File:
    path: Path
    parts: tuple[str, ...]  # of its path below the source
    content: memoryview | None = field(default=None, compare=False)  # of a member of an archive

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return self.path.name.lower().removesuffix(".gz")

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with _reading(self.path), self.path.open("rb") if self.content is None else _stream(self.content) as raw:
            zipped = raw.read(3) == b"\x1f\x8b\x08"
            raw.seek(0)
            yield cast(BinaryIO, gzip.GzipFile(fileobj=raw) if zipped else raw)

    def read(self, count: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without blank lines and comments."""
        encoding = "utf-16" if self.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
        with self.open() as stream:
            for number, line in enumerate(io.TextIOWrapper(stream, encoding, errors="replace"), 1):
                if "\ufffd" in line or "\0" in line:
                    raise InputError(f"{self} line {number}: this is not UTF-8 text; save the file as UTF-8")
                if (stripped := line.strip(" \t\n\x1a\xa0")) and not _COMMENT.match(stripped):
                    yield number, line.rstrip("\n")


class _View(io.RawIOBase):
    """Unlike BytesIO, it does not copy what it is given."""

    def __init__(self, content: memoryview) -> None:
        self._content, self._at = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, len(self._content))[whence])
        return self._at

    def readinto(self, target: Any) -> int:
        data = self._content[self._at : self._at + len(target)]
        target[: len(data)] = data
        self._at += len(data)
        return len(data)


def _stream(content: memoryview) -> BinaryIO:
    return io.BufferedReader(_View(content))


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _READ_ERRORS as error:
        raise InputError(f"cannot read {path}: {first_line(error)}") from None


def matches(source: str) -> list[Path]:
    return [Path(source)] if Path(source).exists() else sorted(map(Path, glob.glob(source)))  # noqa: PTH207


def find(source: str) -> list[File]:
    """In an order that is the same on every machine."""
    found = []
    for root in matches(source):
        with _reading(root):
            found += sorted(filter(_is_wanted, _under(root)), key=lambda file: file.parts)
    return found


def _is_wanted(file: File) -> bool:
    return not any(part.startswith((".", "~$")) or part.lower() in _CLUTTER for part in file.parts)


def _under(root: Path) -> Iterator[File]:
    if root.is_dir():
        yield from _walk(root, (), frozenset())
        return
    head = File(root, ()).read(262)
    if head[257:] == b"ustar":
        with tarfile.open(root) as tar:
            yield from _unpacked(root, ((m.name, s) for m in tar if m.isfile() and (s := tar.extractfile(m))))
    elif head.startswith(b"PK\3\4"):
        with zipfile.ZipFile(root) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
            if "[Content_Types].xml" in names or "mimetype" in names:
                raise InputError(f"{root} is a spreadsheet or document; save it as CSV")
            if all(name.endswith(".npy") for name in names):
                yield File(root, ())  # an .npz
            else:
                yield from _unpacked(root, ((name, archive.open(name)) for name in names))
    else:
        yield File(root, ())


def _unpacked(root: Path, members: Iterable[tuple[str, IO[bytes]]]) -> Iterator[File]:
    contents, places = spool.Spool(), []
    for name, stream in members:
        start = contents.rows
        while block := stream.read(spool.BLOCK_BYTES):
            contents.append(np.frombuffer(block, np.uint8))
        places.append((name, slice(start, contents.rows)))
    data = contents.array().data if contents.rows else memoryview(b"")
    return (File(root / name.lstrip("/"), PurePath(name).parts, data[place]) for name, place in places)


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[File]:
    """Follows links, which are how people assemble class folders, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if path.is_dir():
                yield from _walk(path, (*parts, path.name), above | {real})
            else:
                yield File(path, (*parts, path.name))
