"""Histograms of gradient orientation: a descriptor that needs no model and fits in bytes.

An image is cut into a grid of cells. Each pixel's gradient votes for its two nearest orientations in the cells
around it, so a stroke that moves a pixel or two changes the vector little. `histograms.py` has the arithmetic.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from nearvote.contract import Array, InvalidInputError
from nearvote.features.extractor import with_channels
from nearvote.features.histograms import HUES, ORIENTATIONS, Grid, describe
from nearvote.runtime import run_parts

# Larger images are shrunk to this side and get no more cells, so that the vector follows shapes rather than
# fine texture and its width stays bounded.
_LARGEST_SIDE = 64
_MOST_CELLS = 8
_CELL_SIDE = 4  # pixels, in small images
_SPREAD = 0.4  # the Gaussian window's deviation, in cells
_PART_VALUES = 1 << 18


@dataclass(frozen=True)
class Gradients:
    """The `gradients` extractor. `deskew` first centres the ink and stands it upright, for handwriting."""

    deskew: bool
    color_slots: int = HUES

    name = "gradients"
    preferred_size = None

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {}

    def __call__(self, images: Array, threads: int) -> Array:
        images = with_channels(images, self.name)
        count, height, width, channels = images.shape
        grid = _grid(height, width)
        slots = ORIENTATIONS + self.color_slots * (channels == 3)
        vectors = np.empty((count, len(grid.rows) * len(grid.columns) * slots), np.uint8)

        def extract(part: slice) -> None:
            describe(_as_bytes(images[part], part.start), grid, self.deskew, vectors[part])

        run_parts(extract, count, max(1, _PART_VALUES // (height * width * channels)), threads)
        return vectors

    def settings(self) -> dict[str, Any]:
        return {"name": self.name, "deskew": self.deskew, "color_slots": self.color_slots}


@lru_cache(maxsize=16)
def _grid(height: int, width: int) -> Grid:
    shrink = math.ceil(max(height, width) / _LARGEST_SIDE)
    block_height, block_width = min(shrink, height), min(shrink, width)
    return Grid(block_height, block_width, _windows(height // block_height), _windows(width // block_width))


def _windows(side: int) -> Array:
    """Each cell's weights along one axis, (cells, side): a Gaussian cut off at three deviations."""
    cells = min(max(round(side / _CELL_SIDE), 1), _MOST_CELLS)
    positions = (np.arange(side) + 0.5) * cells / side
    deviations = (positions - (np.arange(cells)[:, None] + 0.5)) / _SPREAD
    weights = np.where(np.abs(deviations) < 3, np.exp(-(deviations**2) / 2), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True), np.float32)


def _as_bytes(images: Array, first_row: int) -> Array:
    """The one array type that the kernel is compiled for: bytes, contiguous and read-only."""
    if images.dtype != np.uint8:
        images = np.rint(images, dtype=np.float64)
        valid = ((images >= 0) & (images <= 255)).all(axis=(1, 2, 3))
        if not valid.all():
            row = int(valid.argmin())
            raise InvalidInputError.at(
                first_row + row,
                "features='gradients' takes pixels from 0 to 255, and {rows} runs from "
                f"{images[row].min():g} to {images[row].max():g}. Give the images as they were before any normalising.",
            )
    view = np.ascontiguousarray(images, np.uint8).view()
    view.flags.writeable = False
    return view
