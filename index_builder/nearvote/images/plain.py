"""A short cut for small 8-bit JPEG and PNG files without metadata, which is what image data sets are made of.

Pillow spends three times as long on such a file's header, in Python, as on its pixels. So the size is read here,
and the bytes go straight to the same decoder. Anything unusual is left to the general path, which would give the
same pixels.
"""

import os
import struct

from PIL import Image

from nearvote.contract import Picture
from nearvote.images.limits import SMALL_PIXELS

_MOST_BYTES = 1 << 16
_READING = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)  # a pipe must not hold this up

_JPEG_FRAMES = (b"\xff\xc0", b"\xff\xc2")  # baseline, progressive
_JPEG_SKIPPED = (b"\xff\xe0", b"\xff\xdb", b"\xff\xc4", b"\xff\xdd", b"\xff\xfe")  # JFIF, tables, restarts, comment
_JPEG_MODES = {1: "L", 3: "RGB"}

_PNG_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_PNG_SKIPPED = (b"gAMA", b"cHRM", b"sRGB", b"pHYs", b"bKGD", b"tIME")
_PNG_MODES = {b"\x08\0\0\0\0": "L", b"\x08\x02\0\0\0": "RGB"}  # 8 bits, grey or colour, not interlaced


def read_if_small(picture: Picture) -> Picture:
    """A small file's bytes. Anything else stays as it is, for the general path to read or to report."""
    if isinstance(picture, (bytes, Image.Image)):
        return picture
    try:
        # Three system calls, where `open` and `read` make seven, and each hands the GIL over.
        file = os.open(picture, _READING)
        try:
            data = os.read(file, _MOST_BYTES)
        finally:
            os.close(file)
    except (OSError, ValueError):
        return picture
    return data if 0 < len(data) < _MOST_BYTES else picture


def decode_plain(data: bytes) -> Image.Image | None:
    """The decoded picture, in mode L or RGB, or None if it needs the general path. That path reports damage too."""
    try:
        return _jpeg(data) if data.startswith(b"\xff\xd8") else _png(data) if data.startswith(_PNG_START) else None
    except (ValueError, struct.error):
        return None


def _jpeg(data: bytes) -> Image.Image | None:
    at, frame = 2, None
    while True:
        marker, length = struct.unpack_from(">2sH", data, at)
        if marker == b"\xff\xda" and frame:  # the pixels begin
            break
        if marker in _JPEG_FRAMES and not frame:
            frame = struct.unpack_from(">BHHB", data, at + 4)
        elif marker not in _JPEG_SKIPPED or length < 2:
            return None
        at += 2 + length
    bits, height, width, components = frame
    mode = _JPEG_MODES.get(components)
    if bits != 8 or not mode or not 0 < height * width <= SMALL_PIXELS:
        return None
    return Image.frombytes(mode, (width, height), data, "jpeg", mode, "")


def _png(data: bytes) -> Image.Image | None:
    width, height, kind = struct.unpack_from(">II5s", data, len(_PNG_START))
    mode = _PNG_MODES.get(kind)
    if not mode or not 0 < height * width <= SMALL_PIXELS:
        return None
    at = 33  # past the header chunk
    parts: list[bytes] = []
    while True:
        length, name = struct.unpack_from(">I4s", data, at)
        if name == b"IEND":
            return Image.frombytes(mode, (width, height), b"".join(parts), "zip", mode)
        if name == b"IDAT":
            parts.append(data[at + 8 : at + 8 + length])
        elif name not in _PNG_SKIPPED:
            return None
        at += 12 + length
