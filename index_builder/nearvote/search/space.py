"""The space that vectors are compared in: a metric, a fitted normalisation, and the form that values are kept in."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, Metric, Normalize
from nearvote.features.normalization import Normalization, fit_normalization
from nearvote.search.kernels import distance, read_only
from nearvote.search.kernels.pixels import undivide, within
from nearvote.search.results import Stored

MAX_VALUE = 1e15  # squares of differences still fit FAISS's float32
_CHUNK_VALUES = 1 << 17
_METRICS = {"l2": distance.L2, "l1": distance.L1, "cosine": distance.COSINE}


def chunks(count: int, width: int, values: int = _CHUNK_VALUES) -> Iterator[slice]:
    """Slices over `count` vectors, by default small enough that a float copy of one stays in the cache."""
    size = max(1, values // max(width, 1))
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


class Space:
    """What all shards of an index share, so that they measure alike.

    Searchers keep *values*: the caller's vectors times `divisor`, which is 255 if the references were 8-bit pixels
    divided by 255, and otherwise 1. The type that values are held in never changes a distance.
    """

    def __init__(self, metric: Metric, normalization: Normalization, divisor: float) -> None:
        self.metric, self.normalization, self.divisor = metric, normalization, divisor
        self.width = len(normalization.offset)
        padded = np.zeros((2, self.width + -self.width % distance.LANES))
        offset = normalization.offset * divisor
        if (
            divisor != 1
        ):  # an offset that is a pixel becomes that very pixel, or cosine finds a direction in the rounding
            offset = np.where(np.isclose(offset, np.rint(offset), rtol=2.0**-22, atol=0), np.rint(offset), offset)
        padded[:, : self.width] = offset, normalization.scale
        scaled = bool((normalization.scale != 1).any())
        self.formula = distance.Formula(_METRICS[metric], self.width, scaled, float(divisor), *read_only(padded))
        self.fields = tuple(self.formula)  # see `kernels.nearest.scan`

    @classmethod
    def fit(cls, vectors: Array | Iterable[Array], metric: Metric, normalize: Normalize) -> Self:
        """Fit on all the references: one (n, d) array, or a stream of them."""
        divisors = [1.0, 255.0]

        def checked() -> Iterator[Array]:
            done = 0
            for block in [vectors] if isinstance(vectors, np.ndarray) else vectors:
                for part in chunks(*block.shape):
                    chunk = check_values(block[part], done)
                    divisors[:] = [divisor for divisor in divisors if _as_bytes(chunk, divisor) is not None]
                    done += len(chunk)
                    yield chunk

        normalization = fit_normalization(checked(), normalize)
        return cls(metric, normalization, divisors[0] if divisors else 1.0)

    def values(self, vectors: Array, first_row: int = 0) -> Array:
        """Check (n, d) vectors, and return their values: uint8 where that loses nothing, else floats."""
        if vectors.ndim != 2 or vectors.shape[1] != self.width:
            raise InvalidInputError(f"Expected vectors of shape (n, {self.width}), but got {vectors.shape}.")
        if vectors.dtype == np.uint8 and self.divisor == 1:
            return np.ascontiguousarray(vectors)
        vectors = check_values(vectors, first_row)
        if (pixels := _as_bytes(vectors, self.divisor)) is not None:
            return pixels
        if self.divisor == 1:
            return vectors
        products = np.empty(vectors.shape)
        undivide(vectors, self.divisor, products)
        return products

    def points(self, values: Array) -> Array:
        """The float64 points whose plain L1 or L2 distances order neighbours: normalised, and unit under cosine."""
        points: Array = values - self.formula.offset[: self.width]
        if self.formula.scaled:
            points *= self.normalization.scale
        if self.metric == "cosine":
            lengths = np.linalg.norm(points, axis=1, keepdims=True)
            points *= np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
        return points

    def spans(self, distances: Array) -> Array:
        """How far apart the points of vectors at these distances can lie."""
        return np.sqrt(2 * distances) if self.metric == "cosine" else distances * self.divisor

    def export(self) -> Stored:
        """The state that `restore` takes."""
        return Stored({"metric": self.metric, "divisor": self.divisor}, self.normalization._asdict())

    def __reduce__(self) -> tuple[object, ...]:
        # Unpickled arrays are writable, and for those every kernel would compile again.
        return self.restore, (self.export(),)

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        """The inverse of `export`."""
        normalization = Normalization(stored.arrays["offset"], stored.arrays["scale"])
        return cls(stored.settings["metric"], normalization, stored.settings["divisor"])


def check_values(vectors: Array, first_row: int = 0) -> Array:
    """The vectors as read-only uint8, float32 or float64, if every value is a number within the limit."""
    if vectors.dtype == np.uint8:
        return read_only(np.ascontiguousarray(vectors))
    vectors = read_only(np.ascontiguousarray(vectors, _float_for(vectors.dtype)))
    if not within(vectors, MAX_VALUE):
        row, column = np.argwhere(~(np.abs(vectors, dtype=np.float64) <= MAX_VALUE))[0]
        value = "NaN" if np.isnan(vectors[row, column]) else f"{vectors[row, column]:g}"
        raise InvalidInputError.at(
            first_row + row, f"Values must be finite and within ±{MAX_VALUE:g}, but {{rows}} holds {value}."
        )
    return vectors


@lru_cache(32)
def _float_for(dtype: np.dtype[np.generic]) -> type:
    return np.float32 if np.can_cast(dtype, np.float32) else np.float64


def _as_bytes(vectors: Array, divisor: float) -> Array | None:
    if vectors.dtype == np.uint8:
        return vectors if divisor == 1 else None
    pixels = np.empty(vectors.shape, np.uint8)
    return pixels if undivide(vectors, divisor, pixels) else None
