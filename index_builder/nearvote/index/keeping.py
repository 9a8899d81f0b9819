"""The pictures that an index keeps: a file's own bytes, and for anything else a lossless picture of it."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nearvote.contract import InvalidInputError
from nearvote.contract.pictures import encoded
from nearvote.features.pipeline import Pipeline, blocks_of
from nearvote.images import Pictures, channels_last

_MOST_BYTES = 1 << 30  # of one picture


def kept_pictures(images: Pictures | Any, pipeline: Pipeline) -> Iterator[bytes]:
    """The bytes to keep for each of some pictures, or of a batch of images that the pipeline takes."""
    pictures = images if isinstance(images, Pictures) else _as_pictures(images, pipeline)
    return (encoded(picture, row, _MOST_BYTES, compress=True) for row, picture in enumerate(pictures))


def _as_pictures(images: Any, pipeline: Pipeline) -> Iterator[Any]:
    from PIL.Image import fromarray

    if not pipeline.scale or not pipeline.scale.white:
        raise InvalidInputError("keep_pictures is for pictures, or for images of 0-255 or 0-1, and these are neither.")
    for block in map(channels_last, blocks_of(images)):
        if block.dtype != (np.uint16 if pipeline.window else np.uint8) or pipeline.scale.white == 1:
            block = np.rint(np.clip(block * (255 / pipeline.scale.white), 0, 255)).astype(np.uint8)
        yield from map(fromarray, block)
