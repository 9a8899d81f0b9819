"""Scoring a grid on one set of features."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nearvote.analysis.tuning.folds import Fold, Splitting
from nearvote.analysis.tuning.grid import Search, within
from nearvote.analysis.tuning.results import Scheme, Trial
from nearvote.analysis.tuning.search import search_folds
from nearvote.contract import WIDE, Array
from nearvote.runtime import step
from nearvote.search import Space
from nearvote.voting import Holdout, vote
from nearvote.voting.lookalikes import lookalike_groups


class Rounds(NamedTuple):
    """The folds of a tuning. Rows past the references' are those of the held-out set."""

    scheme: Scheme
    usual: list[Fold]
    cautious: Sequence[Fold] = ()

    @classmethod
    def plan(
        cls, splitting: Splitting, vectors: Array, classes: Array, groups: Array | None, holdout: Holdout | None
    ) -> "Rounds":
        """Use the best evidence that there is: a held-out set, named groups, or else two schemes of folds."""
        Space.fit(vectors, "l2", "none")  # names a NaN by its row in the whole set, not in some fold
        if holdout is not None:
            return cls("validation", [splitting.beside(len(classes), len(holdout.classes))])
        if groups is not None:
            return cls("groups", splitting.split_groups(classes, groups))
        usual = splitting.split(classes, vectors)
        # Short vectors are measurements, not shots, and contiguous folds are the user's own way to keep shots together.
        if splitting.shuffled or splitting.contiguous or vectors.shape[1] < WIDE:
            return cls("folds", usual)
        alike = lookalike_groups(vectors.__getitem__, classes, least=splitting.rounds)
        are_distinct = len(np.unique(alike)) == len(alike)
        return cls("folds", usual, () if are_distinct else splitting.split_groups(classes, alike, quiet=True))


def score(
    vectors: Array,
    classes: Array,
    holdout: Holdout | None,
    rounds: Rounds,
    features: str,
    searches: list[Search],
    own_ks: bool,
    threads: int,
) -> Iterator[Trial]:
    """A trial for each vote of each search."""
    if holdout is not None:
        vectors, classes = np.concatenate([vectors, holdout.features]), np.concatenate([classes, holdout.classes])
    folds, usual = [*rounds.usual, *rounds.cautious], len(rounds.usual)
    sizes = [np.bincount(classes[fold.references], minlength=classes.max() + 1) for fold in folds]
    scored = [len(fold.scored) for fold in folds]
    searches = within(searches, min(len(fold.references) for fold in folds), own_ks)
    correct = [np.zeros((len(search.votes), len(folds)), np.int64) for search in searches]
    with step(f"Tuning {features}", len(searches) * sum(scored)) as advance:
        for number, fold, rows, found in search_folds(vectors, classes, folds, searches, threads):
            voters, truth = classes.take(found.ids), classes.take(rows)
            for place, settings in enumerate(searches[number].votes):
                winners = vote(voters, found.distances, sizes[fold], settings)
                correct[number][place, fold] += np.count_nonzero(winners == truth)
            advance(len(rows))
    for search, counts in zip(searches, correct, strict=True):
        for settings, shares in zip(search.votes, (counts / scored).tolist(), strict=True):
            yield Trial(
                *(settings.k, search.metric, settings.weights, search.normalize, features),
                fold_accuracy=tuple(shares[:usual]),
                learn=search.learn,
                cautious_accuracy=tuple(shares[usual:]),
            )
