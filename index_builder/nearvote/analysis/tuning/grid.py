"""The settings that tuning tries, grouped so that each group needs only one search."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple, get_args

from nearvote.contract import InvalidInputError, Metric, Normalize, Weights
from nearvote.features import Extractor
from nearvote.index.building import may_learn, suggested
from nearvote.index.options import Options, Settings

_log = logging.getLogger("nearvote")

AXES = ("k", "metric", "weights", "normalize", "learn")
_USUAL_KS = (1, 3, 5, 7, 10, 15, 20, 30, 50)


class Search(NamedTuple):
    """One way to measure distance, and the votes that are taken on its neighbours."""

    metric: Metric
    normalize: Normalize
    votes: list[Settings]
    learn: bool = False


def as_list(name: str, values: Any) -> list[Any]:
    """An option's values: none for None, one for a single value, and otherwise each once, in order."""
    if values is None:
        return []
    if isinstance(values, str) or not isinstance(values, Iterable):
        return [values]
    given = list(values)
    if not given:
        raise InvalidInputError(f"{name} needs at least one value.")
    return [value for place, value in enumerate(given) if value not in given[:place]]


def plan_searches(
    axes: Mapping[str, list[Any]], shared: Mapping[str, Any], extractor: Extractor, explore: bool
) -> list[Search]:
    """Check the grid, and fill in the axes that are empty.

    `shared` holds the vote's other options. An empty `metric` or `weights` gets every value that makes sense if
    `explore` is set, and otherwise an index's default. An empty `learn` gets both where a build would validate it.
    """
    learns = [Options(learn=learn).learn for learn in axes["learn"]] or [False, True][
        : 1 + may_learn(extractor, shared)
    ]
    voting = {name: shared.get(name) for name in ("ties", "balance")}
    return [
        search._replace(learn=bool(learn))
        for learn in learns
        for search in _searches(axes, voting, suggested(extractor, bool(learn)), explore)
    ]


def _searches(
    axes: Mapping[str, list[Any]], shared: Mapping[str, Any], defaults: Mapping[str, Any], explore: bool
) -> list[Search]:
    ks = sorted(Settings(k=k).k for k in axes["k"] or _USUAL_KS)
    if axes["metric"]:
        metrics = axes["metric"]
    elif axes["weights"] == ["softmax"]:
        metrics = ["cosine"]
    else:
        metrics = list(get_args(Metric)) if explore and "metric" not in defaults else [None]
    weightings = axes["weights"] or (list(get_args(Weights)) if explore else [None])

    searches = []
    for metric, normalize in product(metrics, axes["normalize"] or [None]):
        options = Options.parse({**shared, "metric": metric, "normalize": normalize}, defaults)
        usable = [weights for weights in weightings if weights != "softmax" or options.metric == "cosine"]
        if axes["weights"] and usable != weightings:
            _log.warning("Leaving out softmax weights for %s: they need the cosine metric.", options.metric)
        votes = [
            replace(options.defaults, k=k, weights=weights or options.defaults.weights)
            for weights, k in product(usable, ks)
        ]
        if votes:
            searches.append(Search(options.metric, options.normalize, votes))
    if not searches:
        raise InvalidInputError("weights='softmax' needs the cosine metric, and the grid does not have it.")
    return searches


def within(searches: list[Search], most: int, own_ks: bool) -> list[Search]:
    """The searches without each k above `most`, which is worth a word if the ks are the user's own."""
    ks = sorted({settings.k for settings in searches[0].votes})
    if ks[0] > most:
        raise InvalidInputError(f"k is {ks[0]:,} or more, and a fold has only {most:,} references. Give a smaller k.")
    if own_ks and ks[-1] > most:
        too_large = ", ".join(str(k) for k in ks if k > most)
        _log.warning("Leaving out k = %s: a fold has only %s references.", too_large, f"{most:,}")
    return [search._replace(votes=[settings for settings in search.votes if settings.k <= most]) for search in searches]
