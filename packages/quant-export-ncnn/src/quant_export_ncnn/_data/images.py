"""Decode a photo of any common kind to upright 8-bit RGB."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .._errors import QuantizeError, one_line
from .._support import limits

SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".webp", ".avif", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pnm"),
}
# Photos too, so skipping them deserves a warning, but they cannot be read.
UNREADABLE_SUFFIXES = {
    *(".heic", ".heif", ".jxl", ".jp2", ".exr", ".dcm"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"),
}
# Whatever the suffix, never one of the formats that Pillow hands to another program.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF")


def read_photo(path: Path) -> Image.Image:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            return to_rgb(image)
    except Image.DecompressionBombError as error:
        raise QuantizeError(
            f"The photo {path} is past the limit of {limits.PHOTO_PIXELS:,} pixels. Scale it down."
        ) from error
    except Exception as error:  # Pillow's decoders raise all sorts on damaged files.
        is_unknown, kind = isinstance(error, UnidentifiedImageError), _unreadable_kind(path)
        if is_unknown and kind:
            raise QuantizeError(
                f"Cannot read the photo {path}: {kind} is not supported. Convert it to JPEG or PNG."
            ) from error
        cause = "it is not an image" if is_unknown else error
        raise QuantizeError(
            f"Cannot read the photo {path}: {one_line(cause)}. Replace or remove it."
        ) from error


def _unreadable_kind(path: Path) -> str | None:
    """Phones also give a HEIC photo the suffix of a JPEG."""
    if path.suffix.lower() in UNREADABLE_SUFFIXES:
        return path.suffix[1:].upper()
    with contextlib.suppress(OSError), path.open("rb") as file:
        return "HEIC" if file.read(11)[4:] in (b"ftyphei", b"ftypmif") else None
    return None


def to_rgb(image: Image.Image) -> Image.Image:
    """Alpha is dropped rather than blended, as ncnn and OpenCV do."""
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise ValueError("its pixels are not 8 or 16 bits, so their scale is unknown")
        if 0 < values.max() < 256:
            raise ValueError(
                "it has 16 bits but no pixel above 255, so it is either black or meant as 8 bits; "
                "save it with 8 bits, or scale it to 0..65535"
            )
        # Pillow would clip 16-bit grey at 255. It takes the high byte of 16-bit colour.
        image = Image.fromarray((values.astype(np.uint16) >> 8).astype(np.uint8))
    elif "transparency" in image.info:
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")
