"""One opened picture -> the pixels that a recipe asks for."""

import numpy as np
from PIL import Image

from nearvote.contract import Array, InvalidInputError
from nearvote.images.opening import is_grey, orientation
from nearvote.images.recipe import Recipe

_TURNS: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# A large picture is first shrunk by cheap averaging, but only to this many times the stored size,
# from where the result looks like a full bicubic resize.
_MARGIN = 2


def decode_smaller(image: Image.Image, recipe: Recipe) -> None:
    """Let a JPEG skip the detail that resizing would discard. This changes `image`, so it must be our own."""
    side = _MARGIN * max(recipe.height, recipe.width)
    image.draft(None, (side, side))


def convert(image: Image.Image, recipe: Recipe) -> Array:
    """Decode the picture, and make it upright, opaque, 8-bit and of the recipe's size and colours."""
    image.load()
    turn = _TURNS.get(orientation(image))
    image = _as_shown(image)
    if turn is not None:
        image = image.transpose(turn)
    if recipe.channels == 1 and image.mode != "L":
        image = image.convert("L")
    if image.size != (recipe.width, recipe.height):
        image = image.resize((recipe.width, recipe.height), Image.Resampling.BICUBIC, reducing_gap=_MARGIN)
    return np.asarray(image.convert("RGB") if recipe.channels == 3 and image.mode == "L" else image)


def _as_shown(image: Image.Image) -> Image.Image:
    """The picture in mode L or RGB, as a viewer shows it on a white page."""
    if image.mode in ("I", "F"):
        raise InvalidInputError("its signed or 32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        return Image.fromarray(((np.asarray(image, np.uint32) + 128) // 257).astype(np.uint8))
    mode = "L" if is_grey(image) else "RGB"
    if image.has_transparency_data:
        layer = image.convert(mode + "A")
        page = Image.new(mode, image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode == mode else image.convert(mode)
