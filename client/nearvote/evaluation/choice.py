"""Which setting to deploy, given how much accuracy may be traded for speed."""

from collections.abc import Mapping, Sequence

import numpy as np

from nearvote.evaluation.results import Candidate, Choice, Run
from nearvote.evaluation.scores import Interval, loss_interval
from nearvote.evaluation.tables import command_line


def choose(runs: Sequence[Run], max_loss: float, overrides: Mapping[str, object]) -> Choice:
    """Judge `runs`, of which at least one is exact. `overrides` are the vote options that they were measured with."""
    baseline = best_exact(runs)
    bound = max_loss / 100
    undecided = []
    for run in sorted(runs, key=lambda run: -run.setting.speed):
        candidate = _compare(run, baseline)
        if candidate.loss_interval.high <= bound:
            break  # the baseline itself qualifies, so the loop always ends here
        if candidate.loss_interval.low <= bound:
            undecided.append(candidate)
    if undecided and _is_same_search(run, baseline):
        return Choice(max_loss, baseline.setting, None, None, tuple(undecided))
    folder = run.target.folder or "DIR"  # a server does not tell its paths
    command = command_line("set", folder, recall=run.setting.recall, **overrides)
    return Choice(max_loss, baseline.setting, candidate, command, tuple(undecided))


def best_exact(runs: Sequence[Run]) -> Run:
    """The most accurate exact run and, among equals, the fastest. If none is exact, the most accurate of all."""
    return max(runs, key=lambda run: (run.setting.recall == 1, run.setting.correct, run.setting.speed))


def _compare(run: Run, baseline: Run) -> Candidate:
    if _is_same_search(run, baseline):
        return Candidate(run.setting, 0.0, Interval(0.0, 0.0))
    interval = loss_interval(baseline.right, run.right)
    return Candidate(run.setting, (baseline.setting.correct - run.setting.correct) / len(run.queries), interval)


def _is_same_search(run: Run, baseline: Run) -> bool:
    """Exact search of the same references, by any kind, loses nothing on any query."""
    return (
        run.setting.recall == 1
        and np.array_equal(run.answers.neighbors.distances, baseline.answers.neighbors.distances)
        and np.array_equal(run.answers.labels, baseline.answers.labels)
    )
