"""How far a confidence can be trusted, and what it buys to act only on the surest answers."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array

BINS = 10


class Bins(NamedTuple):
    """The queries by tenths of confidence: their mean confidence, number and number right. Empty ones are left out."""

    confidence: Array
    counts: Array
    correct: Array


class Cuts(NamedTuple):
    """For each distinct confidence, falling: the share of queries at least that sure, and the share of those right."""

    confidence: Array
    kept: Array
    precision: Array


@dataclass(frozen=True)
class Threshold:
    """Of the answers with at least this `confidence`, the share `precision` is right. They are `kept` of all."""

    confidence: float
    precision: float
    kept: float


def binned(confidence: Array, right: Array) -> Bins:
    """The points of a reliability diagram."""
    places = np.minimum((confidence * BINS).astype(np.intp), BINS - 1)
    counts = np.bincount(places)
    sums, correct = (np.bincount(places, values)[counts > 0] for values in (confidence, right))
    return Bins(sums / counts[counts > 0], counts[counts > 0], correct.astype(np.int64))


def calibration_error(confidence: Array, right: Array) -> float:
    """The expected calibration error: the gap between confidence and accuracy in each tenth, averaged over queries."""
    bins = binned(confidence, right)
    return float(np.abs(bins.confidence * bins.counts - bins.correct).sum() / len(right))


def cuts(confidence: Array, right: Array) -> Cuts:
    """Every threshold that there is."""
    order = np.argsort(-confidence, kind="stable")
    ends = np.flatnonzero(np.diff(confidence[order], append=-1))  # a threshold can't part equal confidences
    return Cuts(confidence[order[ends]], (ends + 1) / len(order), right[order].cumsum()[ends] / (ends + 1))


def threshold(confidence: Array, right: Array, precision: float) -> Threshold | None:
    """The lowest threshold, to three decimals, at which `precision` is reached. None if none reaches it."""
    found = cuts(np.floor(confidence * 1000) / 1000, right)
    if not len(reaching := np.flatnonzero(found.precision >= precision)):
        return None
    at = reaching[-1]
    return Threshold(float(found.confidence[at]), float(found.precision[at]), float(found.kept[at]))
