"""Choosing k, the metric, the weights, the normalisation, the features and whether to learn, by validation.

Features are extracted once. Each fold is searched once for each way of measuring distance, at the largest k, and
every k and weighting then votes on a prefix of those neighbours.
"""

from nearvote.analysis.tuning.results import Trial, Tuning
from nearvote.analysis.tuning.tuning import build_tuned, tune

__all__ = ["Trial", "Tuning", "build_tuned", "tune"]
