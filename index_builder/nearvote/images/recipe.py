"""The size and the colours that an index stores its pictures in, and how they are chosen."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Self, TypeAlias

from nearvote.contract import InvalidInputError, LimitError
from nearvote.images.limits import SMALL_PIXELS

Size: TypeAlias = int | tuple[int, int]
"""The side of a square, or (height, width)."""

Shape: TypeAlias = tuple[int, int, int]
"""A picture's (height, width, channels), upright."""

MAX_SIDE = 4096
_DEFAULT_SIDE = 64


@dataclass(frozen=True)
class Recipe:
    """What every picture becomes: upright, opaque, 8-bit, stretched to this size, with 1 or 3 channels."""

    height: int
    width: int
    channels: int

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InvalidInputError(f"Pictures are stored with 1 or 3 channels, not {self.channels}.")
        if min(self.height, self.width) < 1:
            raise InvalidInputError(f"An image is at least 1x1, not {self.height}x{self.width}.")

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self | None:
        """The recipe whose pictures have this shape. None for a vector, or an image with an alpha channel."""
        return cls(*(*shape, 1)[:3]) if len(shape) > 1 and shape[2:] in ((), (3,)) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one decoded picture."""
        return (self.height, self.width) if self.channels == 1 else (self.height, self.width, 3)

    def __str__(self) -> str:
        return f"{self.height}x{self.width} {'grey' if self.channels == 1 else 'colour'}"


def recipe_for(
    shapes: Mapping[Shape, int], size: Size | None = None, grayscale: bool = False, default_size: Size | None = None
) -> Recipe:
    """Given how many pictures have each shape: the size that most share, if it is small, or else `default_size`."""
    channels = 3 if not grayscale and any(channels > 1 for _, _, channels in shapes) else 1
    if size is not None:
        return Recipe(*_sides(size), channels)
    sizes: Counter[tuple[int, int]] = Counter()
    for (height, width, _), count in shapes.items():
        sizes[height, width] += count
    for (height, width), count in sizes.items():
        if 2 * count > sizes.total() and height * width <= SMALL_PIXELS:
            return Recipe(height, width, channels)
    # A fixed size, and not a typical one, so that the splits of one collection agree.
    return Recipe(*_sides(default_size or _DEFAULT_SIDE), channels)


def recipe_for_array(shape: tuple[int, ...], size: Size | None, grayscale: bool) -> Recipe:
    """What `size` and `grayscale` make of an array's images, (height, width) or with their channels last."""
    height, width, channels = (*shape, 1)[:3]
    sides = (height, width) if size is None else _sides(size)
    return Recipe(*sides, 3 if channels >= 3 and not grayscale else 1)  # a second channel is alpha


def _sides(size: Size) -> tuple[int, int]:
    sides = tuple(size) if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, Integral) and side >= 1 for side in sides):
        raise InvalidInputError(f"size must be a whole number from 1, or a height and a width, not {size!r}.")
    if max(sides) > MAX_SIDE:
        raise LimitError(f"size may be {MAX_SIDE} a side at most, not {size!r}.")
    return int(sides[0]), int(sides[1])
