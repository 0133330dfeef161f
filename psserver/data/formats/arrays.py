"""Reads NumPy's .npz and .npy files, and checks arrays that a function gives. Nothing is unpickled."""

import io
import struct
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from psserver.data import spool
from psserver.data.files import File, check_unpacked, reading
from psserver.data.samples import Samples
from psserver.errors import InputError, first_line
from psserver.tensors import spill
from psserver.tensors.layout import Array

_X, _Y = ("x", "images", "features", "data", "arr_0"), ("y", "labels", "targets", "target", "arr_1")


def recognises(file: File, head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY") or (head.startswith(b"PK\3\4") and b".npy" in head[:300])


def _npy(data: Array) -> Array:
    npy, head = np.lib.format, io.BytesIO(data[: 1 << 16].tobytes())
    header = npy.read_array_header_1_0 if npy.read_magic(head) == (1, 0) else npy.read_array_header_2_0
    shape, fortran_order, dtype = header(head)
    if dtype.hasobject:
        raise ValueError("it holds Python objects, which only allow_pickle could read; save numbers or strings")
    values = spool.viewed(data[head.tell() :], shape[::-1] if fortran_order else shape, dtype)
    return values.T if fortran_order else values


def _member(file: File, archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Array:
    if entry.compress_type != zipfile.ZIP_STORED:
        return _npy(spool.collect(spool.byte_blocks(archive.open(entry))))
    place = spill.zip_member(whole := file.whole(), entry)
    data = whole[place.start : place.stop]
    if zlib.crc32(data.data) != entry.CRC:
        raise ValueError(f"{entry.filename} does not match its checksum")
    return _npy(data)


def _arrays(file: File, splits: Sequence[str], *wanted: Sequence[str]) -> list[Array]:
    """Reads an array for each wanted set of names, from the first split that has one. "" is the unnamed split."""
    with reading(file, ValueError, struct.error), file.open(seekable=True) as stream:
        if stream.read(2) != b"PK":
            entries, found = {"x": zipfile.ZipInfo()}, [_npy(file.whole())]
        else:
            archive, found = zipfile.ZipFile(stream), []
            entries = {entry.filename.lower().removesuffix(".npy"): entry for entry in archive.infolist()}
            check_unpacked(sum(entry.file_size for entry in entries.values()), stream.seek(0, io.SEEK_END))
            for names in wanted:
                keys = [f"{a}_{b}".strip("_") for split in splits for n in names for a, b in ((n, split), (split, n))]
                found += [_member(file, archive, entries[key]) for key in [key for key in keys if key in entries][:1]]
    if len(found) < len(wanted) and (found or "" in splits):
        raise InputError(f"{file} holds {', '.join(entries)}; expected an .npz of x and y, or x_train and y_train")
    return found


def checked(source: object, x: Any, y: Any) -> Samples:
    if is_sparse := hasattr(x, "tocsr"):
        from psserver.data.sparse import SparseRows
    try:
        x, y = SparseRows.of(x) if is_sparse else np.asarray(x), np.asarray(y)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: x and y must be arrays ({first_line(error)})") from None
    if x.dtype.kind not in "biuf" or x.ndim < 2 or 0 in x.shape[1:]:
        raise InputError(f"{source}: x is {x.dtype} {x.shape}, expected numbers with a row for each sample")
    if y.shape[:1] != (x.shape[0],) or not y.size:
        raise InputError(f"{source}: y has shape {y.shape}, expected one label for each of {x.shape[0]:,} samples")
    y = y.astype(str) if y.dtype.hasobject else y
    return Samples(x, y.reshape(-1) if y.size == x.shape[0] else y, y.shape[1:])


def read(files: Sequence[File], schema: object) -> Samples:
    """Reads the training arrays or, given the training schema, the test arrays."""
    splits = ("test" if schema else "train", "")
    return Samples.joined((file, checked(file, *_arrays(file, splits, _X, _Y))) for file in files)


def own_test(files: Sequence[File]) -> Samples | None:
    """Reads the test arrays that training files may hold."""
    parts = [(file, checked(file, *pair)) for file in files if (pair := _arrays(file, ("test",), _X, _Y))]
    return Samples.joined(parts) if parts else None


def inputs(file: File, schema: object) -> Array:
    return _arrays(file, ("", "test"), _X)[0]
