"""The range of the references' pixel values, and the check that a query is on the same scale.

The check looks for the usual slips, each of which is far off: 0-1 against 0-255, and raw against centred. It leaves
room for brighter images, and for the overshoot of resampling.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from nearvote.contract import Array, InvalidInputError

_MARGIN = 0.1  # of the range: how far values may stray before they count as shifted
_LARGER = 4  # an image with values this many times the references' is on a larger scale
_SMALLER = 64  # and one with no value above this fraction of them is on a smaller one
_DARK = 15  # an 8-bit image with nothing brighter tells nothing of its scale


@dataclass(frozen=True, slots=True)
class Scale:
    """The references' values. Those that fit 8-bit pixels count as 0-255, and fractions within 0-1 as 0-1."""

    low: float = 0.0
    high: float = 255.0
    highest_minimum: float = 0.0  # below 0 if every reference holds a negative value
    whole: bool = True
    dtype: str = "uint8"

    @classmethod
    def fit(cls, chunks: Iterable[Array], dtype: np.dtype[np.generic]) -> Self:
        """Measure the references, given as (n, values) chunks. 8-bit ones need no reading."""
        if dtype == np.uint8:
            return cls()
        low, high, highest_minimum, whole = np.inf, -np.inf, -np.inf, True
        done = 0
        for chunk in chunks:
            lows, highs = _extremes(chunk, done)
            low, high = min(low, lows.min()), max(high, highs.max())
            highest_minimum = max(highest_minimum, lows.max())
            whole = whole and bool(_whole(chunk).all())
            done += len(chunk)
        if low >= 0 and 0 < high <= 1 and dtype.kind == "f":
            low, high = 0, 1
        elif low >= 0 and high <= 255 and whole:
            low, high = 0, 255
        return cls(float(low), float(high), float(highest_minimum), whole, dtype.name)

    @property
    def white(self) -> int | None:
        """The value of a white pixel, 1 or 255. None if the references are centred, or on any other scale."""
        if self._centred:
            return None
        if self.high <= 1 + 2 * _MARGIN:
            return 1
        return 255 if 255 / _LARGER <= self.high <= 255 * (1 + 2 * _MARGIN) else None

    @property
    def _centred(self) -> bool:
        return self.low < -_MARGIN * (self.high - self.low)

    def check(self, images: Array, first_row: int) -> None:
        """Refuse the first of these (n, values) images that is on another scale, or holds NaN or infinity."""
        lows, highs = _extremes(images, first_row)
        peaks, peak = np.maximum(highs, -lows), max(self.high, -self.low)
        margin = _MARGIN * (self.high - self.low)
        wrong = peaks > _LARGER * peak
        if peak > _SMALLER:
            wrong |= peaks < peak / _SMALLER
        if not self._centred:
            wrong |= lows < min(self.low, 0) - margin
        elif (unsigned := lows >= 0).any():
            raw = (highs > self.high + margin) | ((lows == 0) & (self.highest_minimum < 0))
            wrong |= unsigned & (raw | (images.dtype == np.uint8) | (_whole(images) & (not self.whole)))
        for row in np.flatnonzero(wrong):
            if not (lows[row] >= 0 and highs[row] <= _DARK and _whole(images[row : row + 1])[0]):
                raise InvalidInputError(
                    f"The image in row {first_row + row} has values from {lows[row]:.4g} to {highs[row]:.4g}, and the "
                    f"references have {self}. Send images on the references' scale: the index does the normalising."
                )

    def __str__(self) -> str:
        return f"values from {self.low:.4g} to {self.high:.4g}"


def _extremes(images: Array, first_row: int) -> tuple[Array, Array]:
    lows, highs = images.min(axis=1).astype(np.float64), images.max(axis=1).astype(np.float64)
    finite = np.isfinite(lows) & np.isfinite(highs)
    if not finite.all():
        raise InvalidInputError(f"The image in row {first_row + finite.argmin()} holds NaN or infinity.")
    return lows, highs


def _whole(images: Array) -> Array:
    if images.dtype.kind != "f":
        return np.ones(len(images), np.bool_)
    return np.asarray((images == np.rint(images)).all(axis=1))
