"""Which of a searcher's references a search may return: filters and tombstones."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np

from nearvote.contract import Array
from nearvote.search.kernels import read_only

SPARSE = 8  # rows for each allowed one. From there on a search is exact, since few are left to measure.
_WORD = 64  # bits that kernels read at a time


class Derived(Protocol):
    """The form that a searcher gives a mask."""

    def without(self, rows: Array) -> Self:
        """The same after these rows, all of which it allows, are excluded."""


_Form = TypeVar("_Form", bound=Derived)


class Mask:
    """An immutable set of one searcher's rows: `count` of its `size`.

    The first search may derive a form of its own from it, in time that grows with the size. So keep a mask between
    searches, and narrow it with `without`, which carries that form along.
    """

    __slots__ = ("_derived", "bits", "count", "size")

    def __init__(self, allowed: Array) -> None:
        if allowed.dtype != np.bool_ or allowed.ndim != 1:
            raise TypeError(f"A mask takes one boolean for each row, not {allowed.dtype} of shape {allowed.shape}.")
        bits = np.zeros(-(-len(allowed) // _WORD) * _WORD // 8, np.uint8)
        bits[: -(-len(allowed) // 8)] = np.packbits(allowed, bitorder="little")
        self.bits = read_only(bits)  # the lowest bit first, in whole words
        self.size, self.count = len(allowed), int(np.count_nonzero(allowed))
        self._derived: tuple[object, Any] | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether it allows at most one row in SPARSE."""
        return self.count * SPARSE <= self.size

    @staticmethod
    def from_bytes(bits: bytes, size: int) -> "Mask":
        """The mask of so many rows whose `bits` these are."""
        return Mask(np.unpackbits(np.frombuffer(bits, np.uint8), count=size, bitorder="little").view(np.bool_))

    @property
    def array(self) -> Array:
        """A new boolean array, (size,)."""
        return np.unpackbits(self.bits, count=self.size, bitorder="little").view(np.bool_)

    @property
    def rows(self) -> Array:
        """The allowed rows, ascending."""
        return np.flatnonzero(self.array)

    def without(self, rows: Array) -> "Mask":
        """The mask less these rows, which may repeat or be excluded already."""
        rows = np.asarray(rows, np.int64)
        rows = np.unique(rows) if len(rows) > 1 else rows
        if len(rows) and not 0 <= rows[0] <= rows[-1] < self.size:
            raise IndexError(f"The mask has {self.size} rows, but these run from {rows[0]} to {rows[-1]}.")
        places, flags = rows >> 3, (1 << (rows & 7)).astype(np.uint8)
        rows, bits = rows[self.bits[places] & flags != 0], self.bits.copy()
        np.bitwise_and.at(bits, places, ~flags)
        fewer = object.__new__(Mask)
        fewer.bits, fewer.size, fewer.count = read_only(bits), self.size, self.count - len(rows)
        derived = self._derived
        fewer._derived = derived and (derived[0], derived[1].without(rows))
        return fewer

    def derived(self, owner: object, derive: Callable[["Mask"], _Form]) -> _Form:
        """`derive(self)`, remembered for the last owner that asked. Threads that race only do the work twice."""
        derived = self._derived
        if derived is None or derived[0] is not owner:
            self._derived = derived = owner, derive(self)
        form: _Form = derived[1]
        return form

    def __and__(self, other: "Mask") -> "Mask":
        return Mask(self.array & other.array)

    def __reduce__(self) -> tuple[object, ...]:
        return Mask, (self.array,)


class CellCounts(NamedTuple):
    """What a mask leaves of each cell."""

    cell_of: Array  # (rows,)
    sizes: Array  # int64, (cells,)
    allowed: Array  # likewise

    @classmethod
    def of(cls, rows: Array, cell_of: Array, sizes: Array) -> Self:
        """Count the allowed rows."""
        return cls(cell_of, sizes, np.bincount(cell_of[rows], minlength=len(sizes)))

    def without(self, rows: Array) -> Self:
        """See `Derived`."""
        return self._replace(allowed=self.allowed - np.bincount(self.cell_of[rows], minlength=len(self.sizes)))
