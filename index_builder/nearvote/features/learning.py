"""A metric learned from the labels, in closed form: subclass discriminant analysis.

Directions in which a class varies are shrunk (whitening by the scatter within classes), and those that part the class
means are stressed. A large class is first split into subclasses by k-means, since "dog" has many looks and one mean
would hide them. The other directions stay in at a lower weight, for classes that come later and for unknown images.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError
from nearvote.runtime import native_threads, run_parts
from nearvote.runtime.jit import kernel, subroutine

MAX_FEATURES = 4096  # fitting takes the cube of this
SUGGESTED: Mapping[str, Any] = {"metric": "cosine", "weights": "softmax", "k": 20}
"""The index options that suit learned vectors."""

_SAMPLE_VALUES = 1 << 26  # of the references that a fit reads
_LEAST_WIDTH, _MOST_WIDTH, _WIDTH_A_CLASS = 128, 512, 3

# These were chosen on validation data of Grocery, CIFAR-10, Fashion-MNIST and MNIST together, from 20 references up.
_SUBCLASS_SIZE, _MOST_SUBCLASSES, _CLUSTERING_WIDTH = 100, 30, 64
_REST = 0.3  # the weight of the directions that part no class means
# Directions that part the classes by far are damped, since the close calls lie along the others: a ratio r of scatter
# between classes to scatter within them weighs (1 + r / _STRONG) ** -_EVENING.
_STRONG, _EVENING = 30.0, 0.4
_SHRINKAGE = 0.07  # of the scatter toward a multiple of the identity, given ample references
_FEW_SHRINKAGE = 0.7  # given far fewer references than features
_SUBCLASS_SHRINKAGE = 0.4  # k-means makes tight clusters of any data, so their scatter is trusted less
_LIFT = 2.0  # in deviations within a class

_PART = 256
_LANES = 64


@dataclass(frozen=True, eq=False)
class LearnedMetric:
    """Maps features x to the unit vector along `((x - mean) @ matrix, lift)`.

    The constant last coordinate keeps the distance from the mean, which unit length would lose.
    """

    mean: Array  # float64, (d,)
    matrix: Array  # float32, (d, width - 1)
    lift: float

    @property
    def width(self) -> int:
        """The length of a learned vector."""
        return int(self.matrix.shape[1]) + 1

    @cached_property
    def _padded(self) -> Array:
        """The matrix with whole vectors of lanes in each row, so that the kernel's loop has no remainder."""
        return np.pad(self.matrix, [(0, 0), (0, -self.matrix.shape[1] % _LANES)])

    @classmethod
    def fit(cls, features: Array, classes: Array) -> Self:
        """Learn from (n, d) features and their (n,) class positions. Of very many, it reads only `fitting_rows`."""
        check_learnable(features.shape[1])
        rows = fitting_rows(classes, features.shape[1])
        classes = np.unique(classes[rows], return_inverse=True)[1]
        points, mean, scale = _standardized(features, rows)
        width = min(max(_LEAST_WIDTH, _WIDTH_A_CLASS * (int(classes.max()) + 1)), _MOST_WIDTH)
        with native_threads(1):  # so that the result does not depend on the thread count
            matrix = _learn(points, classes, min(width - 1, features.shape[1]))
        return cls(mean, np.ascontiguousarray(matrix, np.float32), _LIFT * scale)

    def __call__(self, features: Array, threads: int = 1) -> Array:
        """The learned vectors, float32 (n, width). Each is the same in any batch and on any processor."""
        if features.ndim != 2 or features.shape[1] != len(self.mean):
            raise InvalidInputError(f"Expected vectors of shape (n, {len(self.mean)}), but got {features.shape}.")
        vectors = np.empty((len(features), self.width), np.float32)

        def project(part: slice) -> None:
            done = _project(_for_kernel(features[part]), self.mean, self._padded, self.lift, vectors[part])
            if part.start + done < part.stop:
                raise _not_finite(part.start + done)

        if len(features) <= _PART:
            project(slice(0, len(features)))
        else:
            run_parts(project, len(features), _PART, threads)
        return vectors

    def export(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """The JSON settings and the arrays that `restore` takes."""
        return {"lift": self.lift}, {"mean": self.mean, "matrix": self.matrix}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        """The inverse of `export`."""
        return cls(np.array(arrays["mean"]), np.array(arrays["matrix"]), float(settings["lift"]))


def check_learnable(features: int) -> None:
    """Refuse vectors that are too long to learn from."""
    if features > MAX_FEATURES:
        raise LimitError(
            f"learn works on up to {MAX_FEATURES:,} features, and these vectors have {features:,}. "
            "Give a smaller size, or use features='gradients' or an encoder."
        )


def fitting_rows(classes: Array, features: int) -> Array:
    """A repeatable sample of bounded size, ascending, that takes from small classes before large ones."""
    most = _SAMPLE_VALUES // max(features, _MOST_WIDTH)
    if len(classes) <= most:
        return np.arange(len(classes))
    shuffled = np.random.default_rng(0).permutation(len(classes))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    turns = np.empty(len(classes), np.int64)
    turns[by_class] = np.arange(len(classes)) - np.searchsorted(classes[by_class], classes[by_class])
    return np.sort(shuffled[np.argsort(turns[shuffled], kind="stable")[:most]])


def rows_by_class(classes: Array) -> list[Array]:
    """The ascending rows of each class that has any."""
    order = np.argsort(classes, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(classes[order])) + 1)


def class_means(points: Array, classes: Array) -> Array:
    """The mean of each class. Every position up to the highest must have a point."""
    from scipy.sparse import csr_array

    shares = (1 / np.bincount(classes)).astype(points.dtype)[classes]
    return np.asarray(csr_array((shares, (classes, np.arange(len(classes))))) @ points)


def _standardized(features: Array, rows: Array) -> tuple[Array, Array, float]:
    """Those rows as float32, less their mean and divided by their greatest magnitude; then the mean and the divisor."""
    parts = [slice(start, start + _PART) for start in range(0, len(rows), _PART)]
    total, low, high = np.zeros(features.shape[1]), np.inf, -np.inf
    for part in parts:
        chunk = features[rows[part]]
        if chunk.dtype.kind == "f" and not (finite := np.isfinite(chunk).all(axis=1)).all():
            raise _not_finite(int(rows[part][finite.argmin()]))
        total += chunk.sum(axis=0, dtype=np.float64)
        low, high = np.minimum(low, chunk.min(axis=0)), np.maximum(high, chunk.max(axis=0))
    mean = total / len(rows)
    scale = float(np.maximum(high - mean, mean - low).max()) or 1.0
    points = np.empty((len(rows), len(mean)), np.float32)
    for part in parts:
        points[part] = (features[rows[part]] - mean) / scale
    return points, mean, scale


def _learn(points: Array, classes: Array, width: int) -> Array:
    """The (d, width) matrix for centred points."""
    count, features = points.shape
    basis = None
    if count < features:  # work within the points' span, padded with random directions: the cost follows the count
        padding = np.random.default_rng(0).standard_normal((features, max(0, width - count)), np.float32)
        basis = np.linalg.qr(np.hstack([points.T, padding]))[0]
        points = points @ basis
    total = (points.T @ points).astype(np.float64) / count

    spare = count - (int(classes.max()) + 1)  # the scatter's degrees of freedom
    shrinkage = _SHRINKAGE + (_FEW_SHRINKAGE - _SHRINKAGE) * features**2 / (features**2 + spare**2)
    if split := float((np.bincount(classes)[classes] >= 2 * _SUBCLASS_SIZE).mean()):
        shrinkage = max(shrinkage, split * _SUBCLASS_SHRINKAGE)
        coarse = _directions(points, classes, total, features, shrinkage, min(width, _CLUSTERING_WIDTH))[0]
        classes = _subclasses(points @ coarse.astype(np.float32), classes)
    directions, weights = _directions(points, classes, total, features, shrinkage, width)
    matrix: Array = directions * weights
    return matrix if basis is None else basis @ matrix


def _directions(
    points: Array, classes: Array, total: Array, features: int, shrinkage: float, width: int
) -> tuple[Array, Array]:
    """`width` whitened directions and their weights: those that part the class means, then those that vary most."""
    from scipy.linalg import cholesky, solve_triangular

    means = class_means(points, classes) * np.sqrt(np.bincount(classes) / len(classes))[:, None]
    within = total - means.T @ means
    # The floor stands in for the scatter where there is none, as with one reference a class.
    variance = (max(np.trace(within), 1e-2 * np.trace(total)) or 1.0) / features
    identity = np.eye(len(total))
    root = cholesky((1 - shrinkage) * within + shrinkage * variance * identity, lower=True)
    whitening = solve_triangular(root, identity, lower=True).T

    means = means @ whitening
    parting = min(len(means) - 1, width)
    directions = _leading(means.T @ means, parting)
    strengths = 1 + ((means @ directions) ** 2).sum(axis=0) / _STRONG
    weights = np.full(width, _REST)
    weights[:parting] = (strengths / strengths.mean()) ** -_EVENING if parting else 1
    if parting < width:
        spread = whitening.T @ total @ whitening + identity  # the identity ranks idle directions above removed ones
        spread -= directions @ (directions.T @ spread)
        spread -= (spread @ directions) @ directions.T
        directions = np.hstack([directions, _leading(spread, width - parting)])
    return whitening @ directions, weights


def _leading(scatter: Array, count: int) -> Array:
    """The eigenvectors with the largest eigenvalues, as columns, largest first."""
    return np.asarray(np.linalg.eigh(scatter.astype(np.float32))[1][:, ::-1][:, :count], np.float64)


def _subclasses(points: Array, classes: Array) -> Array:
    """Split each large class by a few rounds of k-means on the points' directions."""
    points = points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-20)
    rng = np.random.default_rng(0)
    subclasses = classes * _MOST_SUBCLASSES
    for rows in rows_by_class(classes):
        if (count := min(len(rows) // _SUBCLASS_SIZE, _MOST_SUBCLASSES)) > 1:
            members = points[rows]
            centres = members[rng.choice(len(rows), count, replace=False)]
            for _ in range(8):
                nearest = (members @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
                centres = class_means(members, np.unique(nearest, return_inverse=True)[1])
            subclasses[rows] += nearest
    return np.unique(subclasses, return_inverse=True)[1]


def _for_kernel(features: Array) -> Array:
    """One of the three array types that the kernel is compiled for."""
    view = np.ascontiguousarray(features, None if features.dtype.str[1:] in ("u1", "f4") else np.float64).view()
    view.flags.writeable = False
    return view


def _not_finite(row: int) -> InvalidInputError:
    return InvalidInputError(f"Values must be finite, but row {row} holds NaN or infinity.")


@kernel
def _project(features: Array, mean: Array, matrix: Array, lift: float, vectors: Array) -> int:
    """Fill `vectors`, and return how many rows were finite before the first that was not.

    Each coordinate is summed in one fixed order, which BLAS does not promise.
    """
    width = vectors.shape[1] - 1
    scaled, sums = np.empty(len(matrix), np.float32), np.empty(matrix.shape[1], np.float32)
    for row in range(len(features)):
        unit = lift
        square = _multiply(features[row], mean, unit, matrix, scaled, sums)
        if not square < np.inf:  # the length is dropped in the end, so a larger unit brings any values into range
            for at in range(len(mean)):
                unit = max(unit, abs(features[row, at] - mean[at]))
            square = _multiply(features[row], mean, unit, matrix, scaled, sums)
            if not square < np.inf:
                return row
        square += (lift / unit) ** 2
        inverse = 1 / math.sqrt(square) if square else 0.0
        for to in range(width):
            vectors[row, to] = sums[to] * inverse
        vectors[row, width] = lift / unit * inverse
    return len(features)


@subroutine
def _multiply(features: Array, mean: Array, unit: float, matrix: Array, scaled: Array, sums: Array) -> float:
    """Fill `sums` with `(features - mean) / unit @ matrix`, and return its squared length."""
    count, width = matrix.shape
    for at in range(count):
        scaled[at] = (features[at] - mean[at]) / unit
    for to in range(width):
        sums[to] = 0
    for at in range(0, count - 3, 4):
        a, b, c, d = scaled[at], scaled[at + 1], scaled[at + 2], scaled[at + 3]
        first, second, third, fourth = matrix[at], matrix[at + 1], matrix[at + 2], matrix[at + 3]
        for to in range(width):
            sums[to] += (a * first[to] + b * second[to]) + (c * third[to] + d * fourth[to])
    for at in range(count - count % 4, count):
        for to in range(width):
            sums[to] += scaled[at] * matrix[at, to]
    square = 0.0
    for to in range(width):
        square += np.float64(sums[to]) * np.float64(sums[to])
    return square
