"""Each kind of file gives its pixels, or a message that names what it is."""

import io
import os
import struct
import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from nearvote.contract import InvalidInputError, LimitError
from nearvote.images import SUFFIXES, Recipe, decode, opening
from nearvote.images.conversion import decode_one
from nearvote.images.formats import format_of
from tests.images.files import encoded, noise, photo, png, tiff

COLOUR, GREY, DEEP = Recipe(16, 16, 3), Recipe(8, 8, 1), Recipe(8, 8, 1, deep=True)
COUNTS = np.arange(64, dtype=np.uint16).reshape(8, 8)


def pixels(picture, recipe):
    return np.frombuffer(decode_one(picture, recipe)[0], recipe.dtype).reshape(recipe.shape)


@pytest.mark.parametrize(
    "suffix", [".ppm", ".jp2", ".j2k", ".tga", ".ico", ".pcx", ".qoi", ".dds", ".dib", ".sgi", ".apng"]
)
def test_lossless_formats(tmp_path, suffix):
    Image.fromarray(image := noise(16, 16, 3)).save(path := tmp_path / f"picture{suffix}")
    assert suffix in SUFFIXES
    np.testing.assert_array_equal(decode([path, path.read_bytes()], COLOUR), [image] * 2)


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        ("PPM", "L", {}),
        ("PPM", "1", {}),
        ("XBM", "1", {}),
        ("TGA", "P", {}),
        ("TGA", "L", {"rle": True}),
        ("PCX", "P", {}),
        ("ICO", "RGB", {"bitmap_format": "bmp"}),
        ("TIFF", "RGB", {"big_tiff": True}),
    ],
)
def test_their_other_forms(kind, mode, options):
    image = Image.fromarray(noise(16, 16, 3)).convert(mode)
    np.testing.assert_array_equal(pixels(encoded(image, kind, **options), COLOUR), image.convert("RGB"))


@pytest.mark.parametrize(
    "data",
    [
        b"P2\n# by hand\n2 1 15\n0 15\n",
        b"8BPS" + struct.pack(">H6xHIIHH14x", 1, 1, 1, 2, 8, 1) + b"\0\xff",
        struct.pack(">8I", 0x59A66A95, 2, 1, 8, 2, 1, 0, 0) + b"\0\xff",
        b'/* XPM */\nstatic char *a[] = {\n"2 1 2 1",\n". c #000000",\n"o c #FFFFFF",\n".o"\n};\n',
    ],
    ids=["text PGM", "PSD", "Sun raster", "XPM"],
)
def test_formats_that_pillow_does_not_write(data):
    assert pixels(data, Recipe(1, 2, 1)).tolist() == [[0, 255]]


def heic(image, **options):
    file = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(image)).save(file, **options)
    return file.getvalue()


@pytest.mark.parametrize("write", [heic, lambda image, **options: encoded(image, "AVIF", **options)])
def test_phone_formats_come_upright(write):
    image, exif = photo(64, 96), Image.Exif()
    exif[0x0112] = 6
    data = write(image, quality=95, exif=exif.tobytes())
    assert decode_one(data, COLOUR)[1] == (96, 64, 3, False)
    assert np.abs(pixels(data, Recipe(96, 64, 3)) - np.rot90(image, -1).astype(int)).mean() < 8  # both are lossy


def test_heic_without_its_library_is_named(monkeypatch):
    data = heic(photo(64, 64))
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    opening._parser.cache_clear()
    with pytest.raises(InvalidInputError, match="HEIC needs pillow-heif"):
        pixels(data, COLOUR)


@pytest.mark.parametrize(
    ("data", "named"),
    [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "damaged HEIC"),
        (b"\xff\x0a\xfa\x1f", "JPEG XL"),
        (b"\0\0\0\x0cJXL \r\n\x87\n", "JPEG XL"),
        (b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom", "video"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "PostScript"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"\n<!DOCTYPE html><title>Not found</title>", "web page"),
        (bytes(128) + b"DICM", "DICOM"),
        (tiff(bytes(64), 8, {254: 1, 330: 8}), "camera raw"),
        (tiff(bytes(64), 8, {339: 2}), "no fixed range"),
        (tiff(bytes(512), 64, {339: 3}), "floats"),
        (tiff(bytes(768), 32, {339: 3, 277: 3, 262: 2}), "floats"),
        (b"some words", "not a PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named(data, named):
    with pytest.raises(InvalidInputError, match=named) as caught:
        pixels(data, COLOUR)
    assert ("damaged" in str(caught.value)) == ("damaged" in named)


@pytest.mark.parametrize("kind", ["PPM", "JPEG2000", "TGA", "ICO", "PCX", "QOI", "DDS", "SGI", "AVIF"])
def test_a_cut_file_is_damaged(kind):
    data = encoded(noise(16, 16, 3), kind)
    with pytest.raises(InvalidInputError, match="damaged"):
        pixels(data[: len(data) * 3 // 4], COLOUR)


def test_a_tga_is_not_taken_for_the_formats_that_begin_alike():
    for length in (0, 10, 12, 40):
        assert format_of(encoded(noise(4, 4, 3), "TGA", id_section=bytes(length))).name == "TGA"


def test_an_icon_is_held_to_the_limit_before_it_is_decoded():
    inside = png(20_000, 20_000, 8, 0, [])
    with pytest.raises(LimitError):
        pixels(struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(inside), 22) + inside, COLOUR)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes with names")
def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "2.png")
    with pytest.raises(InvalidInputError, match=r"2\.png: a pipe"):
        decode([tmp_path / "2.png"], GREY)


def twelve_bits(counts):
    return b"".join((int(first) << 12 | int(second)).to_bytes(3) for first, second in counts.reshape(-1, 2))


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *((encoded(COUNTS, kind), COUNTS / 65535) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")),
        (b"P5 8 8 1023\n" + COUNTS.astype(">u2").tobytes(), COUNTS / 1023),
        (tiff(twelve_bits(COUNTS * 65), 12), COUNTS / 63),
        (tiff(COUNTS.astype("<u2").tobytes(), 16, {262: 0}), 1 - COUNTS / 65535),
    ],
    ids=["PNG", "TIFF", "PGM", "JPEG 2000", "10-bit PGM", "12-bit TIFF", "white is zero"],
)
def test_deep_grey_keeps_every_level(data, expected):
    assert decode_one(data, GREY)[1] == (8, 8, 1, True)
    assert len(np.unique(pixels(data, DEEP))) == 64
    np.testing.assert_allclose(pixels(data, DEEP), 255 * expected, atol=255 / 65535 / 2)
    np.testing.assert_array_equal(pixels(data, GREY), np.rint(255 * expected))


def test_deep_grey_is_resized_in_floats():
    ramp = encoded(np.tile(np.arange(64, dtype=np.uint16), (64, 1)))
    colour = pixels(ramp, Recipe(8, 8, 3, deep=True))
    np.testing.assert_allclose(colour[0, 2:6].T * 257, [[19.5, 27.5, 35.5, 43.5]] * 3, atol=0.01)
    edge = pixels(encoded(np.array([[0, 0, 65535, 65535]], np.uint16)), DEEP)
    assert (edge.min(), edge.max()) == (0, 255)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("shape", [(20, 12), (20, 12, 3), (20, 12, 4)])
def test_a_deep_recipe_only_widens_8_bits(shape, channels):
    data = encoded(noise(*shape))
    assert not decode_one(data, GREY)[1][3]
    np.testing.assert_array_equal(pixels(data, Recipe(8, 8, channels, True)), pixels(data, Recipe(8, 8, channels)))


def glyph(ink, opacity=255):
    return encoded(np.dstack([np.full((8, 8), ink), opacity * np.eye(8)]).astype(np.uint8))


@pytest.mark.parametrize(
    ("ink", "opacity", "shown", "page"),
    [
        (255, 255, 255, 0),
        (240, 255, 240, 0),
        (255, 9, 9, 0),
        (200, 255, 200, 255),
        (0, 9, 246, 255),
        (255, 0, 255, 255),
    ],
)
def test_the_page_is_black_only_under_pale_ink(ink, opacity, shown, page):
    np.testing.assert_array_equal(pixels(glyph(ink, opacity), GREY), np.where(np.eye(8), shown, page))


def test_without_adapting_the_page_is_white_and_the_range_16_bits():
    every = np.arange(1 << 16).reshape(256, 256)
    assert (pixels(encoded(every.astype(np.uint16)), Recipe(256, 256, 1, adaptive=False)) == (every + 128) // 257).all()
    assert (pixels(glyph(255), Recipe(8, 8, 1, adaptive=False)) == 255).all()
    assert (pixels(tiff(b"\xff" * 96, 12), Recipe(8, 8, 1, adaptive=False)) == 16).all()
