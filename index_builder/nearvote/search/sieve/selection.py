"""A mask in the form that the traversal reads."""

from typing import Self

import numpy as np

from nearvote.contract import Array
from nearvote.search.calibration import rungs_of
from nearvote.search.kernels import read_only
from nearvote.search.kernels.bounds import Allowed, Tables
from nearvote.search.kernels.bundle import Bundle
from nearvote.search.kernels.nearest import RUN
from nearvote.search.mask import CellCounts, Mask
from nearvote.search.searcher import EVERY_ROW


def everything(tables: Tables) -> Allowed:
    """No mask."""
    return Allowed(EVERY_ROW, read_only(tables.cells[:, 1].copy()), EVERY_ROW)


class Selection:
    """The allowed positions of a sieve's first level. The sieve keeps here what it makes of them."""

    def __init__(self, position_of: Array, lanes: Mask, counts: CellCounts) -> None:
        self._position_of, self._lanes, self._counts = position_of, lanes, counts
        self.bundle: Bundle | None = None
        self.repacked: Bundle | None = None
        self.served = 0  # queries

    @classmethod
    def of(cls, mask: Mask, tables: Tables, places: Array) -> Self:
        """Put a mask in the order of the tables, whose `packing.places` are given."""
        rows, lanes = mask.rows, np.zeros(len(tables.rows) + RUN, bool)
        lanes[places[:, 0][rows]] = True
        return cls(places[:, 0], Mask(lanes), CellCounts.of(rows, places[:, 1], tables.cells[:, 1]))

    def without(self, rows: Array) -> Self:
        """See `mask.Derived`."""
        return type(self)(self._position_of, self._lanes.without(self._position_of[rows]), self._counts.without(rows))

    def allowed(self) -> Allowed:
        """What the traversal takes."""
        return Allowed(self._lanes.bits, read_only(self._counts.allowed), read_only(rungs_of(self._counts)))
