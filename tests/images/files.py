"""Pictures and their files, some written by hand since Pillow can't."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def photo(height, width):
    return np.asarray(Image.fromarray(noise(6, 8, 3)).resize((width, height), Image.Resampling.BICUBIC))


def png_chunk(name, body):
    return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))


def png(width, height, bits, colour, rows):
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, bits, colour, 0, 0, 0))
    stream = zlib.compress(b"".join(b"\0" + row for row in rows))
    halves = png_chunk(b"IDAT", stream[:5]) + png_chunk(b"IDAT", stream[5:])
    return b"\x89PNG\r\n\x1a\n" + header + halves + png_chunk(b"IEND", b"")


def tiff(data, bits, more=()):
    """8x8 and uncompressed; grey unless `more` tags say otherwise."""
    tags = {256: 8, 257: 8, 258: bits, 262: 1, 273: 8, 279: len(data), **dict(more)}
    entries = [struct.pack("<2H2I", tag, 4, 1, tags[tag]) for tag in sorted(tags)]
    return b"".join(
        [struct.pack("<2sHI", b"II", 42, 8 + len(data)), data, struct.pack("<H", len(tags)), *entries, bytes(4)]
    )
