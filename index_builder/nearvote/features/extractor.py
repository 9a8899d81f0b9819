"""What every way of turning images into vectors has in common, and the plainest of them."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from nearvote.contract import Array, InvalidInputError


class Extractor(Protocol):
    """Turns images into vectors. It learns nothing from the references, and any thread may call it."""

    @property
    def name(self) -> str:
        """What the user calls it: `pixels`, `gradients`, or an encoder's model."""

    @property
    def defaults(self) -> Mapping[str, Any]:
        """The index options that suit its vectors, for those that the user leaves open."""

    @property
    def preferred_size(self) -> int | None:
        """The side at which pictures are best decoded, or None if any will do."""

    def __call__(self, images: Array, threads: int) -> Array:
        """Map (n, height, width) or (n, height, width, channels) pixels, on a scale of 0 to 255, to (n, d)."""

    def settings(self) -> dict[str, Any]:
        """JSON from which `restore_extractor` makes an extractor that gives the same vectors."""


class Pixels:
    """The values themselves, at whatever scale they come. Plain vectors pass through too."""

    name = "pixels"
    defaults: Mapping[str, Any] = {}
    preferred_size = None

    def __call__(self, images: Array, threads: int) -> Array:
        return images.reshape(len(images), math.prod(images.shape[1:]))

    def settings(self) -> dict[str, Any]:
        return {"name": self.name}


def with_channels(images: Array, features: str) -> Array:
    """View grey or colour images as (n, height, width, channels), and refuse plain vectors."""
    if images.ndim not in (3, 4):
        raise InvalidInputError(
            f"features={features!r} works on images, and these are plain vectors of shape {images.shape}. "
            "Give them their height and width (--shape on the command line), or use features='pixels'."
        )
    return images if images.ndim == 4 else images[..., None]
