"""The size and the colours that an index stores its pictures in, and how they are chosen."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Self, TypeAlias

import numpy as np

from nearvote.contract import InvalidInputError, LimitError
from nearvote.images.limits import SMALL_PIXELS

Size: TypeAlias = int | tuple[int, int]
"""The side of a square, or (height, width)."""

Shape: TypeAlias = tuple[int, int, int, bool]
"""A picture's height and width, upright, its channels, and whether it is grey of more than 8 bits."""

MAX_SIDE = 4096
_DEFAULT_SIDE = 64


@dataclass(frozen=True)
class Recipe:
    """What every picture becomes: upright, opaque, stretched to this size, with 1 or 3 channels from 0 to 255."""

    height: int
    width: int
    channels: int
    deep: bool = False  # the values are not rounded to bytes, so that 16-bit grey keeps its detail
    adaptive: bool = True  # a picture's ink chooses its page, and its depth its white; else they are white and 65,535

    def __post_init__(self) -> None:
        if self.channels not in (1, 3):
            raise InvalidInputError(f"Pictures are stored with 1 or 3 channels, not {self.channels}.")
        if min(self.height, self.width) < 1:
            raise InvalidInputError(f"An image is at least 1x1, not {self.height}x{self.width}.")

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> Self | None:
        """The recipe whose pictures have this shape. None for a vector, or an image with an alpha channel."""
        return cls(shape[0], shape[1], 3 if shape[2:] else 1) if len(shape) > 1 and shape[2:] in ((), (3,)) else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one decoded picture."""
        return (self.height, self.width) if self.channels == 1 else (self.height, self.width, 3)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The type of a decoded picture's values."""
        return np.dtype(np.float32 if self.deep else np.uint8)

    def __str__(self) -> str:
        return f"{self.height}x{self.width} {'grey' if self.channels == 1 else 'colour'}"


@dataclass(frozen=True)
class Sizing:
    """What a user has asked of the recipe. The pictures decide the rest."""

    size: Size | None = None
    grayscale: bool = False
    default_size: Size | None = None
    recipe: Recipe | None = None  # an index's, which overrides the others

    def __post_init__(self) -> None:
        for size in (self.size, self.default_size):
            if size is not None:
                _sides(size)

    def choose(self, shapes: Mapping[Shape, int]) -> Recipe:
        """Given how many pictures have each shape: the size that most share, if it is small, or else the default."""
        deep = any(shape[3] for shape in shapes)
        if self.recipe:
            return replace(self.recipe, deep=self.recipe.deep or deep)
        channels = 3 if not self.grayscale and any(shape[2] > 1 for shape in shapes) else 1
        if self.size is not None:
            return Recipe(*_sides(self.size), channels, deep)
        sizes: Counter[tuple[int, int]] = Counter()
        for shape, count in shapes.items():
            sizes[shape[:2]] += count
        for (height, width), count in sizes.items():
            if 2 * count > sizes.total() and height * width <= SMALL_PIXELS:
                return Recipe(height, width, channels, deep)
        # A fixed size, and not a typical one, so that the splits of one collection agree.
        return Recipe(*_sides(self.default_size or _DEFAULT_SIDE), channels, deep)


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
