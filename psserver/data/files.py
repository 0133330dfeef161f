"""The files under a folder, archive or glob, and their bytes and lines, whether compressed or not."""

import bz2
import contextlib
import glob
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import IO, Any, BinaryIO

import numpy as np

from psserver import limits
from psserver.data import spool
from psserver.errors import InputError, first_line

_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b\x08": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda raw: _Zstd(raw),
}
PACKED_SUFFIX = re.compile(r"\.(gz|bz2|xz|zst|zstd)$")
_LINES_IN_A_CELL = 1000


@dataclass(frozen=True, slots=True)
class File:
    path: Path
    parts: tuple[str, ...]  # of its path below the source
    content: memoryview | None = field(default=None, compare=False)  # of a member of an archive
    label: str | None = None  # of a picture that a table lists

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return PACKED_SUFFIX.sub("", self.path.name.lower())

    @contextlib.contextmanager
    def open(self) -> Iterator[BinaryIO]:
        with _reading(self.path), self.path.open("rb") if self.content is None else _stream(self.content) as raw:
            head = raw.read(6)
            raw.seek(0)
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if head.startswith(magic)), None)
            yield raw if unpack is None else io.BufferedReader(_Unpacked(unpack(raw), raw))

    def read(self, count: int = -1) -> bytes:
        with self.open() as stream:
            return stream.read(count)

    @contextlib.contextmanager
    def _text(self) -> Iterator[IO[str]]:
        try:
            with self.open() as stream:
                yield io.TextIOWrapper(stream, json.detect_encoding(self.read(4)), newline="")
        except UnicodeError:
            raise InputError(f"{self} is not UTF-8 text, and its encoding cannot be known; save it as UTF-8") from None

    def _line(self, text: IO[str]) -> str:
        if len(line := text.readline(limits.LINE_BYTES + 1)) > limits.LINE_BYTES:
            raise InputError(f"{self} has a line of over {limits.LINE_BYTES:,} characters; is it a table?")
        return line

    def text_lines(self) -> Iterator[str]:
        with self._text() as text:
            while line := self._line(text):
                yield line

    def text_blocks(self, line: int, size: int) -> Iterator[tuple[int, bytes]]:
        """From this line on, as UTF-8, each with its first line's number. None ends within quotes."""
        with self._text() as text:
            for _ in range(line - 1):
                self._line(text)
            while block := text.read(size):
                parts = [block, self._line(text)]
                quotes = sum(part.count('"') for part in parts if '"' in part)
                while quotes % 2 and len(parts) < _LINES_IN_A_CELL:
                    parts.append(self._line(text))
                    quotes += parts[-1].count('"')
                yield line, (data := "".join(parts).encode())
                line += int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) or data.count(b"\r")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered from 1, without blank lines and comments."""
        for number, line in enumerate(self.text_lines(), 1):
            if (stripped := line.strip(" \t\r\n\x1a\xa0")) and not stripped.startswith("#"):
                yield number, stripped


def check_unpacked(size: int, packed: int) -> None:
    if size > max(limits.UNPACKED_BYTES, limits.UNPACKED_RATIO * packed):
        raise OSError(f"{packed:,} of its bytes unpack to over {limits.UNPACKED_RATIO} times as many; unpack it first")


class _Unpacked(io.RawIOBase):
    def __init__(self, stream: Any, packed: BinaryIO) -> None:
        self._stream, self._packed = stream, packed

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        while whence == io.SEEK_END and self.read(spool.BLOCK_BYTES):
            pass
        return int(self._stream.seek(offset, io.SEEK_CUR if whence == io.SEEK_END else whence))

    def readinto(self, target: Any) -> int:
        count: int = self._stream.readinto(memoryview(target)[: spool.BLOCK_BYTES])
        check_unpacked(self._stream.tell(), self._packed.tell())
        return count


class _Zstd:
    """zstandard's own reader takes a file that is cut short for whole."""

    def __init__(self, raw: BinaryIO) -> None:
        import pyarrow as pa

        self._stream, self._at = pa.CompressedInputStream(raw, "zstd"), 0

    def readinto(self, target: Any) -> int:
        self._at += (count := int(self._stream.readinto(target)))
        return count

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int) -> int:
        if (offset, whence) not in ((0, io.SEEK_CUR), (self._at, io.SEEK_SET)):
            raise OSError("a file of this kind cannot be read through zstd; unpack it first")
        return self._at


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
        with File(root, ()).open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            yield from _unpacked(root, ((m.name, s) for m in tar if m.isfile() and (s := tar.extractfile(m))))
    elif head.startswith(b"PK\3\4"):
        with zipfile.ZipFile(root) as archive:
            names = [name for name in archive.namelist() if not name.endswith("/")]
            check_unpacked(sum(entry.file_size for entry in archive.infolist()), root.stat().st_size)
            if "[Content_Types].xml" in names or "mimetype" in names or all(name.endswith(".npy") for name in names):
                yield File(root, ())  # a spreadsheet or an .npz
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


def spooled(found: Sequence[File]) -> list[File]:
    """With their content, so that they outlive their folder."""
    copies = _unpacked(Path(), ((file.name, io.BytesIO(file.read())) for file in found))
    return [replace(file, content=copy.content) for file, copy in zip(found, copies, strict=True)]


def _walk(folder: Path, parts: tuple[str, ...], above: frozenset[Path]) -> Iterator[File]:
    """Follows links, which are how people assemble class folders, but not in a circle."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if path.is_dir():
                yield from _walk(path, (*parts, path.name), above | {real})
            else:
                yield File(path, (*parts, path.name))
