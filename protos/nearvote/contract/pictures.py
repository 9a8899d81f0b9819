"""What a client and an index must agree on, for a picture to give the same pixels through either."""

import io
import os
import stat
from contextlib import suppress
from typing import IO, TYPE_CHECKING

import numpy as np

from nearvote.contract.errors import InvalidInputError, LimitError
from nearvote.contract.queries import Picture

if TYPE_CHECKING:
    from PIL.Image import Image

RANGE_KEY = "nearvote grey range"
"""The PNG text in which a client passes on `grey_range`, as two numbers."""

FULL_RANGE = 0, 65535

_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_WHITE_IS_ZERO, _SIGNED = 0, 2
_ORIENTATION = 0x0112
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_MOST_BYTES_A_PIXEL = 4


def path_of(picture: Picture) -> str | None:
    """The picture's path, if it is one."""
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else None


def open_picture(path: str | os.PathLike[str]) -> IO[bytes]:
    """Open a picture's file. Opening a pipe can wait for ever, and a device can be endless, so neither is touched."""
    mode = os.stat(path).st_mode  # noqa: PTH116
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # `open` has its own words for a folder
        raise InvalidInputError("a pipe, socket or device, and no file")
    return open(path, "rb")  # noqa: PTH123


def grey_range(image: "Image") -> tuple[int, int] | None:
    """The values of black and of white, if the picture is grey of more than 8 bits. Pillow's mode does not tell."""
    tags = getattr(image, "tag_v2", {})
    if image.mode == "I" and image.format == "PPM":
        return FULL_RANGE
    if image.mode in ("I", "F") or _SIGNED in tags.get(_SAMPLE_FORMAT, ()):
        raise InvalidInputError("its signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        return None
    if RANGE_KEY in image.info:
        black, white = map(int, image.info[RANGE_KEY].split())
        if black == white or not 0 <= min(black, white) <= max(black, white) <= FULL_RANGE[1]:
            raise ValueError(f"its {RANGE_KEY} is no range of 16 bits")
        return black, white
    most = 2 ** tags.get(_BITS, (16,))[0] - 1
    return (most, 0) if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else (0, most)


def encoded(picture: Picture, row: int, most_bytes: int, *, compress: bool = False) -> bytes:
    """Bytes that decode to the same pixels as the picture in `row` of its batch."""
    name = path_of(picture) or f"row {row}"
    try:
        if isinstance(picture, bytes):
            content = picture
        elif isinstance(picture, str | os.PathLike):
            with open_picture(picture) as file:
                content = file.read(min(os.fstat(file.fileno()).st_size or most_bytes, most_bytes) + 1)
        else:
            content = _lossless(picture, 0 if compress else most_bytes)
    except Exception as error:  # Pillow reports damage through many types
        raise InvalidInputError(f"Can't read {name}: {getattr(error, 'strerror', None) or error}.") from error
    if len(content) > most_bytes:
        raise LimitError(f"Can't take {name}: it is past the limit of {most_bytes:,} bytes.")
    return content


def _lossless(image: "Image", most_bytes: int) -> bytes:
    """Keeps what decides how a viewer shows the image: mode, range, transparency, colour profile and orientation."""
    from PIL.Image import Exif, fromarray
    from PIL.PngImagePlugin import PngInfo

    ends, texts = grey_range(image), PngInfo()  # before the copy, which forgets its file's tags
    image = image.copy()  # saving writes to the object, and the caller may share it between threads
    exif = Exif()
    with suppress(Exception):  # metadata that can't be parsed counts as none
        if (orientation := image.getexif().get(_ORIENTATION, 1)) in range(2, 9):
            exif[_ORIENTATION] = int(orientation)
    if ends:
        texts.add_text(RANGE_KEY, f"{ends[0]} {ends[1]}")
        info, image = image.info, fromarray(np.asarray(image).astype("<u2"))
        image.info = info
    elif image.mode not in (*_PNG_MODES, "CMYK"):
        colours = "L" if image.mode == "La" else "RGB"
        image = image.convert(colours + "A" if image.has_transparency_data else colours)
    file = io.BytesIO()
    if image.mode == "CMYK":
        image.save(file, "TIFF", exif=exif, compression="raw")
    else:
        # A network carries pixels faster than zlib packs them, so compress only what might not fit otherwise.
        is_large = image.width * image.height * _MOST_BYTES_A_PIXEL > most_bytes
        image.save(file, "PNG", exif=exif, pnginfo=texts, compress_level=int(is_large))
    return file.getvalue()
