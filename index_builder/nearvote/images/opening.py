"""A picture's header: its format, size and colours, read without decoding a pixel."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pkgutil import resolve_name
from typing import IO, Any

from PIL import ExifTags, Image

from nearvote.contract import InvalidInputError, LimitError, Picture
from nearvote.contract.pictures import grey_range, open_picture
from nearvote.images.formats import HEAD_BYTES, Format, format_of
from nearvote.images.limits import MAX_LENGTH, MAX_PIXELS
from nearvote.images.recipe import Shape

_PARTS = ExifTags.Base.SubIFDs
_METADATA = {"exif", "xmp", "Raw profile type exif"}


@contextmanager
def opened(picture: Picture) -> Iterator[Image.Image]:
    """Open a picture lazily. Whatever goes wrong, here or while decoding it, becomes an `InvalidInputError`."""
    try:
        if isinstance(picture, Image.Image):
            yield _within_limit(picture)
        else:
            with io.BytesIO(picture) if isinstance(picture, bytes) else open_picture(picture) as file:
                yield _within_limit(_parse(file))
    except (InvalidInputError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(str(error)) from error
    except Exception as error:  # Pillow's parsers report damage through a dozen types
        raise InvalidInputError(getattr(error, "strerror", None) or f"damaged ({error})") from error


def _parse(file: IO[bytes]) -> Image.Image:
    head = file.read(HEAD_BYTES)
    if not (known := format_of(head)):
        raise InvalidInputError("not a PNG, JPEG or other known kind of picture" if head else "empty")
    file.seek(0)
    try:
        # Calling a parser directly puts our pixel limit in the place of `Image.open`'s, which is a global setting and
        # refuses a 200-megapixel phone's photos.
        image: Any = _parser(known)(file)
    except SyntaxError as error:
        if str(error) == "unknown pixel mode":  # the TIFF is sound
            raise InvalidInputError("its pixels are floats or of a rare kind; save it with 8 or 16 bits") from error
        raise InvalidInputError(f"damaged {known.name} ({error})") from error
    if known.name == "ICO":
        image = image.frame(0)  # the largest, undecoded. `IcoImageFile` would decode it before the limit is checked.
    elif known.name == "TIFF" and image.tag_v2.get(ExifTags.Base.NewSubfileType) == 1 and _PARTS in image.tag_v2:
        raise InvalidInputError("a camera raw file, of which only the thumbnail could be read; save it as JPEG or PNG")
    parsed: Image.Image = image
    return parsed


@cache
def _parser(known: Format) -> Any:
    if not known.parser:
        raise InvalidInputError(f"it is {known.name}, which nearvote does not read; pass a picture such as PNG or JPEG")
    try:
        return resolve_name(known.parser)
    except ModuleNotFoundError as error:
        raise InvalidInputError(f"{known.name} needs pillow-heif, which the extra `heic` installs") from error


def _within_limit(image: Image.Image) -> Image.Image:
    width, height = image.size
    if width * height > MAX_PIXELS or max(width, height) > MAX_LENGTH:
        raise LimitError(f"{height:,}x{width:,} pixels, past the limit of {MAX_PIXELS:,}, or {MAX_LENGTH:,} a side")
    return image


def orientation(image: Image.Image) -> object:
    """The EXIF orientation that has still to be applied. Metadata that can't be parsed counts as none."""
    if image.format == "TIFF":
        return 1  # Pillow turns these itself
    try:
        return image.getexif().get(ExifTags.Base.Orientation) if _METADATA & image.info.keys() else 1
    except Exception:
        return 1


def shape_of(image: Image.Image) -> Shape:
    """The shape that a viewer shows the picture in."""
    width, height = image.size[::-1] if orientation(image) in (5, 6, 7, 8) else image.size
    return height, width, 1 if is_grey(image) else 3, grey_range(image) is not None


def is_grey(image: Image.Image) -> bool:
    """Whether the picture's mode, or else its palette, holds only greys."""
    if image.mode in ("P", "PA"):
        colours = image.getpalette() or []
        return colours[0::3] == colours[1::3] == colours[2::3]
    return Image.getmodebase(image.mode) == "L"
