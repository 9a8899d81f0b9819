"""`Votes`, with the parts that are worked out only for a caller who reads them."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from nearvote.contract import Array, InvalidInputError, Neighbors, UnsupportedError, Votes
from nearvote.contract.shares import Shares
from nearvote.voting.calibration import Calibration
from nearvote.voting.counting import Judgement, Rule, share_out, vote


class Tally:
    """Holds what `vote` was given, and a way to get the calibration."""

    __slots__ = ("_calibration", "_counted", "_distances", "_positions", "_rule", "_sizes")

    def __init__(
        self, positions: Array, distances: Array, sizes: Array, rule: Rule, calibration: Callable[[], Calibration]
    ) -> None:
        self._positions, self._distances, self._sizes = positions, distances, sizes
        self._rule, self._calibration = rule, calibration
        self._counted: tuple[Array, Shares] | None = None

    def shares(self) -> Shares:
        """Each class's share of the vote."""
        return self._count()[1]

    def chances(self) -> Array:
        """The calibrated chance of each entry of `shares`. A query's winner has the highest."""
        return self._calibration().chances(
            self._positions, self._distances, *self._count(), self._rule, len(self._sizes)
        )

    def _count(self) -> tuple[Array, Shares]:
        if self._counted is None:
            self._counted = share_out(self._positions, self._distances, self._sizes, self._rule)
        return self._counted


def votes_of(
    neighbors: Neighbors,
    positions: Array,
    classes: Array,
    sizes: Array,
    rule: Judgement,
    calibration: Callable[[], Calibration],
) -> Votes:
    """Label each query by its neighbours, whose classes are at `positions` among the sorted `classes`."""
    distances = neighbors.distances
    labels = classes[vote(positions, distances, sizes, rule)]
    if rule.max_distance is None:
        known = np.empty(len(labels), np.bool_)
        known.fill(True)  # in a third of the time of `np.ones`
    else:
        known = distances[:, 0] <= rule.max_distance
    return Votes(labels, classes, known, neighbors, Tally(positions, distances, sizes, rule, calibration))


def vote_by_label(neighbors: Neighbors, classes: Any, sizes: Any, settings: Judgement) -> Votes:
    """Vote without the index at hand, given its sorted `classes` and their `sizes` as `IndexInfo` lists them."""
    classes = np.asarray(classes)
    if len(sizes) != len(classes) or not np.isin(neighbors.labels, classes).all():
        raise InvalidInputError("Every neighbour's label must be among the classes, and each class needs a size.")
    return votes_of(neighbors, np.searchsorted(classes, neighbors.labels), classes, sizes, settings, _uncalibrated)


def _uncalibrated() -> NoReturn:
    raise UnsupportedError("Confidence comes from an index's calibration. Use Index.vote in place of vote_by_label.")
