"""Finds the arrays in a file's bytes. Those that the ps has already need not travel again."""

import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

import idl
from psserver import limits
from psserver.tensors import spill
from psserver.tensors.layout import Array

SMALLEST = 1024  # bytes that are worth an excerpt


def members(archive: Array) -> dict[str, range]:
    """Finds where the files lie of a zip archive that compresses none."""
    with zipfile.ZipFile(spill.Reader(archive)) as opened:
        return {each.filename: spill.zip_member(archive, each) for each in opened.infolist()}


def _in_npz(data: Array) -> Iterator[range]:
    for member in members(data).values():
        (header_bytes,) = struct.unpack_from("<8xH", data.data, member.start)
        yield member[10 + header_bytes :]


def _digests(data: Array, places: Iterable[range]) -> dict[range, str]:
    largest = sorted((place for place in places if len(place) >= SMALLEST), key=len)[-limits.TENSORS :]
    return {place: spill.digest(data[place.start : place.stop]) for place in sorted(largest, key=lambda p: p.start)}


def of(file: Array, places: Iterable[range], slots: Array | None) -> list[idl.Excerpt]:
    """Describes the arrays at these places, in order. Each is zeros, one of the packed `slots`, or perhaps a tensor."""
    starts = {} if slots is None else {own: place.start for place, own in _digests(slots, _in_npz(slots)).items()}
    found = []
    for place, digest in _digests(file, places).items():
        is_zero = not any(
            np.frombuffer(block, np.uint8).any() for block in spill.blocks(file[place.start : place.stop])
        )
        found.append(excerpt := idl.Excerpt(start=place.start, size=len(place)))
        if not is_zero:
            excerpt.digest, excerpt.slots_start = digest, starts.get(digest)
    return found


def without(file: Array, excerpts: Sequence[idl.Excerpt]) -> list[Array]:
    """Gives the stretches of a file around these excerpts."""
    edges = [edge for each in excerpts for edge in (each.start, each.start + each.size)]
    return np.split(file, edges)[::2]
