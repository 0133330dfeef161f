"""Turns tensors into the sections of a blob, and a received blob back into tensors."""

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import idl
from psserver.errors import PSError
from psserver.tensors import buffers
from psserver.tensors.layout import Array, Layout, Tensor
from psserver.wire import pieces
from psserver.wire.codecs import ADDITIVE, CODECS, LOSSY, LOW_BIT, QUANTISED, TopK, corrections
from psserver.wire.codecs.dither import DITHERED, Rounding
from psserver.wire.codecs.lowbit import Quantised
from psserver.wire.codecs.planes import SectionReader, SectionWriter


class Encoded(NamedTuple):
    section: idl.Section
    chunks: list[memoryview]

    def joined(self) -> Array:
        return np.frombuffer(self.chunks[0] if len(self.chunks) == 1 else b"".join(self.chunks), np.uint8)


def codec_for(tensor: Tensor, wanted: int) -> int:
    """Chooses a tensor's codec. Statistics, integers and frozen tensors always travel exactly."""
    if tensor.nbytes == 0:
        return idl.Codec.RAW
    return idl.Codec.LOSSLESS if wanted in LOSSY and not tensor.tolerates_loss else wanted


def encode(position: int, values: Array, codec: int, steps: int = 1, marks: Array | None = None) -> Encoded:
    """Encodes one tensor. A raw section shares the memory of `values`, and top-k may stand for several `steps`.

    With `marks`, a boolean for each row of a matrix, `values` are those of the marked rows.
    """
    if codec == idl.Codec.RAW and marks is None:
        chunks = [buffers.bytes_of(values)]
    else:
        writer, codec = _marked(marks), idl.Codec.LOSSLESS if codec == idl.Codec.RAW else codec
        if values.size:
            (TopK(steps) if codec == idl.Codec.TOPK else CODECS[codec]).write(values.ravel(), writer)
        chunks = writer.seal()
    size, by_rows = sum(map(len, chunks)), marks is not None or None
    return Encoded(idl.Section(tensor=position, size=size, codec=codec, by_rows=by_rows), chunks)


def encode_dithered(
    position: int, values: Array, rounding: Rounding, marks: Array | None = None, base: Array | None = None
) -> Encoded:
    """Encodes a change, or the difference from `base`, by stochastic rounding. `marks` are as in `encode`."""
    writer, by_rows = _marked(marks), marks is not None or None
    if values.size:
        DITHERED[rounding.codec].write(values.ravel(), writer, rounding, None if base is None else base.ravel())
    return _sealed(writer, idl.Section(tensor=position, size=0, codec=rounding.codec, by_rows=by_rows, dithered=True))


def _marked(marks: Array | None) -> SectionWriter:
    writer = SectionWriter()
    if marks is not None:
        writer.compressed(np.packbits(marks))
    return writer


def encode_change(position: int, new: Array, old: Array, codec: int) -> Encoded:
    """Encodes a difference in four or two bits, without making it whole first."""
    LOW_BIT[codec].write(new.ravel(), writer := SectionWriter(), old.ravel())
    return _sealed(writer, idl.Section(tensor=position, size=0, codec=codec))


def encode_corrections(position: int, exact: Array, near: Array) -> Encoded:
    corrections.write(exact.ravel(), near.ravel(), writer := SectionWriter())
    return _sealed(writer, idl.Section(tensor=position, size=0, codec=idl.Codec.LOSSLESS, corrects=True))


def _sealed(writer: SectionWriter, section: idl.Section) -> Encoded:
    section.size = sum(map(len, chunks := writer.seal()))
    return Encoded(section, chunks)


def _is_change(section: idl.Section) -> bool:
    return section.codec in ADDITIVE or bool(section.corrects or section.dithered)


def read_into(out: Array, section: idl.Section, data: Array) -> None:
    reader, codec = SectionReader(data), (DITHERED if section.dithered else CODECS)[section.codec]
    if section.corrects:
        corrections.read(reader, out.reshape(-1))
    elif not section.by_rows:
        codec.read(reader, out.reshape(-1))
    elif len(ids := np.flatnonzero(np.unpackbits(reader.compressed(math.ceil(len(out) / 8)), count=len(out)))):
        codec.read(reader, (rows := out[ids]).reshape(-1))
        out[ids] = rows
    reader.finish()


def sent_by_rows(sections: Sequence[idl.Section]) -> set[int]:
    return {section.tensor for section in sections if section.by_rows}


def pack(encoded: Sequence[Encoded], *, reply: bool) -> tuple[idl.Blob, deque[idl.Piece]]:
    """Makes the blob, and its other pieces: those to fetch after a reply, or to stage before a call."""
    others = pieces.split(chunk for item in encoded for chunk in item.chunks)
    piece = others.popleft() if reply else others.pop()
    return idl.Blob(sections=[item.section for item in encoded], piece=piece), others


def pack_raw(arrays: Sequence[Array]) -> tuple[idl.Blob, deque[idl.Piece]]:
    """Packs all tensors in order, for a call."""
    return pack([encode(position, array, idl.Codec.RAW) for position, array in enumerate(arrays)], reply=False)


def bundle(arrays: Sequence[Array]) -> list[Encoded]:
    """Puts arrays raw and back to back, for a receiver that knows what they are."""
    chunks = list(map(buffers.bytes_of, arrays))
    return [Encoded(idl.Section(tensor=0, size=sum(map(len, chunks))), chunks)]


def unbundle(tensors: Sequence[Tensor], data: Array) -> list[Array]:
    ends = np.cumsum([tensor.nbytes for tensor in tensors])
    if ends[-1] != len(data):
        raise PSError(f"a shard's state has {len(data):,} bytes, expected {ends[-1]:,}")
    return [_viewed(content, tensor) for tensor, content in zip(tensors, np.split(data, ends[:-1]), strict=True)]


def _viewed(content: Array, tensor: Tensor) -> Array:
    array = content.view(tensor.dtype).reshape(tensor.shape)
    return array if array.flags.aligned else array.copy()


def largest_size(layout: Layout) -> int:
    """Gives a size that no codec's blob for this layout passes."""
    return layout.nbytes + layout.nbytes // 64 + 2048 * len(layout)


def decode(
    layout: Layout,
    sections: Sequence[idl.Section],
    data: Array,
    base: Sequence[Array] | None = None,
    *,
    overwrites: bool = False,
) -> dict[int, Array]:
    """Decodes to writable arrays by position, which take over `data`. A change is added to `base`, or else to zero.

    It is added to the base's own array if the caller says that it `overwrites`.
    """
    _check(layout, sections, len(data), repeats=base is not None)
    arrays = {s.tensor: base[s.tensor] for s in sections if overwrites and base is not None and _is_change(s)}
    for array in arrays.values():
        array.flags.writeable = True
    coded = list({section.tensor for section in sections if section.codec != idl.Codec.RAW} - arrays.keys())
    space = dict(zip(coded, buffers.allocate_tensors([layout[p] for p in coded]), strict=True)) if coded else {}
    for section in sections:
        position, tensor = section.tensor, layout[section.tensor]
        content, data = data[: section.size], data[section.size :]
        if section.codec == idl.Codec.RAW:
            arrays[position] = _viewed(content, tensor)
            continue
        if position not in arrays:
            arrays[position] = space[position]
            if _is_change(section) or section.by_rows:
                arrays[position][...] = 0 if base is None else base[position]
        with _naming(tensor):
            read_into(arrays[position], section, content)
    return arrays


class Lazy(NamedTuple):
    """A checked section of eight bits a value or fewer, which stays that small until it is added to something."""

    tensor: Tensor
    section: idl.Section
    content: Array

    @property
    def nbytes(self) -> int:
        return len(self.content)

    def parsed(self) -> Quantised:
        with _naming(self.tensor):
            reader, codecs = SectionReader(self.content), DITHERED if self.section.dithered else QUANTISED
            quantised = codecs[self.section.codec].parse(reader, math.prod(self.tensor.shape))
            reader.finish()
        return quantised

    def add_to(self, out: Array, weight: float = 1.0) -> tuple[float, float]:
        return self.parsed().add_to(out, weight)


def decode_lazily(
    layout: Layout, sections: Sequence[idl.Section], data: Array
) -> tuple[dict[int, Array], dict[int, Lazy]]:
    _check(layout, sections, len(data), repeats=False)
    arrays, lazy = dict[int, Array](), dict[int, Lazy]()
    for section in sections:
        tensor, content, data = layout[section.tensor], data[: section.size], data[section.size :]
        if section.codec not in QUANTISED or section.by_rows:
            arrays |= decode(layout, [section], content)
        else:
            lazy[section.tensor] = Lazy(tensor, section, content)
            lazy[section.tensor].parsed()
    return arrays, lazy


@contextlib.contextmanager
def _naming(tensor: Tensor) -> Iterator[None]:
    try:
        yield
    except PSError as error:
        raise PSError(f"the blob of tensor {tensor.name!r} is corrupt: {error}") from None


def _check(layout: Layout, sections: Sequence[idl.Section], size: int, *, repeats: bool) -> None:
    seen = set()
    for section in sections:
        tensor = layout.at(section.tensor)
        if section.tensor in seen and not (repeats and (section.codec in ADDITIVE or section.dithered)):
            raise PSError(f"the blob has tensor {tensor.name!r} twice")
        seen.add(section.tensor)
        if section.codec in LOSSY and not tensor.tolerates_loss:
            raise PSError(f"tensor {tensor.name!r} is {tensor.describe()}, which no lossy codec may carry")
        if section.corrects and not (repeats and tensor.tolerates_loss and section.codec == idl.Codec.LOSSLESS):
            raise PSError(f"the blob corrects tensor {tensor.name!r}, which only a download with `have` can")
        if section.dithered and section.codec not in DITHERED:
            raise PSError(f"tensor {tensor.name!r} is dithered, which only INT8 and INT4 can be")
        if section.by_rows and (len(tensor.shape) != 2 or section.codec == idl.Codec.RAW):
            raise PSError(f"tensor {tensor.name!r} is {tensor.describe()}; only a compressed matrix travels by rows")
        if section.size < 0 or (section.codec == idl.Codec.RAW and section.size != tensor.nbytes):
            raise PSError(
                f"tensor {tensor.name!r} has {section.size:,} bytes, "
                f"expected {tensor.nbytes:,} for {tensor.dtype} {tensor.shape}"
            )
    if (declared := sum(section.size for section in sections)) != size:
        raise PSError(f"the blob has {size:,} bytes, but its sections add up to {declared:,}")
