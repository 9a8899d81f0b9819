"""What it takes to divide a batch into parts without the caller noticing."""

import math
import re
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from nearvote.contract.errors import NearvoteError
from nearvote.contract.results import Array

Shape: TypeAlias = tuple[int, ...]

_ROW = re.compile(r"\b([Rr]ow) (\d+)")


def as_rows(array: Array, shapes: tuple[Shape, ...]) -> Array | None:
    """The array with one query in each row, or None if it is neither one query of those `shapes` nor a batch."""
    if array.ndim > 1 and _is_query(array.shape[1:], shapes):
        return array
    return array[None] if array.ndim and _is_query(array.shape, shapes) else None


@lru_cache(maxsize=256)
def _is_query(sides: Shape, shapes: tuple[Shape, ...]) -> bool:
    """Whether these could be a query's axes, in any order or, if grey, flattened. The index judges the layout."""
    flattened = tuple((math.prod(shape),) for shape in shapes if len(shape) == 2)
    return _long(sides) in map(_long, shapes + flattened)


def _long(sides: Shape) -> list[int]:
    return sorted(side for side in sides if side != 1)


def renumbered(error: NearvoteError, first: int, name: Callable[[int], str | None] = lambda _: None) -> NearvoteError:
    """A part's error as the whole batch would give it. The part began at row `first`; a row may go by a `name`."""

    def shift(match: re.Match[str]) -> str:
        row = first + int(match[2])
        return name(row) or f"{match[1]} {row}"

    return type(error)(_ROW.sub(shift, str(error)))
