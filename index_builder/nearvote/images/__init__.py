"""Encoded images -> pixels, by one recipe for references and queries alike. Pillow loads on first use."""

from nearvote.images.collection import BLOCK_VALUES, Chunks, Pictures, collect
from nearvote.images.decoded import Decoded
from nearvote.images.decoding import conform, count_pixels, decode, read_shapes
from nearvote.images.formats import SUFFIXES
from nearvote.images.layout import channels_last
from nearvote.images.limits import MAX_PIXELS
from nearvote.images.recipe import Recipe, Size, Sizing, recipe_for_array

__all__ = [
    "BLOCK_VALUES",
    "MAX_PIXELS",
    "SUFFIXES",
    "Chunks",
    "Decoded",
    "Pictures",
    "Recipe",
    "Size",
    "Sizing",
    "channels_last",
    "collect",
    "conform",
    "count_pixels",
    "decode",
    "read_shapes",
    "recipe_for_array",
]
