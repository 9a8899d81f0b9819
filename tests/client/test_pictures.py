"""Files, bytes and Pillow images give the same answers through a client as in process."""

import io
import os

import numpy as np
import pytest
from PIL import Image, ImageCms

from nearvote.client import Client
from nearvote.contract import InvalidInputError
from nearvote.index import Index
from nearvote.server import running
from tests.images.files import tiff
from tests.server.support import assert_same, encoded, noise

PHOTO = Image.fromarray(noise(1, (30, 44, 3), seed=3)[0])
LAYERED = Image.fromarray(noise(1, (30, 44, 4), seed=4)[0])
DEEP = np.random.default_rng(5).integers(0, 1 << 16, (30, 44), dtype=np.uint16)


def reopened(image, form, **options):
    return Image.open(io.BytesIO(encoded(image, form, **options)))


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def in_mode(mode):
    size = len(Image.new(mode, (44, 30)).tobytes())
    image = Image.frombytes(mode, (44, 30), noise(1, (size,), seed=5).tobytes())
    if mode in ("P", "PA"):
        image.putpalette(noise(1, (768,)).tobytes())
    return image


IMAGES = {
    **{mode: lambda mode=mode: in_mode(mode) for mode in Image.MODES if mode not in ("I", "F")},
    "16-bit PGM": lambda: reopened(DEEP, "PPM"),
    "turned 16-bit PNG with a key": lambda: reopened(DEEP // 20_000, "PNG", transparency=1, exif=turned(6)),
    "12-bit TIFF": lambda: Image.open(io.BytesIO(tiff(DEEP.tobytes()[:96], 12))),
    "16-bit TIFF, white is zero": lambda: Image.open(io.BytesIO(tiff(DEEP.tobytes()[:128], 16, {262: 0}))),
    "white on nothing": lambda: Image.merge("LA", [Image.new("L", PHOTO.size, 255), PHOTO.convert("L")]),
    "turned AVIF": lambda: reopened(PHOTO, "AVIF", exif=turned(6)),
    "palette with alpha": lambda: LAYERED.quantize(16),
    "few greys": lambda: PHOTO.convert("L").quantize(3),
    "transparent GIF": lambda: reopened(PHOTO.quantize(4), "GIF", transparency=2),
    "colour key": lambda: reopened(Image.new("RGB", (9, 9), (1, 2, 3)), "PNG", transparency=(1, 2, 3)),
    "turned JPEG": lambda: reopened(PHOTO, "JPEG", exif=turned(6)),
    "large JPEG": lambda: reopened(PHOTO.resize((900, 700)), "JPEG"),
    "copy of a turned JPEG": lambda: reopened(PHOTO, "JPEG", exif=turned(5)).copy(),
    "turned CMYK": lambda: reopened(PHOTO.convert("CMYK"), "JPEG", exif=turned(8)),
    "turned TIFF": lambda: reopened(PHOTO, "TIFF", exif=turned(6)),
    "turned WebP": lambda: reopened(PHOTO, "WEBP", exif=turned(3)),
    "broken EXIF": lambda: reopened(PHOTO, "JPEG", exif=b"Exif\0\0broken"),
    "with a profile": lambda: reopened(
        PHOTO, "JPEG", icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    ),
}


@pytest.mark.parametrize("make", IMAGES.values(), ids=IMAGES)
@pytest.mark.parametrize("name", ["grey", "colour", "deep"])
def test_a_pillow_image(server, indexes, name, make):
    with Client(server.address, name) as client:
        assert_same(client.search(make()), indexes[name].search(make()))


@pytest.mark.parametrize("mode", ["I", "F"])
def test_a_pillow_image_that_the_index_refuses(connect, server, mode):
    with pytest.raises(InvalidInputError, match="row 1: its signed or 32-bit pixels"):
        connect(server.address, "grey").search([PHOTO, PHOTO.convert(mode)])


def test_a_pillow_image_of_signed_bytes(connect, server):
    with pytest.raises(InvalidInputError, match="row 0: its signed"):
        connect(server.address, "grey").search(Image.open(io.BytesIO(tiff(bytes(64), 8, {339: 2}))))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes with names")
def test_a_pipe_is_refused_without_waiting_for_a_writer(connect, server, tmp_path):
    os.mkfifo(tmp_path / "2.png")
    with pytest.raises(InvalidInputError, match=r"2\.png: a pipe"):
        connect(server.address, "grey").search(tmp_path / "2.png")


def test_a_reference_file_finds_itself_by_name(connect, tmp_path):
    paths = [tmp_path / f"照片 {number}.jpg" for number in range(150)]
    for number, (path, pixels) in enumerate(zip(paths, noise(150, (20, 20, 3)), strict=True)):
        Image.fromarray(pixels).resize((400, 300) if number < 3 else (20, 20)).save(path)
    index = Index.build(paths, np.arange(150) % 2, names=[path.name for path in paths], size=16)
    with running({"photos": index}) as server:
        found = connect(server.address).search([*paths[:-2], str(paths[-2]), paths[-1].read_bytes()], 1)
    assert found.names[:, 0].tolist() == [path.name for path in paths]
    assert not found.distances.any()


def test_a_bad_file_in_a_late_part_is_named(connect, server, tmp_path):
    (bad := tmp_path / "notes.png").write_text("no picture")
    with pytest.raises(InvalidInputError, match=f"{bad}: not a PNG"):
        connect(server.address, "grey").classify([encoded(PHOTO)] * 200 + [bad])


def test_a_photo_of_30_megabytes(server, indexes):
    photo = encoded(noise(1, (3000, 3500, 3))[0], "BMP")
    assert len(photo) > 30 << 20
    with Client(server.address, "colour") as client:
        assert_same(client.classify(photo), indexes["colour"].classify(photo))
