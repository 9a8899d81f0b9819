"""What tuning found."""

import statistics
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nearvote.contract import Effort, Metric, Normalize, Ties, Weights
from nearvote.index.options import BuildOptions

Scheme: TypeAlias = Literal["folds", "groups", "validation"]


@dataclass(frozen=True)
class Trial:
    """One point of the grid, and the share of each fold that it labelled rightly."""

    k: int
    metric: Metric
    weights: Weights
    normalize: Normalize
    features: str
    fold_accuracy: tuple[float, ...]
    learn: bool = False
    cautious_accuracy: tuple[float, ...] = ()  # in folds that keep look-alikes together, if those were scored

    @property
    def mean(self) -> float:
        """The folds' mean accuracy."""
        return statistics.fmean(self.fold_accuracy)

    @property
    def spread(self) -> float:
        """The standard deviation of the folds' accuracies; 0 for a hold-out."""
        return statistics.pstdev(self.fold_accuracy)

    @property
    def cautious(self) -> float:
        """The mean accuracy with look-alikes kept together where that was scored, and otherwise `mean`."""
        return statistics.fmean(self.cautious_accuracy or self.fold_accuracy)


@dataclass(frozen=True)
class Tuning:
    """Every trial, in the order of the grid with k varying fastest, and the options that they shared."""

    trials: tuple[Trial, ...]
    fold_sizes: tuple[int, ...]  # images scored
    ties: Ties = "nearest"
    balance: bool = False
    deskew: bool = False
    effort: Effort | None = None
    scheme: Scheme = "folds"  # what `fold_accuracy` was scored on

    @property
    def ranked(self) -> list[Trial]:
        """The trials by falling cautious accuracy, and then by falling mean. Equals stay in the grid's order."""
        return sorted(self.trials, key=lambda trial: (-round(trial.cautious, 12), -round(trial.mean, 12)))

    @property
    def best(self) -> Trial:
        """The first of `ranked`."""
        return self.ranked[0]

    @property
    def build_options(self) -> BuildOptions:
        """The options with which `Index.build` stores the winner."""
        best = self.best
        options: BuildOptions = {
            "k": best.k,
            "metric": best.metric,
            "weights": best.weights,
            "normalize": best.normalize,
            "features": best.features,
            "ties": self.ties,
            "balance": self.balance,
            "deskew": self.deskew and best.features == "gradients",
        }
        if best.learn or best.features != "pixels":
            options["learn"] = best.learn
        if self.effort and best.features not in ("pixels", "gradients"):
            options["effort"] = self.effort
        return options
