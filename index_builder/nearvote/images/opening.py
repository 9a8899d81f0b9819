"""A picture's header: its format, size and colours, read without decoding a pixel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from PIL import BmpImagePlugin, ExifTags, GifImagePlugin, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin
from PIL.ImageFile import ImageFile
from PIL.WebPImagePlugin import WebPImageFile

from nearvote.contract import InvalidInputError, LimitError, Picture
from nearvote.images.limits import MAX_LENGTH, MAX_PIXELS
from nearvote.images.recipe import Shape

# Only these parsers ever see users' bytes. Calling them directly also puts our pixel limit in the place of
# `Image.open`'s, which is a global setting and refuses a 200-megapixel phone's photos.
_FORMATS: dict[bytes, type[ImageFile]] = {
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"\x89P": PngImagePlugin.PngImageFile,
    b"RI": WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"GI": GifImagePlugin.GifImageFile,
    b"II": TiffImagePlugin.TiffImageFile,
    b"MM": TiffImagePlugin.TiffImageFile,
}

_METADATA = {"exif", "xmp", "Raw profile type exif"}


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever goes wrong, here or while decoding it, becomes an `InvalidInputError`."""
    try:
        if isinstance(picture, Image.Image):
            yield _within_limit(picture)
        else:
            with io.BytesIO(picture) if isinstance(picture, bytes) else open(picture, "rb") as file:  # noqa: PTH123
                yield _within_limit(_parse(file))
    except (InvalidInputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(str(error)) from error
    except Exception as error:  # Pillow's parsers report damage through a dozen types
        raise InvalidInputError(getattr(error, "strerror", None) or f"damaged ({error})") from error


def _parse(file: IO[bytes]) -> ImageFile:
    magic = file.read(2)
    if magic not in _FORMATS:
        raise InvalidInputError("not a PNG, JPEG, WebP, BMP, GIF or TIFF image" if magic else "empty")
    file.seek(0)
    return _FORMATS[magic](file)


def _within_limit(image: Image.Image) -> Image.Image:
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_LENGTH:
        raise LimitError(f"{height:,}x{width:,} pixels, past the limit of {MAX_PIXELS:,}, or {MAX_LENGTH:,} a side")
    return image


def orientation(image: Image.Image) -> object:
    """The EXIF orientation that has still to be applied. Metadata that can't be parsed counts as none."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return 1  # Pillow turns these itself
    try:
        return image.getexif().get(ExifTags.Base.Orientation) if _METADATA & image.info.keys() else 1
    except Exception:
        return 1


def shape_of(image: Image.Image) -> Shape:
    """(height, width, channels) as a viewer shows the picture."""
    width, height = image.size[::-1] if orientation(image) in (5, 6, 7, 8) else image.size
    return height, width, 1 if is_grey(image) else 3, False


def is_grey(image: Image.Image) -> bool:
    """Whether the picture's mode, or else its palette, holds only greys."""
    if image.mode in ("P", "PA"):
        colours = image.getpalette() or []
        return colours[0::3] == colours[1::3] == colours[2::3]
    return Image.getmodebase(image.mode) == "L"
