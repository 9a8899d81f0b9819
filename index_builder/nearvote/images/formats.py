"""The formats of picture files, known by how they begin. This module loads no Pillow."""

import re
from typing import NamedTuple

HEAD_BYTES = 512
"""Enough of a file for `format_of`."""


class Format(NamedTuple):
    """A kind of file. One without a parser is listed so that it is refused by name, and not left out unnoticed."""

    name: str
    signature: bytes  # a regular expression
    suffixes: str = ""
    parser: str = ""  # the module and name of the class that opens it


_BRANDS = rb"....ftyp(?:....){0,15}?"  # an ISO media file lists the standards that it follows

# Only these parsers ever see users' bytes, and none of them runs another program. The first match decides.
FORMATS = (
    Format("JPEG", rb"\xff\xd8", ".jpg .jpeg .jpe .jfif .mpo", "PIL.JpegImagePlugin.JpegImageFile"),
    Format("PNG", rb"\x89P", ".png .apng", "PIL.PngImagePlugin.PngImageFile"),
    Format("WebP", rb"RIFF....WEBP", ".webp", "PIL.WebPImagePlugin.WebPImageFile"),
    Format("BMP", rb"BM", ".bmp", "PIL.BmpImagePlugin.BmpImageFile"),
    Format("GIF", rb"GIF8", ".gif", "PIL.GifImagePlugin.GifImageFile"),
    Format(
        "a camera raw file",
        rb"II\*\0....CR|IIR[OS]|IIU\0|FUJIFILM|....ftypcrx ",
        ".arw .cr2 .cr3 .dng .nef .orf .raf .rw2",
    ),
    Format("TIFF", rb"(?:II|MM)(?:[*+]\0|\0[*+])", ".tif .tiff", "PIL.TiffImagePlugin.TiffImageFile"),
    Format("AVIF", _BRANDS + rb"avi[fs]", ".avif", "PIL.AvifImagePlugin.AvifImageFile"),
    Format("HEIC", _BRANDS + rb"(?:he[iv][cxms]|m[is]f1)", ".heic .heif .hif", "pillow_heif.HeifImageFile"),
    Format("Netpbm", rb"P[1-6f][\s#]", ".pbm .pgm .ppm .pnm .pfm", "PIL.PpmImagePlugin.PpmImageFile"),
    Format(
        "JPEG 2000",
        rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
        ".jp2 .j2k .j2c .jpc .jpf .jpx",
        "PIL.Jpeg2KImagePlugin.Jpeg2KImageFile",
    ),
    Format("Photoshop", rb"8BPS", ".psd", "PIL.PsdImagePlugin.PsdImageFile"),
    Format("QOI", rb"qoif", ".qoi", "PIL.QoiImagePlugin.QoiImageFile"),
    Format("ICO", rb"\0\0\x01\0[^\0]", ".ico", "PIL.IcoImagePlugin.IcoFile"),
    Format("ICNS", rb"icns", ".icns", "PIL.IcnsImagePlugin.IcnsImageFile"),
    Format("DDS", rb"DDS ", ".dds", "PIL.DdsImagePlugin.DdsImageFile"),
    Format("DIB", rb"[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0", ".dib", "PIL.BmpImagePlugin.DibImageFile"),
    Format("PCX", rb"\x0a[\0\x02\x03\x05]\x01", ".pcx", "PIL.PcxImagePlugin.PcxImageFile"),
    Format("SGI", rb"\x01\xda", ".sgi .rgb", "PIL.SgiImagePlugin.SgiImageFile"),
    Format("Sun raster", rb"\x59\xa6\x6a\x95", ".ras", "PIL.SunImagePlugin.SunImageFile"),
    Format("XBM", rb"\s*#define", ".xbm", "PIL.XbmImagePlugin.XbmImageFile"),
    Format("XPM", rb"/\* XPM \*/", ".xpm", "PIL.XpmImagePlugin.XpmImageFile"),
    Format("JPEG XL", rb"\xff\x0a|\0\0\0\x0cJXL ", ".jxl"),
    Format("OpenEXR", rb"v/1\x01", ".exr"),
    Format("Radiance HDR", rb"#\?(?:RADIANCE|RGBE)"),
    Format("FITS", rb"SIMPLE  =", ".fits"),
    Format("DICOM", rb".{128}DICM", ".dcm"),
    Format("SVG", rb"(?:\xef\xbb\xbf)?\s*(?:<[?!][^>]*>\s*)*<svg", ".svg"),
    Format("PostScript", rb"%!PS|\xc5\xd0\xd3\xc6", ".eps"),
    Format("PDF", rb"%PDF"),
    Format("a web page", rb"(?i:(?:\xef\xbb\xbf)?\s*<(?:!doctype html|html))"),
    Format("a video", rb"....ftyp|RIFF....AVI |\x1a\x45\xdf\xa3"),
    Format("a zip archive", rb"PK\x03\x04"),
    Format("compressed with gzip", rb"\x1f\x8b"),
    Format("a Git LFS pointer", rb"version \S+git-lfs"),
    # TGA has no mark of its own, only a header whose kind and depth make sense.
    Format(
        "TGA",
        rb".(?:\0[\x02\x03\x0a\x0b]|\x01[\x01\x02\x09\x0a]).{13}[\x01\x08\x0f\x10\x18\x20]",
        ".tga",
        "PIL.TgaImagePlugin.TgaImageFile",
    ),
)

SUFFIXES = tuple(suffix for known in FORMATS for suffix in known.suffixes.split())
"""The endings, in lower case, of files that count as pictures: those that are read, and those refused by name."""

_SIGNATURES = re.compile(b"|".join(b"(%s)" % known.signature for known in FORMATS), re.DOTALL)


def format_of(head: bytes) -> Format | None:
    """The format of a file that begins with these bytes."""
    match = _SIGNATURES.match(head)
    return FORMATS[match.lastindex - 1] if match and match.lastindex else None
