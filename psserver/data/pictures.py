"""Decodes pictures with Pillow, one at a time or a batch as it is needed."""

import contextlib
import functools
import logging
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from psserver.config.input_schema import InputSchema
from psserver.data.files import File, reading
from psserver.data.spool import LazyRows
from psserver.errors import InputError
from psserver.limits import MIB
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_ENDS = {"JPEG": b"\xff\xd9", "PNG": b"IEND"}
_ORIENTATION = 0x0112
_TAIL_BYTES, _CACHE_BYTES = 256, 512 * MIB

_decoders = ThreadPoolExecutor(min(8, os.cpu_count() or 1))


class Facts(NamedTuple):
    size: tuple[int, int]  # height and width, upright
    is_grey: bool
    is_deep: bool  # of 16 bits
    digest: int


@contextlib.contextmanager
def _opened(file: File) -> Iterator[tuple[Image.Image, BinaryIO]]:
    with reading(file, ValueError, SyntaxError, Image.DecompressionBombError), file.open(seekable=True) as stream:
        try:
            yield Image.open(stream, formats=_FORMATS), stream
        except UnidentifiedImageError:
            raise InputError(f"{file} is not a {', '.join(_FORMATS)} image") from None


def look(file: File, *, thoroughly: bool) -> Facts:
    """Finds a picture's facts, or that it is broken. It is decoded only if its end looks cut off, or if asked."""
    with _opened(file) as (image, stream):
        # Pillow has turned a TIFF's size already, and would decode a PNG to find its EXIF.
        exif = image.getexif() if image.format != "TIFF" and ("exif" in image.info or thoroughly) else {}
        size = image.size if exif.get(_ORIENTATION, 1) in (5, 6, 7, 8) else (image.height, image.width)
        stream.seek(max(0, (length := stream.seek(0, os.SEEK_END)) - _TAIL_BYTES))
        tail = stream.read()
        if thoroughly or _ENDS.get(str(image.format), b"") not in tail:
            image.load()
        is_deep = image.mode.startswith("I")
        return Facts(size, is_deep or image.mode in ("1", "L", "LA"), is_deep, xxhash.xxh3_64_intdigest(tail, length))


def pixels(file: File, schema: InputSchema) -> Array:
    if len(shape := schema.shape) < 2 or shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"{file} is an image, but the training samples have shape {shape}")
    with _opened(file) as (opened, _):
        if schema.pixel_bits:  # a JPEG decodes several times as fast at a fraction of its size
            opened.draft(None, (2 * max(shape[:2]),) * 2)
        return conformed(ImageOps.exif_transpose(opened), schema)


def conformed(image: Image.Image, schema: InputSchema) -> Array:
    """Gives a picture the size, channels and bits of the training data."""
    shape, size = schema.shape, (schema.shape[1], schema.shape[0])
    if image.mode.startswith(("I", "F")):
        if (levels := np.asarray(image)).dtype.kind == "f" or not 0 <= levels.min() <= levels.max() < 1 << 16:
            raise ValueError(f"it has pixels of mode {image.mode}, which have no set range; save it with 8 or 16 bits")
        if schema.pixel_bits == 16:
            resized = Image.fromarray(levels.astype(np.float32)).resize(size, Image.Resampling.BILINEAR)
            return np.array(np.rint(np.asarray(resized)), np.uint16).repeat(math.prod(shape[2:])).reshape(shape)
        image = Image.fromarray((levels >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB" if shape[2:] == (3,) else "L")
    values = np.asarray(image.resize(size, Image.Resampling.BILINEAR)).reshape(shape)
    return values * np.uint16(257) if schema.pixel_bits == 16 else values


def decoded_lazily(files: Sequence[File], schema: InputSchema) -> LazyRows:
    """Decodes batches as they are asked for. A set that fits the cache is decoded only once."""
    shape, dtype = (len(files), *schema.shape), np.dtype(np.uint16 if schema.pixel_bits == 16 else np.uint8)

    @functools.lru_cache(None if math.prod(shape) * dtype.itemsize <= _CACHE_BYTES else 0)
    def picture(row: int) -> Array:
        try:
            return pixels(files[row], schema)
        except InputError as error:
            if not schema.skips_bad_files:
                raise InputError(f"{error}; mend or remove it, or give --skip-bad-files") from None
            log.warning("warning: %s; it counts as a blank picture", error)
            return np.zeros(schema.shape, dtype)

    def batch(rows: Array | slice) -> Array:
        wanted = range(len(files))[rows] if isinstance(rows, slice) else rows.tolist()
        return np.fromiter(_decoders.map(picture, wanted), (dtype, schema.shape), len(wanted))

    return LazyRows(batch, shape, dtype)
