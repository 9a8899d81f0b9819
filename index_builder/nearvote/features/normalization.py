"""Per-coordinate normalisation, fitted on the references in one streaming pass."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array, InvalidInputError, Normalize
from nearvote.runtime.jit import kernel

_LEAST_SPREAD = 1e-100  # below this a coordinate counts as constant, so that no scaled value overflows


class Normalization(NamedTuple):
    """A normalised vector is `(vector - offset) * scale`. Both are float64, (d,)."""

    offset: Array
    scale: Array


def fit_normalization(chunks: Iterable[Array], method: Normalize) -> Normalization:
    """Fit on (n, d) chunks. Rows are added up one by one, so the result does not depend on where chunks end."""
    count, first, moments = 0, np.empty(0), np.empty((4, 0))
    for chunk in chunks:
        if not count and len(chunk):
            first = chunk[0].astype(np.float64)
            moments = np.zeros((4, len(first)))
        _accumulate(chunk, first, moments)
        count += len(chunk)
    if not count or not len(first):
        raise InvalidInputError(f"There is nothing to index: {count} references of {len(first)} values each.")

    shift, square, low, high = moments[0] / count, moments[1] / count, moments[2], moments[3]
    ones = np.ones_like(first)
    offset, spread = {
        "none": (np.zeros_like(first), ones),
        "center": (first + shift, ones),
        "minmax": (first + low, high - low),
        "standardize": (first + shift, np.sqrt(np.maximum(square - shift**2, 0))),
    }[method]
    return Normalization(offset, 1 / np.where(spread > _LEAST_SPREAD, spread, 1))


@kernel
def _accumulate(rows: Array, first: Array, moments: Array) -> None:
    """Update the sum, sum of squares, least and greatest of `rows - first`, which a large common offset can't spoil."""
    total, square, low, high = moments[0], moments[1], moments[2], moments[3]
    for row in range(rows.shape[0]):
        for column in range(rows.shape[1]):
            value = rows[row, column] - first[column]
            total[column] += value
            square[column] += value * value
            low[column] = min(low[column], value)
            high[column] = max(high[column], value)
