"""Which setting to deploy, given how much accuracy may be traded for speed."""

from collections.abc import Mapping, Sequence

from nearvote.evaluation.results import Candidate, Choice, Run
from nearvote.evaluation.scores import Interval, loss_interval
from nearvote.evaluation.tables import command_line

_WORTHWHILE = 1.1  # a smaller gain in speed is within the noise of timing, and no reason to give up exact answers


def choose(runs: Sequence[Run], max_loss: float, overrides: Mapping[str, object]) -> Choice:
    """Judge `runs`, of which at least one is exact. `overrides` are the vote options that they were measured with."""
    baseline = best_exact(runs)
    bound = max_loss / 100
    faster = [run for run in runs if run.setting.speed > _WORTHWHILE * baseline.setting.speed]
    undecided = []
    for run in [*sorted(faster, key=lambda run: -run.setting.speed), baseline]:
        candidate = _compare(run, baseline)
        if candidate.loss_interval.high <= bound:
            break
        if candidate.loss_interval.low <= bound:
            undecided.append(candidate)
    if undecided and run is baseline:
        return Choice(max_loss, baseline.setting, None, None, tuple(undecided))
    folder = run.target.folder or "DIR"  # a server does not tell its paths
    command = run.target.command or command_line("set", folder, recall=run.setting.recall, **overrides)
    return Choice(max_loss, baseline.setting, candidate, command, tuple(undecided))


def best_exact(runs: Sequence[Run]) -> Run:
    """The most accurate exact run and, among equals, the fastest. If none is exact, the most accurate of all."""
    return max(runs, key=lambda run: (run.setting.recall == 1, run.setting.correct, run.setting.speed))


def _compare(run: Run, baseline: Run) -> Candidate:
    if run is baseline:
        return Candidate(run.setting, 0.0, Interval(0.0, 0.0))
    interval = loss_interval(baseline.right, run.right)
    return Candidate(run.setting, (baseline.setting.correct - run.setting.correct) / len(run.queries), interval)
