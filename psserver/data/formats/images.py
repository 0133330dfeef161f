"""A folder of images for each class, in any mix of sizes and formats that Pillow reads."""

import contextlib
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePath

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from psserver.config.form import Form
from psserver.data import spool
from psserver.data.files import File
from psserver.data.samples import Samples
from psserver.errors import InputError, first_line
from psserver.tensors.layout import Array

log = logging.getLogger(__name__)

LONGEST_SIDE = 128

# Named, because Pillow hands some other formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm", ".heic", ".avif")
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*")
_GREY = ("1", "L", "LA", "I;16")
_ORIENTATION = 0x0112


def recognises(file: File, head: bytes) -> bool:
    """By suffix too, so that a broken image is an error rather than a stray file."""
    return head.startswith(_MAGIC) or file.name.endswith(_SUFFIXES)


@contextlib.contextmanager
def _opened(file: File) -> Iterator[Image.Image]:
    with file.open() as stream:
        try:
            yield Image.open(stream, formats=_FORMATS)
        except UnidentifiedImageError:
            raise InputError(f"{file} is not a {', '.join(_FORMATS)} image; convert or remove it") from None
        except (ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read {file}: {first_line(error)}") from None


def _common_shape(files: Sequence[File]) -> tuple[int, int, int]:
    sizes: Counter[tuple[int, int]] = Counter()
    channels = 1
    for file in files:
        with _opened(file) as image:
            turned = image.getexif().get(_ORIENTATION, 1) in (5, 6, 7, 8)
            sizes[image.size if turned else (image.height, image.width)] += 1
            channels = channels if image.mode in _GREY else 3
    common = sizes.most_common(1)[0][0]
    height, width = (max(1, round(side * min(1, LONGEST_SIDE / max(common)))) for side in common)
    if resized := len(files) - sizes[height, width]:
        log.info("%d of %d images are resized to %d by %d", resized, len(files), width, height)
    return height, width, channels


def _pixels(shape: tuple[int, ...], file: File) -> Array:
    with _opened(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.mode == "I;16":
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.mode.startswith(("I", "F")):
            raise InputError(f"{file} has pixels of mode {image.mode}, which have no set range; save it with 8 bits")
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB" if shape[2:] == (3,) else "L")
        return np.asarray(image.resize((shape[1], shape[0]), Image.Resampling.BILINEAR)).reshape(shape)


def _image_shape(file: File, form: Form) -> tuple[int, ...]:
    if len(form.shape) < 2 or form.shape[2:] not in ((), (1,), (3,)):
        raise InputError(f"{file} is an image, but the training samples have shape {form.shape}")
    return form.shape


def read(files: Sequence[File], form: Form | None, label_column: str | None) -> tuple[Samples, Form]:
    depth = Counter(len(file.parts) for file in files).most_common(1)[0][0]
    for file in files:
        if len(file.parts) != depth:
            raise InputError(f"{file} is not in a class folder like the others; expected FOLDER/CLASS/IMAGE")
    if len(homes := {PurePath(*file.parts[:-2]) for file in files}) > 1:
        first, second = sorted(homes)[:2]
        raise InputError(f"there are class folders in both {first} and {second}; give one, or name them train and test")
    shape = _common_shape(files) if form is None else _image_shape(files[0], form)
    x = spool.collect(_pixels(shape, file)[None] for file in files)
    return Samples(x, np.array([file.path.parent.name for file in files])), Form(shape)


def inputs(file: File, form: Form) -> Array:
    return _pixels(_image_shape(file, form), file)[None]
