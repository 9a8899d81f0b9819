"""One picture -> the pixels that a recipe asks for."""

import io
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from nearvote.contract import InvalidInputError, Picture
from nearvote.images.limits import SMALL_PIXELS
from nearvote.images.opening import is_grey, opened, orientation, shape_of
from nearvote.images.plain import decode_plain
from nearvote.images.recipe import Recipe, Shape

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A large picture is first shrunk cheaply, but only to this many times the stored size,
# from where the result looks like a full bicubic resize.
_MARGIN = 2

# A caller's Pillow image may stand in a batch twice, and loads lazily, which two threads must not do at once.
_LOADING = [Lock() for _ in range(61)]


def decode_one(picture: Picture, recipe: Recipe) -> tuple[bytes, Shape]:
    """A picture's pixels by the recipe, and the shape that it came in."""
    if isinstance(picture, bytes) and (plain := decode_plain(picture)):
        width, height = plain.size
        return _fit(plain, recipe), (height, width, len(plain.mode), False)
    with opened(picture) as image:
        if image is picture:
            with _LOADING[id(image) % len(_LOADING)]:
                image.load()
                shape = shape_of(image)
        else:
            shape = shape_of(image)
            if image.width * image.height > SMALL_PIXELS:  # a JPEG can skip the detail that resizing would discard
                image.draft(None, (_MARGIN * max(recipe.height, recipe.width),) * 2)
            image.load()
        return convert(image, recipe), shape


def convert(image: Image.Image, recipe: Recipe) -> bytes:
    """Make a loaded image upright, opaque, 8-bit and of the recipe's size and colours."""
    turn = _TURNS.get(orientation(image))
    image = _as_shown(image)
    return _fit(image if turn is None else image.transpose(turn), recipe)


def _fit(image: Image.Image, recipe: Recipe) -> bytes:
    if recipe.channels == 1 and image.mode != "L":
        image = image.convert("L")
    if image.size != (recipe.width, recipe.height):
        image = image.resize((recipe.width, recipe.height), Image.Resampling.BICUBIC, reducing_gap=_MARGIN)
    return (image.convert("RGB") if recipe.channels == 3 and image.mode == "L" else image).tobytes()


def _as_shown(image: Image.Image) -> Image.Image:
    """The picture in mode L or RGB, as a viewer shows it on a white page."""
    if image.mode in ("I", "F"):
        raise InvalidInputError("its signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        deep = np.asarray(image, np.uint32)
        grey = ((deep + 128) // 257).astype(np.uint8)
        if "transparency" in image.info:
            grey[deep == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode == "CMYK" and (inks := _ink_transform(image.info.get("icc_profile"))):
        return inks.apply(image)
    mode = "L" if is_grey(image) else "RGB"
    if image.has_transparency_data:
        layer = image.convert(mode + "A")
        page = Image.new(mode, image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode == mode else image.convert(mode)


@lru_cache(maxsize=4)
def _ink_transform(profile: bytes | None) -> "ImageCmsTransform | None":
    """From CMYK to sRGB by an embedded profile. Like a viewer, this passes over a profile that is of no use."""
    if not profile:
        return None
    from PIL import ImageCms

    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), "CMYK", "RGB")
    except ImageCms.PyCMSError:
        return None
