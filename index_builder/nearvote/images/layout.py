"""The one rule for which axis of an array holds the channels."""

import numpy as np

from nearvote.contract import Array, InvalidInputError

# Grey and colour outrank their forms with alpha, so that (n, 4, 4, 3) is a batch of small colour images.
_CHANNEL_COUNTS = ((1, 3), (2, 4))


def channels_last(images: Array) -> Array:
    """View a batch as vectors (n, d), grey images (n, h, w) or images (n, h, w, c) of 2 to 4 channels."""
    if images.ndim in (2, 3):
        return images
    if images.ndim == 4:
        for counts in _CHANNEL_COUNTS:
            first, last = images.shape[1] in counts, images.shape[3] in counts
            if first and last:
                raise InvalidInputError(
                    f"The shape {images.shape} is ambiguous: its channels could be first or last. "
                    "Flatten the images to (n, d), or drop a channel axis of length 1."
                )
            if first or last:
                moved = np.moveaxis(images, 1, 3) if first else images
                return moved[..., 0] if moved.shape[3] == 1 else moved
    raise InvalidInputError(
        "Expected vectors (n, d), grey images (n, height, width), or images with 1 to 4 channels, first or last; "
        f"got the shape {images.shape}."
    )
