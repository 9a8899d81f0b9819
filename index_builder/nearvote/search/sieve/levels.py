"""The widths that a level may have, and where its coordinates go."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels.bounds import TRAILER

_LINE = 64
# Each wider one fills whole cache lines, with its trailer.
WIDTHS = (
    4,
    8,
    16,
    24,
    32,
    40,
    56,
    72,
    88,
    *(_LINE * lines - TRAILER for lines in (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)),
)


class Bounds(Protocol):
    """Lower bounds of several widths, learned from centred and rescaled points."""

    widths: list[int]  # ascending

    def fields(self, widths: Sequence[int]) -> tuple[Array, float, Array]:
        """A `Projection`'s components, gain and recipe, for levels of some of the widths."""


def record_size(width: int) -> int:
    """The bytes of a level's record: codes, padding and trailer."""
    return -(-(width + TRAILER) // _LINE) * _LINE


def starts(widths: Sequence[int]) -> Array:
    """Where each level's coordinates begin, and where the last one's end."""
    return np.cumsum([0, *map(record_size, widths)], dtype=np.int64)
