"""Accuracy against speed, for an index in this process or behind a server.

`measuring` makes the passes, `answers` keeps a query out of its own vote, `scores` and `timing` turn the passes into
figures, and `choice` picks a setting. `summaries` words the results, which `reports` sets on a page with pictures.

`nearvote.index` is imported where it is used: it loads numba, which a command that only calls a server does not need.
"""

from nearvote.evaluation.measuring import SWEEP, evaluate
from nearvote.evaluation.results import Candidate, Choice, Evaluation, Setting
from nearvote.evaluation.scores import Interval
from nearvote.evaluation.targets import Target, open_target
from nearvote.evaluation.timing import Latency

__all__ = [
    "SWEEP",
    "Candidate",
    "Choice",
    "Evaluation",
    "Interval",
    "Latency",
    "Setting",
    "Target",
    "evaluate",
    "open_target",
]
