"""The range of the references' pixel values, and the check that a query is on the same scale.

The check looks for the usual slips, each of which is far off: 0-1 against 0-255, and raw against centred. It leaves
room for brighter images, and for the overshoot of resampling.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError

_MARGIN = 0.1  # of the range: how far values may stray before they count as shifted
_LARGER = 4  # an image with values this many times the references' is on a larger scale
_SMALLER = 64  # and one with no value above this fraction of them is on a smaller one
_DARK = 15  # an 8-bit image with nothing brighter tells nothing of its scale


@dataclass(frozen=True)
class Scale:
    """The references' values. Those that fit 8-bit pixels count as 0-255, and masks or fractions as 0-1."""

    low: float = 0.0
    high: float = 255.0
    highest_minimum: float = 0.0  # below 0 if every reference holds a negative value
    faintest: float = 255.0  # the least magnitude that any reference but a black one reaches
    whole: bool = True
    dtype: str = "uint8"

    @classmethod
    def fit(cls, chunks: Iterable[Array], dtype: np.dtype[np.generic]) -> Self:
        """Measure the references, given as (n, values) chunks. Of 8-bit ones, the first mostly tells all."""
        low, high, highest_minimum, faintest, whole = np.inf, -np.inf, -np.inf, np.inf, True
        done = 0
        for chunk in chunks:
            if dtype == np.uint8 and (chunk[0].max() > 1 or chunk.max() > 1):
                return cls()
            lows, highs = _extremes(chunk)
            if not (finite := np.isfinite(lows) & np.isfinite(highs)).all():
                raise _not_finite(done + int(finite.argmin()))
            low, high = min(low, lows.min()), max(high, highs.max())
            highest_minimum = max(highest_minimum, lows.max())
            peaks = np.maximum(highs, -lows)
            faintest = peaks.min(initial=faintest, where=peaks > 0)
            whole = whole and _whole(chunk)
            done += len(chunk)
        if low >= 0 and 0 < high <= 1:
            low, high = 0, 1
        elif low >= 0 and high <= 255 and whole:
            low, high, faintest = 0, 255, 255
        return cls(float(low), float(high), float(highest_minimum), float(faintest), whole, dtype.name)

    @property
    def white(self) -> int | None:
        """The value of a white pixel, 1 or 255. None if the references are centred, or on any other scale."""
        if self._centred:
            return None
        if self.high <= 1 + 2 * _MARGIN:
            return 1
        return 255 if 255 / _LARGER <= self.high <= 255 * (1 + 2 * _MARGIN) else None

    @cached_property
    def _centred(self) -> bool:
        return self.low < -_MARGIN * (self.high - self.low)

    def takes_any(self, dtype: np.dtype[np.generic]) -> bool:
        """Whether no image of this type can be on another scale."""
        return dtype.char == "B" and self.high == 255 and self.dtype == "uint8"

    def check(self, images: Array) -> None:
        """Refuse the first of these (n, values) images that is on another scale, or holds NaN or infinity."""
        if self.takes_any(images.dtype):
            return
        if len(images) == 1:  # Python's own numbers are ten times faster than arrays of one
            doubtful = [0] if self._doubtful(float(images.min()), float(images.max())) else []
        else:
            doubtful = np.flatnonzero(self._doubtful(*_extremes(images))).tolist()
        for row in doubtful:
            image = images[row]
            low, high = float(image.min()), float(image.max())
            if not (math.isfinite(low) and math.isfinite(high)):
                raise _not_finite(row)
            dark = low >= 0 and high <= _DARK and _whole(image)
            if not dark and (self._far(low, high) or self._looks_raw(image, low, high)):
                raise InvalidInputError.at(
                    row,
                    f"The image in {{rows}} has values from {low:.4g} to {high:.4g}, and the references "
                    f"have {self}. Send images on the references' scale: the index does the normalising.",
                )

    def _doubtful(self, low: Any, high: Any) -> Any:
        """Whether images with these extremes, given as numbers or as arrays, need a closer look."""
        return self._far(low, high) | (self._centred & (low >= 0)) | (low != low)

    def _far(self, low: Any, high: Any) -> Any:
        floor, ceiling, least = self._bounds
        return (low < floor) | (high > ceiling) | ((-least < low) & (high < least))

    @cached_property
    def _bounds(self) -> tuple[float, float, float]:
        """The lowest and the highest value allowed, and the magnitude that some value of an image must reach."""
        peak = max(self.high, -self.low)
        floor = -_LARGER * peak if self._centred else min(self.low, 0) - _MARGIN * (self.high - self.low)
        least = min(peak / _SMALLER, self.faintest / _LARGER) if peak > _SMALLER else 0
        return floor, _LARGER * peak, least

    def _looks_raw(self, image: Array, low: float, high: float) -> bool:
        """Tell an image that was never centred from a centred one so bright that it has no negative value."""
        return (
            image.dtype == np.uint8
            or high > self.high + _MARGIN * (self.high - self.low)
            or (low == 0 and self.highest_minimum < 0)
            or (not self.whole and _whole(image))
        )

    def __str__(self) -> str:
        return f"values from {self.low:.4g} to {self.high:.4g}"


def _extremes(images: Array) -> tuple[Array, Array]:
    return images.min(axis=1).astype(np.float64), images.max(axis=1).astype(np.float64)


def _whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((values == np.rint(values)).all())


def _not_finite(row: int) -> InvalidInputError:
    return InvalidInputError.at(row, "The image in {rows} holds NaN or infinity.")
