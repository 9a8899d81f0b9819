"""Which images are scored in each round of tuning, and which are their references."""

import logging
import math
import warnings
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from nearvote.contract import Array, InvalidInputError, whole_number
from nearvote.voting.lookalikes import copy_groups, deal

_log = logging.getLogger("nearvote")
_FOLDS = 5


class Fold(NamedTuple):
    """Rows of the data, each in ascending order."""

    references: Array
    scored: Array


@dataclass(frozen=True)
class Splitting:
    """Cross-validation in `folds` rounds, or one round that holds out a share. The splits are scikit-learn's."""

    folds: int | None = None
    holdout: float | None = None
    contiguous: bool = False
    queries: int | None = None
    seed: int = 0
    shuffled: bool = False  # and nothing else: no val split, groups or look-alikes

    def __post_init__(self) -> None:
        if self.folds is not None and self.holdout is not None:
            raise InvalidInputError("Give either folds or holdout, not both.")
        if self.holdout is not None and not (isinstance(self.holdout, Real) and 0 < self.holdout < 1):
            raise InvalidInputError(f"holdout must be a share between 0 and 1, such as 0.2, not {self.holdout!r}.")
        if self.folds is not None:
            whole_number("folds", self.folds, 2)
        if self.queries is not None:
            whole_number("queries", self.queries, self.rounds)
        whole_number("seed", self.seed, 0)

    @property
    def rounds(self) -> int:
        """How many folds are scored."""
        return 1 if self.holdout else self.folds or _FOLDS

    def split(self, classes: Array, vectors: Array) -> list[Fold]:
        """Divide the images whose classes are at these positions.

        Images with equal `vectors` stay together, or each would be labelled by its own copy and k=1 would win.
        """
        originals = copy_groups(vectors)
        distinct = np.unique(originals)
        chosen = [self._held_out(classes[distinct], self.holdout)] if self.holdout else self._blocks(classes[distinct])
        parts = [np.flatnonzero(np.isin(originals, distinct[part])) for part in chosen]
        return self._folds(classes, parts, quiet=False)

    def split_groups(self, classes: Array, groups: Array, *, quiet: bool = False) -> list[Fold]:
        """Divide the images so that each group stays whole. Fewer groups than folds make a fold each."""
        if (count := len(np.unique(groups))) < 2:
            raise InvalidInputError("All images are in one group, and tuning needs at least 2 to hold one out.")
        if self.holdout:
            turns = deal(classes, groups, min(count, max(2, round(1 / self.holdout))), self.seed)
            return self._folds(classes, [np.flatnonzero(turns == 0)], quiet)
        turns = deal(classes, groups, min(count, self.rounds), self.seed)
        return self._folds(classes, [np.flatnonzero(turns == turn) for turn in range(turns.max() + 1)], quiet)

    def beside(self, references: int, held_out: int) -> Fold:
        """The one round of a set that is held out already, and whose rows follow the references'."""
        scored = np.random.default_rng(self.seed).permutation(held_out)[: self.queries]
        return Fold(np.arange(references), references + np.sort(scored))

    def _folds(self, classes: Array, parts: list[Array], quiet: bool) -> list[Fold]:
        rng, sizes = np.random.default_rng(self.seed), np.bincount(classes)
        folds, orphans = [], 0
        for number, part in enumerate(parts):
            scored = part
            if self.queries is not None and self.queries < sum(map(len, parts)):
                share = len(range(number, self.queries, len(parts)))
                scored = rng.choice(part, min(share, len(part)), replace=False)
            folds.append(Fold(np.delete(np.arange(len(classes)), part), np.sort(scored)))
            orphans += int((np.bincount(classes[part], minlength=len(sizes)) == sizes)[classes[scored]].sum())
        if orphans and not quiet:
            _log.warning(
                "%s scored images have no reference of their class outside their own fold, so they count as wrong.",
                f"{orphans:,}",
            )
        return folds

    def _blocks(self, classes: Array) -> list[Array]:
        if len(classes) < self.rounds:
            raise InvalidInputError(f"{self.rounds:,} folds need as many different images, not {len(classes):,}.")
        if self.contiguous and _in_runs(classes):
            # Dealing each class's rows to the folds in turn gives the blocks' sizes, and sorting the turns joins them.
            order, turns = np.argsort(classes, kind="stable"), np.arange(len(classes)) % self.rounds
            turns = turns[np.lexsort((turns, classes[order]))]
            return [order[turns == turn] for turn in range(self.rounds)]
        if self.contiguous:
            return np.array_split(np.arange(len(classes)), self.rounds)
        from sklearn.model_selection import KFold, StratifiedKFold

        can_stratify = np.bincount(classes).max() >= self.rounds
        splitter = (StratifiedKFold if can_stratify else KFold)(self.rounds, shuffle=True, random_state=self._state)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of small classes, which `split` reports
            return [scored for _, scored in splitter.split(classes, classes)]

    def _held_out(self, classes: Array, share: float) -> Array:
        rows, sizes = np.arange(len(classes)), np.bincount(classes)
        count = max(1, math.ceil(round(share * len(rows), 6)))
        if count >= len(rows):
            raise InvalidInputError(f"holdout={share} of {len(rows):,} different images leaves no references.")
        if self.contiguous and _in_runs(classes):
            order = np.argsort(classes, kind="stable")
            starts = np.cumsum(sizes) - sizes
            through_class = (rows - starts[classes[order]]) / sizes[classes[order]]
            return order[np.argsort(through_class, kind="stable")[-count:]]
        if self.contiguous:
            return rows[-count:]
        from sklearn.model_selection import train_test_split

        can_stratify = sizes.min() > 1 and len(sizes) <= min(count, len(rows) - count)
        strata = classes if can_stratify else None
        return np.asarray(train_test_split(rows, test_size=count, random_state=self._state, stratify=strata)[1])

    @property
    def _state(self) -> int:
        return self.seed % 2**32  # all that scikit-learn takes


def _in_runs(classes: Array) -> bool:
    """Whether the rows are nearer to sorted by class than to shuffled, by how often the class changes.

    A block of such rows would hold classes that the others lack, so blocks are cut within each class.
    """
    sizes = np.bincount(classes)
    if_sorted, if_shuffled = np.count_nonzero(sizes) - 1, len(classes) - sizes @ sizes / len(classes)
    return bool(2 * np.count_nonzero(np.diff(classes)) < if_sorted + if_shuffled)
