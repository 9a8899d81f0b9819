"""Bounds on L2 distance: principal components, and the length of what they leave out."""

from collections.abc import Sequence

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels.bounds import MOST_L2_COORDINATES
from nearvote.search.kernels.distance import LANES
from nearvote.search.kernels.projection import INT16_LENGTH
from nearvote.search.kernels.tiles import BLOCK
from nearvote.search.sieve import levels

_EXTRA_DIRECTIONS = 24  # which make the last wanted ones accurate
_PASSES = 1
_NEGLIGIBLE = 1e-10  # of the greatest variance: a direction below it is rounding noise, and is left as zeros


class Components:
    """A level of width w is w - 1 components and their residual."""

    def __init__(self, points: Array, most: int) -> None:
        count, width = points.shape
        whole = min(width, count) + 1  # every component
        self.widths = [w for w in sorted({*levels.WIDTHS, whole}) if w <= min(whole, most, MOST_L2_COORDINATES)]
        directions = _principal_directions(points, self.widths[-1] - 1)
        self._rounded = np.rint(directions * INT16_LENGTH).astype(np.int16)

    def fields(self, widths: Sequence[int]) -> tuple[Array, float, Array]:
        """See `levels.Bounds`."""
        used = self._rounded[: widths[-1] - 1]
        exact = used.astype(float)
        norm = np.sqrt(max(np.linalg.eigvalsh(exact @ exact.T)[-1], 1)) * (1 + 1e-9)
        padded = np.pad(used, [(0, -len(used) % BLOCK), (0, -used.shape[1] % LANES)])
        blocks = padded.reshape(-1, BLOCK, padded.shape[1] // 2, 2).transpose(0, 2, 1, 3)
        recipe = np.column_stack([levels.starts(widths)[:-1], np.subtract(widths, 1)]).astype(np.int32)
        return np.ascontiguousarray(blocks), float(1 / norm), recipe


def _principal_directions(points: Array, count: int) -> Array:
    """Orthonormal rows, (count, d), by falling variance. Wide data is first narrowed by subspace iteration."""
    size = count + _EXTRA_DIRECTIONS
    if points.shape[1] <= 2 * size:
        return np.linalg.eigh(points.T @ points)[1][:, ::-1][:, :count].T
    # Only the sample's side is factorised, since d may be in the hundreds of thousands.
    mixtures = np.linalg.qr(points @ points[:size].T)[0]
    for _ in range(_PASSES):
        mixtures = np.linalg.qr(points @ (mixtures.T @ points).T)[0]
    spanning = (mixtures.T @ points).astype(float)
    variances, turns = (part[..., ::-1][..., :count] for part in np.linalg.eigh(spanning @ spanning.T))
    lengths = np.sqrt(np.where(variances > _NEGLIGIBLE * variances[0], variances, np.inf))
    directions: Array = (turns / lengths).T @ spanning
    return directions
