"""Encoded images -> pixels, by one recipe for references and queries alike. Pillow loads on first use."""

from nearvote.images.decoding import (
    Chunks,
    Decoded,
    choose_recipe,
    conform,
    count_pixels,
    decode,
    decode_collection,
    unreadable,
)
from nearvote.images.formats import SUFFIXES
from nearvote.images.layout import channels_last
from nearvote.images.limits import MAX_PIXELS
from nearvote.images.recipe import Recipe, Size, recipe_for, recipe_for_array

__all__ = [
    "MAX_PIXELS",
    "SUFFIXES",
    "Chunks",
    "Decoded",
    "Recipe",
    "Size",
    "channels_last",
    "choose_recipe",
    "conform",
    "count_pixels",
    "decode",
    "decode_collection",
    "recipe_for",
    "recipe_for_array",
    "unreadable",
]
