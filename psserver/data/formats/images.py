"""Reads pictures in a folder for each class, or with a table of their labels beside them."""

import logging
import os
import statistics
from collections import Counter
from collections.abc import Sequence

import numpy as np

from psserver.config.input_schema import InputSchema
from psserver.config.job import Job
from psserver.config.models import is_code
from psserver.data import pictures
from psserver.data.files import File
from psserver.data.pictures import Facts
from psserver.data.samples import Samples
from psserver.errors import InputError
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic", ".avif")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_LONGEST_BUILT_IN, _LONGEST_OWN = 128, 384  # sides, unless a flag or the model says otherwise
_FEW_FILES = 1000  # which are all decoded at the start
_LISTED = 20


def recognises(file: File, head: bytes) -> bool:
    """Goes by suffix too, so that a broken image is an error rather than a stray file."""
    return head.startswith(_MAGIC) or file.name.endswith(_SUFFIXES)


def _good(files: Sequence[File], *, skips: bool) -> dict[File, Facts]:
    good, broken = {}, []
    for file in files:
        try:
            good[file] = pictures.look(file, thoroughly=len(files) <= _FEW_FILES)
        except InputError as error:
            broken.append(str(error))
    listed = "; ".join(broken[:_LISTED]) + "; ..." * (len(broken) > _LISTED)
    if broken and not (skips and good):
        raise InputError(f"{len(broken):,} broken image(s): {listed}; mend or remove them, or give --skip-bad-files")
    if broken:
        log.warning("warning: %d broken image(s) are left out: %s", len(broken), listed)
    return good


def _size(sizes: Counter[tuple[int, int]], job: Job) -> tuple[int, int]:
    if job.image_size is not None:
        height, _, width = job.image_size.partition("x")
        return int(height), int(width or height)
    (common, most), (_, second) = [*sizes.most_common(2), (None, 0)][:2]
    if common is None or most == second or 4 * most < sizes.total():
        common = tuple(map(statistics.median_low, zip(*sizes.elements(), strict=True)))
    scale = min(1, (_LONGEST_OWN if is_code(job.model) else _LONGEST_BUILT_IN) / max(common))
    return max(1, round(common[0] * scale)), max(1, round(common[1] * scale))


def _folders(files: Sequence[File], known: Sequence[str]) -> list[str]:
    """Finds each one's class: the first folder in which their paths differ, as Keras has it."""
    depth = len(os.path.commonpath([file.path.parent for file in files]).rstrip("/").split("/"))
    paths, names = [str(file.path.parent).split("/") for file in files], set(known)
    if all(len(path) == depth for path in paths):  # one folder, which may lie deep in its class's
        return [next((part for part in reversed(path) if part in names), path[-1]) for path in paths]
    for file, path in zip(files, paths, strict=True):
        if len(path) == depth:
            raise InputError(f"{file} is not in a class folder like the others; expected FOLDER/CLASS/IMAGE")
    return [next((p for p in (*path[depth:], *reversed(path[:depth])) if p in names), path[depth]) for path in paths]


def _samples(good: dict[File, Facts], schema: InputSchema) -> Samples:
    files, listed = list(good), [file.label for file in good]
    x = pictures.decoded_lazily(files, schema)
    y = np.array(_folders(files, schema.folders) if None in listed else listed)
    if len(x) <= _FEW_FILES and (held := x.held()) is not x:
        return Samples(held, y, schema=schema)
    # A job of the first release has no pixel_bits, and a signature of its pixels.
    digests = np.array([facts.digest for facts in good.values()], np.uint64) if schema.pixel_bits else None
    return Samples(x, y, schema=schema, digests=digests)


def fit(train: Sequence[File], test: Sequence[File], job: Job) -> Samples:
    """Reads a new job's pictures, and chooses their size, channels and bits."""
    good = _good(train, skips=job.skip_bad_files)
    sizes, is_grey = Counter(facts.size for facts in good.values()), all(facts.is_grey for facts in good.values())
    (height, width), deep = _size(sizes, job), sum(facts.is_deep for facts in good.values())
    if resized := len(good) - sizes[height, width]:
        log.info("%d of %d images are resized to %d by %d; --image-size sets that", resized, len(good), width, height)
    if deep and not is_grey:
        log.warning("warning: %d image(s) of 16 bits are among colour ones, and keep only their top 8 bits", deep)
    folders = () if train[0].label is not None else tuple(sorted(set(_folders(list(good), ()))))
    shape, bits = (height, width, 1 if is_grey else 3), 16 if deep and is_grey else 8
    return _samples(good, InputSchema(shape, pixel_bits=bits, folders=folders, skips_bad_files=job.skip_bad_files))


def read(files: Sequence[File], schema: InputSchema) -> Samples:
    return _samples(_good(files, skips=schema.skips_bad_files), schema)


def inputs(file: File, schema: InputSchema) -> Array:
    return pictures.pixels(file, schema)[None]
