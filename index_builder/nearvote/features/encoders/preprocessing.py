"""The pixels that a model expects. Every model gets the whole image, resized bicubically, and then an affine map."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, UnsupportedError


class Inputs(NamedTuple):
    """A model takes images of this size, as `pixels @ matrix + offset` for pixels on a scale of 0 to 255."""

    height: int
    width: int
    matrix: tuple[tuple[float, ...], ...]  # (channels, channels)
    offset: tuple[float, ...]

    @classmethod
    def of(cls, height: int, width: int, matrix: Any, offset: Any) -> Self:
        """From arrays, or from JSON's lists."""
        return cls(int(height), int(width), tuple(tuple(map(float, row)) for row in matrix), tuple(map(float, offset)))


def declared_inputs(processor: Mapping[str, Any], name: str) -> Inputs:
    """Read the settings of a processor that only resizes, rescales and normalises."""
    try:
        size = processor["crop_size"] if processor.get("do_center_crop") else processor["size"]
        if isinstance(size, dict):
            size = size.get("shortest_edge") or (size["height"], size["width"])
        height, width = (size, size) if isinstance(size, int) else size
        scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
        normalized = processor.get("do_normalize", True)
        mean, deviation = (processor["image_mean"], processor["image_std"]) if normalized else ([0] * 3, [1] * 3)
        pairs = [(scale / d, -m / d) for m, d in zip(mean, deviation, strict=True)]
        return Inputs.of(height, width, np.diag([gain for gain, _ in pairs]), [offset for _, offset in pairs])
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InvalidInputError(
            f"The preprocessor_config.json of {name!r} must give size, image_mean and image_std ({error!r})."
        ) from error


def measured_inputs(process: Callable[[list[int]], Array], channels: int, name: str) -> Inputs:
    """Find out what any processor does, from the (channels, height, width) that it makes of images of one colour.

    Processors have dozens of settings between them, such as BGR order or a second division, and gain more.
    """
    black = process([0] * channels)
    offset = black[:, 0, 0].astype(np.float64)
    matrix = (
        np.array([process(colour)[:, 0, 0] - offset for colour in (255 * np.eye(channels, dtype=int)).tolist()]) / 255
    )
    mixed = [200, 40, 110, 160][:channels]
    expected = (mixed @ matrix + offset)[:, None, None]
    if black.ndim != 3 or not np.allclose(process(mixed), expected, atol=abs(matrix).max() / 10):
        raise UnsupportedError(f"{name!r} prepares its images in a way other than resizing and normalising them.")
    return Inputs.of(black.shape[1], black.shape[2], matrix, offset)


def resize(image: Array, height: int, width: int, antialias: bool = True) -> Array:
    """Bicubic resizing of (height, width, channels), as torch does it. Antialiasing applies if either side shrinks."""
    if image.shape[:2] == (height, width):
        return image
    from nearvote.features.encoders.kernels.pixels import resample

    antialias &= image.shape[0] > height or image.shape[1] > width
    image = np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)
    for side in (height, width):  # each pass also swaps the two axes
        resized = np.empty((image.shape[1], side, image.shape[2]), np.float32)
        resample(image, *_taps(len(image), side, antialias), resized)
        image = resized
    return image


@lru_cache(maxsize=16)
def _taps(before: int, after: int, antialias: bool) -> tuple[Array, Array]:
    """For each new row, the old rows that make it and their weights, by Keys' cubic."""
    stretch, slope = (max(before / after, 1), -0.5) if antialias else (1, -0.75)
    centres = (np.arange(after)[:, None] + 0.5) * (before / after) - 0.5
    rows = np.floor(centres - 2 * stretch).astype(np.int64) + 1 + np.arange(int(np.ceil(4 * stretch)))
    x = np.minimum(abs(rows - centres) / stretch, 2)
    weights = np.where(x < 1, ((slope + 2) * x - slope - 3) * x * x + 1, slope * (((x - 5) * x + 8) * x - 4))
    if antialias:  # leaves out what lies past the edge, where the other way repeats the edge
        weights *= (rows >= 0) & (rows < before)
    return rows.clip(0, before - 1), (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
