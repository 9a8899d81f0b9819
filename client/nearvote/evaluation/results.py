"""What an evaluation found. Shares run from 0 to 1; only `max_loss` is in percentage points."""

from dataclasses import dataclass

import numpy as np

from nearvote.contract import Array, Effort, Kind, Metric
from nearvote.datasets import Dataset
from nearvote.evaluation.answers import Answers
from nearvote.evaluation.reliability import Threshold
from nearvote.evaluation.scores import Interval
from nearvote.evaluation.sources import Source
from nearvote.evaluation.targets import Target
from nearvote.evaluation.timing import Latency


@dataclass(frozen=True)
class Setting:
    """One index at one recall, measured."""

    target: str
    kind: Kind
    metric: Metric
    k: int
    recall: float  # asked for
    correct: int
    accuracy: float
    accuracy_interval: Interval
    measured_recall: float
    agreement: float  # the share of labels that exact search gives too
    unknown: float  # the share marked as not known; these are scored by their label all the same
    throughput: float  # queries a second, in batches
    latency: Latency
    under_load: Latency | None
    size_bytes: int
    effort: Effort | None = None
    learned: bool = False
    # These three are None where no query got a confidence.
    top3_accuracy: float | None = None
    calibration_error: float | None = None
    threshold: Threshold | None = None  # also None where the evaluation's `precision` is out of reach

    @property
    def title(self) -> str:
        """The setting's name in a sentence."""
        return f"{self.target} " + ("with exact search" if self.recall == 1 else f"at recall {self.recall:g}")

    @property
    def speed(self) -> float:
        """What "fastest" means: calls a second under load where that was measured, else batch throughput."""
        return self.under_load.per_second if self.under_load else self.throughput


@dataclass(frozen=True)
class Run:
    """A setting's figures, and the evidence behind them."""

    setting: Setting
    target: Target
    queries: Dataset
    answers: Answers

    @property
    def right(self) -> Array:
        """Whether each query got its true label."""
        return np.equal(self.answers.labels, self.queries.labels)

    @property
    def judged(self) -> tuple[Array, Array]:
        """The confidence of each query that got one, and whether it was right."""
        rows = ~np.isnan(self.answers.confidence)
        return self.answers.confidence[rows], self.right[rows]


@dataclass(frozen=True)
class Candidate:
    """A setting, and the accuracy that it loses against the baseline on the same queries."""

    setting: Setting
    loss: float
    loss_interval: Interval


@dataclass(frozen=True)
class Choice:
    """The fastest setting that is shown to lose at most `max_loss` points against the most accurate exact search."""

    max_loss: float
    baseline: Setting
    chosen: Candidate | None  # None where the queries are too few to tell
    command: str | None  # deploys `chosen`
    undecided: tuple[Candidate, ...]  # faster settings that are neither shown to qualify nor ruled out


@dataclass(frozen=True)
class Evaluation:
    """Every setting's score and speed on the same queries."""

    source: Source
    count: int  # of queries
    concurrency: int | None
    runs: tuple[Run, ...]
    choice: Choice | None
    precision: float = 0.95  # that each setting's threshold is to reach

    @property
    def is_by_effort(self) -> bool:
        """Whether all settings are encoders under exact search, so that recall says nothing."""
        return all(setting.effort and setting.recall == 1 for setting in self.settings)

    @property
    def settings(self) -> list[Setting]:
        """The figures, by target and then by recall."""
        return [run.setting for run in self.runs]
