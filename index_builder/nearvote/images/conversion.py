"""One picture -> the pixels that a recipe asks for."""

import io
from functools import lru_cache
from threading import Lock
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from nearvote.contract import Picture
from nearvote.contract.pictures import FULL_RANGE, grey_range
from nearvote.images.limits import SMALL_PIXELS
from nearvote.images.opening import is_grey, opened, orientation, shape_of
from nearvote.images.plain import decode_plain
from nearvote.images.recipe import Recipe, Shape
from nearvote.runtime import free_at_fork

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

# Shapes on transparency would be all but lost on a white page if no value of theirs is below this.
_PALE = 224

# A caller's Pillow image may stand in a batch twice, and loads lazily, which two threads must not do at once.
_LOADING = [free_at_fork(Lock()) for _ in range(61)]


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
    """Make a loaded image upright, opaque and of the recipe's size, colours and type."""
    turn = _TURNS.get(orientation(image))
    image = _as_shown(image, recipe)
    return _fit(image if turn is None else image.transpose(turn), recipe)


def _fit(image: Image.Image, recipe: Recipe) -> bytes:
    if recipe.channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if image.size != (recipe.width, recipe.height):
        image = image.resize((recipe.width, recipe.height), Image.Resampling.BICUBIC, reducing_gap=_MARGIN)
    if recipe.deep:
        values = np.asarray(image, np.float32).clip(0, 255)  # bicubic weights overshoot at an edge
        return values.repeat(recipe.channels // len(image.mode)).tobytes()
    return (image.convert("RGB") if recipe.channels == 3 and image.mode == "L" else image).tobytes()


def _as_shown(image: Image.Image, recipe: Recipe) -> Image.Image:
    """The picture as a viewer shows it, in mode L or RGB, or in F where the recipe keeps its depth."""
    if ends := grey_range(image):
        return _deep_grey(image, *(ends if recipe.adaptive else FULL_RANGE), rounded=not recipe.deep)
    if image.mode == "CMYK" and (inks := _ink_transform(image.info.get("icc_profile"))):
        return inks.apply(image)
    mode = "L" if is_grey(image) else "RGB"
    if not image.has_transparency_data:
        return image if image.mode == mode else image.convert(mode)
    layer = image.convert(mode + "A")
    on_white = _laid_on("white", layer)
    if recipe.adaptive and (darkest := np.min(on_white.getextrema())) >= _PALE:
        on_black = _laid_on("black", layer)
        if np.max(on_black.getextrema()) > 255 - darkest:  # not so where the ink is dark but faint, or there is none
            return on_black
    return on_white


def _deep_grey(image: Image.Image, black: int, white: int, rounded: bool) -> Image.Image:
    counts = np.asarray(image)
    grey = counts.astype(np.float32)
    grey -= black
    grey *= 255
    grey /= white - black
    np.abs(grey, out=grey)  # no black of -0
    if "transparency" in image.info:
        grey[counts == image.info["transparency"]] = 255
    return Image.fromarray(np.rint(grey, out=grey).astype(np.uint8) if rounded else grey)


def _laid_on(colour: str, layer: Image.Image) -> Image.Image:
    page = Image.new(layer.mode[:-1], layer.size, colour)
    page.paste(layer, mask=layer)
    return page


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
