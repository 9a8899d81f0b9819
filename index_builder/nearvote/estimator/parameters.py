"""scikit-learn's parameters, checked and put in nearvote's terms."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from nearvote.contract import InvalidInputError, Metric
from nearvote.runtime import cpu_budget

_METRICS: dict[str, Metric] = {
    "euclidean": "l2",
    "l2": "l2",
    "manhattan": "l1",
    "cityblock": "l1",
    "l1": "l1",
    "cosine": "cosine",
}
_MINKOWSKI = {1: "manhattan", 2: "euclidean"}
_ALGORITHMS = ("auto", "ball_tree", "kd_tree", "brute")


def resolve_metric(metric: Any, p: Any, metric_params: Mapping[str, Any] | None) -> tuple[str, Metric]:
    """The metric's effective name in scikit-learn, and its name here."""
    extra = dict(metric_params or {})
    p = extra.pop("p", p)
    if unsupported := [name for name, value in extra.items() if value is not None]:
        raise InvalidInputError(f"nearvote does not support metric_params[{unsupported[0]!r}]. Scale the data instead.")
    if metric == "minkowski":
        if p not in list(_MINKOWSKI):
            raise InvalidInputError(f"nearvote supports the Minkowski metric with p=1 or p=2, not p={p!r}.")
        metric = _MINKOWSKI[p]
    if metric not in list(_METRICS):
        raise InvalidInputError(f"nearvote supports the metrics minkowski, {', '.join(_METRICS)}; not {metric!r}.")
    return metric, _METRICS[metric]


def check_choices(weights: Any, algorithm: Any) -> None:
    """Check the two parameters that name a rule."""
    if not (callable(weights) or weights in ("uniform", "distance", None)):
        raise InvalidInputError(f"weights must be 'uniform', 'distance', a callable or None, not {weights!r}.")
    if algorithm not in _ALGORITHMS:
        raise InvalidInputError(f"algorithm must be one of {', '.join(_ALGORITHMS)}, not {algorithm!r}.")


def threads_for(n_jobs: Any) -> int:
    """None uses every core, as scikit-learn's brute force does; -1 does too, and -2 all but one."""
    if n_jobs is None:
        return cpu_budget()
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise InvalidInputError(f"n_jobs must be None or a whole number other than 0, not {n_jobs!r}.")
    return int(n_jobs) if int(n_jobs) > 0 else max(1, cpu_budget() + 1 + int(n_jobs))
