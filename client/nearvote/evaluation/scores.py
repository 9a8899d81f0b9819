"""Accuracy, recall and their uncertainty, from answers that are already in hand. Shares run from 0 to 1."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array

_Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """A two-sided 95% confidence interval."""

    low: float
    high: float


class ClassScores(NamedTuple):
    """One entry for each class that is a true or a predicted label. A score with nothing to count is NaN."""

    classes: Array
    support: Array
    precision: Array
    recall: Array
    f1: Array


def accuracy_interval(correct: int, count: int) -> Interval:
    """Wilson's score interval, which stays honest near 100% and for few queries."""
    middle = (correct + _Z**2 / 2) / (count + _Z**2)
    half = _Z * math.sqrt(correct * (count - correct) / count + _Z**2 / 4) / (count + _Z**2)
    return Interval(max(middle - half, 0.0), min(middle + half, 1.0))


def loss_interval(baseline_right: Array, right: Array) -> Interval:
    """The accuracy lost against a baseline that answered the same queries.

    This is Bonett and Price's paired interval. Only queries on which the two differ widen it, so it is far
    tighter than two separate intervals, yet it keeps some width when no difference was seen.
    """
    count = len(right) + 2
    lost = (int((baseline_right & ~right).sum()) + 1) / count
    gained = (int((right & ~baseline_right).sum()) + 1) / count
    half = _Z * math.sqrt((lost + gained - (lost - gained) ** 2) / count)
    return Interval(max(lost - gained - half, -1.0), min(lost - gained + half, 1.0))


def recall_by_distance(distances: Array, exact_distances: Array) -> float:
    """The share of neighbours, (n, k), that lie no farther than the true k-th. A tie is no miss."""
    return float((distances <= exact_distances[:, -1:]).mean())


def frontier(speeds: Sequence[float], qualities: Sequence[float]) -> list[bool]:
    """Mark the points that no other point beats on one measure while matching it on the other."""
    points = list(zip(speeds, qualities, strict=True))
    return [
        not any(other != point and other[0] >= point[0] and other[1] >= point[1] for other in points)
        for point in points
    ]


def class_scores(truth: Array, predicted: Array) -> ClassScores:
    """Precision, recall and F1 by label."""
    classes, positions = np.unique([truth, predicted], return_inverse=True)
    support, claimed, hits = (
        np.bincount(some, minlength=len(classes)) for some in (*positions, positions[0][truth == predicted])
    )
    with np.errstate(invalid="ignore"):
        return ClassScores(classes, support, hits / claimed, hits / support, 2 * hits / (support + claimed))


def confusion(truth: Array, predicted: Array, classes: Array) -> Array:
    """Counts by true label (rows) and predicted label (columns), among the sorted `classes` alone."""
    among = np.isin(truth, classes) & np.isin(predicted, classes)
    counts = np.zeros((len(classes), len(classes)), np.int64)
    np.add.at(counts, (np.searchsorted(classes, truth[among]), np.searchsorted(classes, predicted[among])), 1)
    return counts
