"""A picture as the bytes that a server decodes to the same pixels as the picture itself."""

import io
import os
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from nearvote.contract import InvalidInputError, LimitError, Picture
from nearvote.contract.pictures import RANGE_KEY, grey_range, open_picture, path_of

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_PNG_MODES = {"1", "L", "LA", "P", "RGB", "RGBA", "I;16"}
_MOST_BYTES_A_PIXEL = 4


def encoded(picture: Picture, row: int, most_bytes: int) -> bytes:
    """The bytes to send for the picture in `row` of its batch."""
    name = path_of(picture) or f"row {row}"
    try:
        if isinstance(picture, bytes):
            content = picture
        elif isinstance(picture, str | os.PathLike):
            with open_picture(picture) as file:
                content = file.read(min(os.fstat(file.fileno()).st_size or most_bytes, most_bytes) + 1)
        else:
            content = _lossless(picture, most_bytes)
    except Exception as error:  # Pillow reports damage through many types
        raise InvalidInputError(f"Can't read {name}: {getattr(error, 'strerror', None) or error}.") from error
    if len(content) > most_bytes:
        raise LimitError(f"Can't send {name}: it is past the server's limit of {most_bytes:,} bytes.")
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
