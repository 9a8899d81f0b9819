"""The parts of a vote that are worked out only for a caller who reads them."""

from collections.abc import Callable

from nearvote.contract import Array
from nearvote.contract.shares import Shares
from nearvote.voting.calibration import Calibration
from nearvote.voting.counting import Rule, share_out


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
        return self._calibration().chances(self._positions, self._distances, *self._count(), self._rule)

    def _count(self) -> tuple[Array, Shares]:
        if self._counted is None:
            self._counted = share_out(self._positions, self._distances, self._sizes, self._rule)
        return self._counted
