import io
import struct
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from nearvote.contract import InvalidInputError, LimitError
from nearvote.images import MAX_PIXELS, Decoded, Pictures, Recipe, Sizing, conform, count_pixels, decode, read_shapes
from nearvote.images.plain import decode_plain
from tests.images.files import encoded, noise, photo, png


def pixels(picture):
    return decode([picture], Sizing().choose(read_shapes([picture])))[0]


def turned(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


@pytest.mark.parametrize(("kind", "options"), [("PNG", {}), ("BMP", {}), ("TIFF", {}), ("WEBP", {"lossless": True})])
def test_lossless_files_give_their_pixels_as_bytes_paths_and_pillow_images(tmp_path, kind, options):
    image = noise(9, 7, 3)
    data = encoded(image, kind, **options)
    path = tmp_path / "图 é.jpg"  # the content decides, not the suffix
    path.write_bytes(data)
    with Image.open(path) as opened:
        result = decode([data, path, str(path), opened], Recipe(9, 7, 3))
    np.testing.assert_array_equal(result, [image] * 4)


def test_a_gif_gives_its_first_frame():
    first, second = (Image.fromarray(noise(9, 7, seed=seed)) for seed in (0, 1))
    np.testing.assert_array_equal(pixels(encoded(first, "GIF", save_all=True, append_images=[second])), first)


@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    colour=st.booleans(),
    saving=st.sampled_from(
        [
            ("PNG", {}),
            ("PNG", {"dpi": (72, 72), "optimize": True}),
            ("JPEG", {}),
            ("JPEG", {"progressive": True, "quality": 30}),
            ("JPEG", {"subsampling": 0, "comment": "hello", "restart_marker_blocks": 2}),
        ]
    ),
)
def test_the_short_cut_gives_what_pillow_gives(height, width, colour, saving):
    data = encoded(noise(height, width, *[3] * colour), saving[0], **saving[1])
    np.testing.assert_array_equal(decode_plain(data), Image.open(io.BytesIO(data)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_metadata_changes_no_pixel(kind):
    image = photo(200, 150)
    plain, tagged = encoded(image, kind), encoded(image, kind, exif=turned(1))
    assert decode_plain(plain)
    assert not decode_plain(tagged)
    np.testing.assert_array_equal(*decode([plain, tagged], Recipe(16, 16, 3)))


def test_a_png_in_several_chunks():
    image = noise(4, 5)
    np.testing.assert_array_equal(pixels(png(5, 4, 8, 0, map(bytes, image))), image)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_rotation_is_applied(kind, orientation):
    data = encoded(photo(12, 20), kind, exif=turned(orientation))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert upright.shape == ((20, 12, 3) if orientation > 4 else (12, 20, 3))
    np.testing.assert_array_equal(pixels(data), upright)
    np.testing.assert_array_equal(pixels(Image.open(io.BytesIO(data))), upright)


def test_an_image_that_was_turned_already_is_not_turned_again():
    data = encoded(photo(12, 20), "JPEG", exif=turned(6))
    np.testing.assert_array_equal(pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))), pixels(data))


def test_damaged_exif_does_not_cost_the_photo():
    image = photo(12, 20)
    np.testing.assert_array_equal(pixels(encoded(image, exif=b"Exif\0\0nonsense")), image)


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
@pytest.mark.parametrize("order", "<>")
def test_16_bit_grey_is_scaled_not_clipped(kind, order):
    deep = np.array([[0, 257, 1000], [32896, 60000, 65535]], f"{order}u2")
    np.testing.assert_allclose(pixels(encoded(deep, kind)), deep / 257, rtol=1e-7)


def test_16_bit_colour_is_scaled():
    image = noise(3, 4, 3)
    rows = [row.tobytes() for row in (image.astype(np.uint16) * 257).astype(">u2")]
    np.testing.assert_array_equal(pixels(png(4, 3, 16, 2, rows)), image)


def test_pixels_without_a_range_are_refused():
    with pytest.raises(InvalidInputError, match="no fixed range"):
        pixels(encoded(np.ones((2, 2), np.float32), "TIFF"))


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_gives_its_colours_and_white_where_it_is_transparent(kind):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 50])
    np.testing.assert_array_equal(pixels(encoded(image, kind)), [[[200, 0, 0], [0, 100, 0], [0, 0, 50]]])
    np.testing.assert_array_equal(pixels(encoded(image, kind, transparency=1))[0, 1], [255, 255, 255])


@pytest.mark.parametrize("channels", [2, 4])
def test_alpha_lies_over_white(channels):
    image = noise(8, 8, channels)
    opacity = image[..., -1:] / 255
    expected = np.squeeze(image[..., :-1] * opacity + 255 * (1 - opacity))
    np.testing.assert_allclose(pixels(encoded(image)), expected, atol=0.51)


def test_one_bit_is_black_and_white():
    np.testing.assert_array_equal(pixels(encoded(np.array([[True, False]]))), [[255, 0]])


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, b"no profile"])
def test_cmyk_is_not_inverted(kind, profile):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    np.testing.assert_allclose(pixels(encoded(red, kind, icc_profile=profile))[0, 0], [255, 0, 0], atol=2)


def test_cmyk_follows_its_profile():
    # A printer whose every mix without black is the grey of lightness 50, which is 119 in sRGB.
    ramps, identity = bytes(range(256)), struct.pack(">9i", *np.eye(3, dtype=int).ravel() << 16)
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramps * 4 + bytes([128, 128, 128, 0, 128, 128]) * 8 + ramps * 3
    header = struct.pack(">I4xI4s4s4s12x4s", 144 + len(table), 0x02100000, b"prtr", b"CMYK", b"Lab ", b"acsp")
    profile = header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    np.testing.assert_allclose(pixels(encoded(red, "JPEG", icc_profile=profile))[0, 0], [119] * 3, atol=2)


def test_a_large_photo_is_close_to_a_full_bicubic_resize():
    data = encoded(photo(1200, 1600), "JPEG")
    full = np.asarray(Image.open(io.BytesIO(data)).resize((48, 32), Image.Resampling.BICUBIC), int)
    assert np.abs(decode([data], Recipe(32, 48, 3))[0] - full).mean() < 1


def test_a_callers_image_is_left_as_it_was_and_may_repeat():
    image = Image.open(io.BytesIO(encoded(photo(600, 800), "JPEG")))
    result = decode([image] * 8, Recipe(80, 80, 3), threads=4)
    assert image.size == (800, 600)
    assert (result == decode([encoded(image)], Recipe(80, 80, 3))).all()


@given(
    shape=st.tuples(st.integers(5, 90), st.integers(5, 90), st.integers(1, 4)),
    recipe=st.builds(Recipe, st.integers(1, 80), st.integers(1, 80), st.sampled_from([1, 3])),
    threads=st.integers(1, 3),
)
def test_arrays_conform_exactly_as_their_files_decode(shape, recipe, threads):
    images = noise(3, *shape)
    files = [encoded(np.squeeze(image)) for image in images]
    result = conform(images, recipe, threads=threads)
    assert result.shape == (3, *recipe.shape)
    np.testing.assert_array_equal(result, decode(files, recipe, threads=threads))


def test_floats_are_not_resized():
    with pytest.raises(InvalidInputError, match=r"8-bit.*float64"):
        conform(np.zeros((1, 5, 5)), Recipe(4, 4, 1))


@pytest.mark.parametrize(
    ("shapes", "options", "expected"),
    [
        ([(28, 20)] * 2, {}, Recipe(28, 20, 1)),
        ([(28, 20), (28, 20), (9, 9, 3)], {}, Recipe(28, 20, 3)),
        ([(28, 20), (9, 9)], {}, Recipe(64, 64, 1)),
        ([(300, 300, 3)], {}, Recipe(64, 64, 3)),
        ([(300, 300, 3)], {"default_size": 224}, Recipe(224, 224, 3)),
        ([(32, 32, 3)], {"default_size": 224}, Recipe(32, 32, 3)),
        ([(32, 32, 3)], {"size": (8, 16), "grayscale": True}, Recipe(8, 16, 1)),
        ([(8, 8)] * 49 + [(8, 8, 3)], {}, Recipe(8, 8, 3)),  # the one that a sample misses
    ],
)
def test_the_recipe_follows_all_pictures(shapes, options, expected):
    files = [encoded(noise(*shape)) for shape in shapes]
    assert Sizing(**options).choose(read_shapes(files)) == expected
    decoded = Decoded.of(replace(Pictures.of(files), sizing=Sizing(**options)), None)
    assert decoded.origin.recipe == expected
    np.testing.assert_array_equal(decoded, decode(files, expected))


@pytest.mark.parametrize("size", [0, -1, 2.5, (1, 2, 3), "28", 100_000])
def test_a_wrong_size_is_named(size):
    with pytest.raises(InvalidInputError, match="size"):
        Sizing(size)


def test_the_error_names_each_bad_picture_and_its_fault(tmp_path):
    good = encoded(noise(20, 20, 3), "JPEG")
    cut = encoded(noise(20, 20, 3))[:200]
    with pytest.raises(InvalidInputError) as caught:
        decode([good, good[:700], b"", b"some words", tmp_path / "gone.png", cut, tmp_path], Recipe(8, 8, 3))
    for part in ("6 images", "row 1: damaged", "row 2: empty", "row 3: not a PNG", "gone.png: No such", "row 5: dam"):
        assert part in str(caught.value)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "BMP", "WEBP"])
@given(place=st.integers(0, 700), byte=st.integers(0, 255))
def test_a_changed_byte_gives_pixels_or_our_error(kind, place, byte):
    data = bytearray(encoded(noise(8, 8, 3), kind))
    data[place % len(data)] = byte
    pictures = Pictures.of([bytes(data)])
    if not pictures.failures(1):
        assert decode(list(pictures), Recipe(8, 8, 3)).shape == (1, 8, 8, 3)


def test_a_picture_past_the_limit_is_refused_from_its_header():
    bomb = png(20_000, 20_000, 8, 0, [])
    with pytest.raises(LimitError, match=f"20,000x20,000.*{MAX_PIXELS:,}"):
        decode([bomb], Recipe(8, 8, 1))


def test_a_thin_picture_is_bounded_too():
    with pytest.raises(LimitError, match="a side"):
        decode([png(1, 200_000_000, 8, 0, [])], Recipe(8, 8, 1))


def test_a_200_megapixel_photo_is_within_the_limit():
    assert count_pixels(png(16_320, 12_240, 8, 0, [])) == 16_320 * 12_240


def test_no_pictures_give_an_empty_batch():
    assert decode([], Recipe(2, 3, 3)).shape == (0, 2, 3, 3)


def test_importing_loads_no_heavy_library():
    code = "import sys, nearvote.datasets; print({'PIL', 'pyarrow', 'pooch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
