"""What one version of an index knows of how often its vote is right."""

import logging
import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from nearvote.contract import Array, NearvoteError
from nearvote.datasets import Dataset
from nearvote.features.pipeline import Pipeline
from nearvote.search import Stored
from nearvote.voting import SAMPLE, Calibration, Evidence, Holdout

_RENEW = 0.2  # the share of the references, or of the classes, that may change before evidence is gathered again

_log = logging.getLogger("nearvote")


class Confidence:
    """The evidence, which is gathered when it is first needed, and then stored and handed on to later versions."""

    def __init__(self, groups: Array | None = None, evidence: Evidence | None = None, drift: float = 0.0) -> None:
        self._groups = groups  # of the first ids, as the build's data named them
        self._evidence, self._drift = evidence, drift
        self._calibration: Calibration | None = None
        self._gathering = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._groups, self._evidence, self._drift)

    def groups_of(self, ids: Array) -> Array | None:
        """The named groups of these references, if the build had any. One added later is a group of its own."""
        groups = self._groups
        return None if groups is None else np.where(ids < len(groups), groups.take(ids, mode="clip"), ids)

    def evidence(self, gather: Callable[[], Evidence]) -> Evidence:
        """The evidence, from `gather` if there is none yet."""
        with self._gathering:
            if self._evidence is None:
                self._evidence = gather()
            return self._evidence

    def calibration(self, gather: Callable[[], Evidence], positions: Array, sizes: Array) -> Calibration:
        """The calibration, given each id's class and each class's size."""
        if self._calibration is None:
            self._calibration = Calibration(self.evidence(gather), positions, sizes)
        return self._calibration

    def after(self, drift: float, *, only_added: bool) -> Self:
        """For the next version, in which that share of the references or classes has changed."""
        if self._evidence is None or self._drift + drift > _RENEW:
            return type(self)(self._groups)
        following = type(self)(self._groups, self._evidence, self._drift + drift)
        if only_added:  # the evidence's own references are as they were, so the fitted models stand
            following._calibration = self._calibration
        return following

    def export(self, gather: Callable[[], Evidence]) -> Stored:
        """The state that `restore` takes."""
        settings, arrays = self.evidence(gather).export()
        return Stored(
            {**settings, "drift": self._drift}, arrays if self._groups is None else {**arrays, "groups": self._groups}
        )

    @classmethod
    def restore(cls, stored: Stored) -> Self:
        """The inverse of `export`."""
        return cls(stored.arrays.get("groups"), Evidence.restore(*stored), stored.settings["drift"])


def holdout_of(
    validation: Dataset, pipeline: Pipeline, classes: Array, threads: int, most: int = SAMPLE
) -> Holdout | None:
    """The features and classes of so many of the images whose labels are among `classes`."""
    places = {str(label): position for position, label in enumerate(classes.tolist())}
    positions = np.array([places.get(str(label), -1) for label in validation.labels.tolist()], np.intp)
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(positions >= 0))[:most])
    return Holdout(pipeline.vectors(validation[rows], threads), positions[rows]) if len(rows) else None


def own_holdout(dataset: Dataset | None, pipeline: Pipeline, classes: Array, threads: int) -> Holdout | None:
    """`holdout_of` the data set's `val` split. Nobody asked for that, so a fault in it only earns a warning."""
    try:
        return holdout_of(dataset.validation(), pipeline, classes, threads) if dataset and dataset.validation else None
    except NearvoteError as error:
        _log.warning("Going on without the val split: %s", error)
        return None
