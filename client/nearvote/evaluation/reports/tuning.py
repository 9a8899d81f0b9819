"""The page for a tuning."""

import os
from collections import defaultdict
from typing import get_args

from nearvote.contract import Weights
from nearvote.evaluation import summaries
from nearvote.evaluation.reports import plots
from nearvote.evaluation.reports.page import write_page
from nearvote.index import Trial, Tuning

_PANELS = 7
_LEADERS = 10


def write_tuning_report(tuning: Tuning, path: str | os.PathLike[str]) -> None:
    """Write the page: a panel for each way of measuring distance, with a curve for each weighting."""
    ranked = tuning.ranked
    panels: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))  # both levels the best first
    for trial in ranked:
        metric = f"learned {trial.metric}" if trial.learn else trial.metric
        panels[f"{metric} on {trial.features}, normalize {trial.normalize}"][trial.weights].append(trial)
    shown = dict(list(panels.items())[:_PANELS])
    shares = [s for panel in shown.values() for trials in panel.values() for t in trials for s in t.fold_accuracy]
    styles = dict(zip(get_args(Weights), plots.styles(len(get_args(Weights))), strict=True))

    def curve(weights: str, trials: list[Trial]) -> plots.Curve:
        return plots.Curve(
            styles[weights], *zip(*sorted((t.k, t.fold_accuracy, t.mean, t.spread) for t in trials), strict=True)
        )

    figures = []
    for title, panel in shown.items():
        winner = (tuning.best.k, tuning.best.mean) if title == next(iter(shown)) else None
        plot = plots.accuracy_by_k([curve(*item) for item in panel.items()], (min(shares), max(shares)), winner)
        figures.append((title, plot, [(f"{weights} weights", styles[weights]) for weights in panel]))
    write_page(
        path,
        "tuning.html",
        winner=summaries.winner(tuning),
        figures=figures,
        omitted=len(panels) - len(shown),
        leaders=summaries.trials_table(tuning, ranked[:_LEADERS]),
        trials=summaries.trials_table(tuning, tuning.trials, folds=True),
    )
