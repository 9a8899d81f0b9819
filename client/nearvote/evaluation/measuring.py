"""`evaluate`: score and time each target at each recall."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from time import perf_counter
from typing import TYPE_CHECKING, Any

import numpy as np

from nearvote.contract import (
    Array,
    Classifier,
    ConflictError,
    Effort,
    InvalidInputError,
    Ties,
    Votes,
    Weights,
    whole_number,
)
from nearvote.datasets import Dataset
from nearvote.evaluation import timing
from nearvote.evaluation.answers import Answers, are_references, condensed, join, settings_for, without_own
from nearvote.evaluation.choice import choose
from nearvote.evaluation.efforts import is_encoder, other_efforts
from nearvote.evaluation.reliability import calibration_error, threshold
from nearvote.evaluation.results import Evaluation, Run, Setting
from nearvote.evaluation.scores import accuracy_interval, recall_by_distance
from nearvote.evaluation.sources import Source
from nearvote.evaluation.targets import Target
from nearvote.features import caching_embeddings
from nearvote.runtime import reporting, step

if TYPE_CHECKING:
    from nearvote.index import Index

SWEEP = (0.9, 0.95, 0.99, 1.0)
MAX_CONCURRENCY = 1_000
_ENCODER_SAMPLE = 128


def evaluate(
    targets: Mapping[str, Classifier] | Sequence[Target],
    data: str | os.PathLike[str] | Dataset,
    *,
    limit: int | None = None,
    recall: Sequence[float] | None = None,
    effort: Sequence[Effort] | None = None,
    sweep: bool = False,
    max_loss: float | None = None,
    precision: float = 0.95,
    concurrency: int | None = None,
    k: int | None = None,
    weights: Weights | None = None,
    ties: Ties | None = None,
    balance: bool | None = None,
    max_distance: float | None = None,
    **reading: Any,
) -> Evaluation:
    """Measure accuracy, recall, throughput and latency on the test split of `data`, which `load` reads with `reading`.

    `recall` lists the settings to try, and `effort` those to build beside an index with an encoder. They default to
    each index's own or, with `sweep` or `max_loss`, to a range. `max_loss` is in percentage points, and asks for the
    fastest setting within that of exact search. `precision` is the share of right answers that each setting's
    threshold of confidence is to reach. `concurrency` adds a pass with that many callers at once.
    """
    if isinstance(targets, Mapping):
        targets = [Target(name, classifier) for name, classifier in targets.items()]
    _check(targets, limit, max_loss, concurrency)
    if not (isinstance(precision, Real) and 0 < precision <= 1):
        raise InvalidInputError(f"precision must be a share above 0 and at most 1, such as 0.95, not {precision!r}.")
    overrides = {"k": k, "weights": weights, "ties": ties, "balance": balance, "max_distance": max_distance}
    source = Source(data, limit, reading)
    subjects = {target: _Subject(target, source, overrides) for target in targets}
    # All of it is planned first, so that a wrong option is named before any long pass.
    sweep, exact = sweep or max_loss is not None, max_loss is not None
    plan = [(subject, one) for subject in subjects.values() for one in subject.recalls(recall, sweep, exact)]
    for rival in other_efforts(targets, source, effort) if effort or sweep else ():
        subjects[rival] = _Subject(rival, source, overrides)
        plan.append((subjects[rival], 1.0))
    runs = [
        subject.run(one, subjects[subject.target.exact or subject.target], concurrency, precision)
        for subject, one in plan
    ]
    choice = None if max_loss is None else choose(runs, max_loss, overrides)
    return Evaluation(source, len(runs[0].queries), concurrency, tuple(runs), choice, float(precision))


def _check(targets: Sequence[Target], limit: int | None, max_loss: float | None, concurrency: int | None) -> None:
    if not targets:
        raise InvalidInputError("There is no index to evaluate.")
    if limit is not None:
        whole_number("limit", limit)
    if max_loss is not None and not 0 <= max_loss <= 100:
        raise InvalidInputError(f"max_loss is in percentage points, from 0 to 100, not {max_loss}.")
    if concurrency is not None and not 1 <= concurrency <= MAX_CONCURRENCY:
        raise InvalidInputError(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {concurrency}.")


def _with_confidence(run: Run, precision: float) -> Run:
    confidence, right = run.judged
    if not len(right):
        return run
    among_top = (run.answers.top == run.queries.labels[:, None]).any(axis=1)
    setting = replace(
        run.setting,
        top3_accuracy=float(among_top[~np.isnan(run.answers.confidence)].mean()),
        calibration_error=calibration_error(confidence, right),
        threshold=threshold(confidence, right, precision),
    )
    return replace(run, setting=setting)


@dataclass(frozen=True)
class _Pass:
    """Every query, answered once."""

    answers: Answers
    seconds: float


class _Subject:
    """One target and its queries. It makes each pass over them once, however many settings need it."""

    def __init__(self, target: Target, source: Source, overrides: Mapping[str, Any]) -> None:
        from nearvote.index import Index

        self.target, self.overrides = target, dict(overrides)
        self.info = target.classifier.info()
        self.settings = settings_for(self.info, overrides)
        self.queries = source.queries(self.info)
        self.leaves_out = source.split == "train" or are_references(target.classifier, self.queries.images, self.info)
        if self.leaves_out:
            if overrides.get("k") is None:
                self.settings = replace(self.settings, k=max(1, min(self.settings.k, self.info.count - 1)))
            if self.settings.k >= self.info.count:
                raise InvalidInputError(
                    f"With each image left out of its own vote, {target.name} has {self.info.count - 1:,} references"
                    f" to offer, and k is {self.settings.k:,}. Give a smaller k."
                )
            self.overrides["k"] = self.settings.k + 1
        self._local = target.classifier if isinstance(target.classifier, Index) else None
        if self._local is not None:
            self._local.warm()  # as a server does, so that no kernel is compiled inside a timed pass
        self._passes: dict[float, _Pass] = {}
        self._features: tuple[Array, float] | None = None

    def recalls(self, asked: Sequence[float] | None, sweep: bool, exact: bool) -> list[float]:
        asked = asked or (SWEEP if sweep and not is_encoder(self.info) else [self.info.recall])
        checked = {
            settings_for(self.info, {"recall": recall}).recall
            for recall in self.target.recalls or [*asked, *[1.0] * exact]
        }
        return [1.0] if self.info.kind == "flat" else sorted(checked)  # flat has no approximate search

    def run(self, recall: float, exact: "_Subject", concurrency: int | None, precision: float) -> Run:
        done, truth = self._pass(recall), exact._pass(1.0).answers
        answers, count, call = done.answers, len(self.queries), self._call(recall)
        with step(f"Timing {self._title(recall)}"), _timed():
            latency = timing.latency(call, self.queries.images)
            load = timing.under_load(call, self.queries.images, concurrency) if concurrency else None
        correct = int((answers.labels == self.queries.labels).sum())
        setting = Setting(
            target=self.target.name,
            kind=self.info.kind,
            metric=self.info.metric,
            k=self.settings.k,
            recall=recall,
            correct=correct,
            accuracy=correct / count,
            accuracy_interval=accuracy_interval(correct, count),
            measured_recall=recall_by_distance(answers.neighbors.distances, truth.neighbors.distances),
            agreement=float((answers.labels == truth.labels).mean()),
            unknown=float((~answers.known).mean()),
            throughput=count / done.seconds,
            latency=latency,
            under_load=load,
            size_bytes=self.info.size_bytes,
            effort=self.info.effort,
            learned=self.info.learned,
        )
        return _with_confidence(Run(setting, self.target, self.queries, answers), precision)

    def _title(self, recall: float) -> str:
        return self.target.name + (f" at recall {recall:g}" if recall < 1 else "")

    def _call(self, recall: float) -> Callable[[Array], Votes]:
        return partial(self.target.classifier.classify, recall=recall, **self.overrides)

    def _pass(self, recall: float) -> _Pass:
        if recall in self._passes:
            return self._passes[recall]
        inputs, call, seconds_before = self.queries.images, self._call(recall), 0.0
        if (index := self._local) is not None and self.info.features != "pixels":
            # Features may cost far more than search. They are taken once, and their time counts in every setting.
            inputs, seconds_before = self._features = self._features or self._take_features(index)
            settings = index.resolve(recall=recall, **self.overrides)
            call = lambda vectors: index.vote(index.search_vectors(vectors, settings), settings)  # noqa: E731
        parts, seconds, start = [], 0.0, 0
        with step(f"Classifying with {self._title(recall)}", len(inputs)) as advance, _timed():
            for votes, took in timing.in_batches(call, inputs):
                parts.append(self._answers(votes, slice(start, start + len(votes.labels))))
                start, seconds = start + len(votes.labels), seconds + took
                advance(len(votes.labels))
            seconds = timing.steady_seconds(call, inputs, seconds)
        self._passes[recall] = _Pass(join(parts), seconds_before + seconds)
        return self._passes[recall]

    def _take_features(self, index: "Index") -> tuple[Array, float]:
        if self.info.effort:  # an encoder's time is the same for every image, so the rest may come from the cache
            vectors, sample = index.prepare(self.queries.images), self.queries.images[:_ENCODER_SAMPLE]
            with _timed():
                start = perf_counter()
                index.prepare(sample)
                return vectors, (perf_counter() - start) * len(vectors) / len(sample)
        parts, seconds = [], 0.0
        with step(f"Taking features for {self.target.name}", len(self.queries)) as advance, _timed():
            for vectors, took in timing.in_batches(index.prepare, self.queries.images):
                parts.append(vectors)
                seconds += took
                advance(len(vectors))
        return np.concatenate(parts), seconds

    def _answers(self, votes: Votes, rows: slice) -> Answers:
        if votes.neighbors.version != self.info.version:
            raise ConflictError(f"{self.target.name} changed while it was being evaluated. Run the evaluation again.")
        if not self.leaves_out:
            return condensed(votes, self.info)
        return without_own(self.target.classifier, votes.neighbors, self.queries[rows], self.info, self.settings)


@contextmanager
def _timed() -> Iterator[None]:
    """Calls as a server makes them. A progress bar would be timed with them, and a cached embedding would not be."""
    with reporting(None), caching_embeddings(False):
        yield
