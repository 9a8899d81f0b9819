"""The page for an evaluation."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from nearvote.contract import Array
from nearvote.datasets import Dataset
from nearvote.evaluation import summaries
from nearvote.evaluation.choice import best_exact
from nearvote.evaluation.reliability import binned, cuts
from nearvote.evaluation.reports import plots
from nearvote.evaluation.reports.gallery import Card, Gallery, Tile
from nearvote.evaluation.reports.page import NEIGHBORS_SHOWN, thumbnail, write_page
from nearvote.evaluation.results import Evaluation, Run, Setting
from nearvote.evaluation.scores import ClassScores, class_scores, confusion
from nearvote.evaluation.tables import Table, counted, figure, percent
from nearvote.runtime import step

_MISTAKES = 12
_MATRIX_CLASSES = 16


def write_evaluation_report(evaluation: Evaluation, path: str | os.PathLike[str]) -> None:
    """Write the page. A served target must still be open, since it confirms the pictures of its references."""
    run, source, choice = _subject(evaluation), evaluation.source, evaluation.choice
    setting, truth, predicted = run.setting, run.queries.labels, run.answers.labels
    with step("Writing the report"):
        data = None if isinstance(source.data, Dataset) else source.data
        gallery = Gallery(run.target.classifier, data, source.reading)
        images = gallery.upright(run.queries.images)
        scores = class_scores(truth, predicted)
        mistakes = _mistakes(run, images, gallery)
        write_page(
            path,
            "evaluation.html",
            stats=[
                (percent(setting.accuracy), f"right, by {setting.title}"),
                (figure(setting.throughput), "queries a second in a batch"),
                (f"{figure(setting.latency.p50_ms)} ms", "for one query, at the median"),
                (
                    f"{evaluation.count:,}",
                    f"queries, in {counted(int((scores.support > 0).sum()), 'class', 'classes')}",
                ),
            ],
            verdict=choice and summaries.verdict(choice),
            command=choice and choice.command,
            **_plots(evaluation),
            **_confidence_plots(run, evaluation.precision),
            confidence=summaries.confidence_table(evaluation),
            settings=summaries.settings_table(evaluation, full=True),
            load=summaries.load_table(evaluation),
            method=summaries.method(evaluation),
            subject=setting.title,
            matrix=_matrix(truth, predicted, scores),
            classes=_class_table(scores),
            centring=_centring(gallery.sample(), images[0], truth[0]),
            mistakes=mistakes,
            unpictured=gallery.holds_images and any(not tile.picture for card in mistakes for tile in card.others),
        )


def _subject(evaluation: Evaluation) -> Run:
    """The setting to look into: the one chosen or, failing that, the best exact one."""
    if evaluation.choice and evaluation.choice.chosen:
        return next(run for run in evaluation.runs if run.setting is evaluation.choice.chosen.setting)
    return best_exact(evaluation.runs)


def _plots(evaluation: Evaluation) -> dict[str, Any]:
    settings = evaluation.settings
    targets = list(dict.fromkeys(setting.target for setting in settings))
    styles = dict(zip(targets, plots.styles(len(targets)), strict=True))
    accuracy = [
        plots.Point(styles[s.target], s.latency.p50_ms, s.accuracy, s.accuracy_interval, s.recall == 1)
        for s in settings
    ]
    recall = [plots.Point(styles[s.target], s.throughput, s.measured_recall, None, s.recall == 1) for s in settings]
    rates = [point._replace(x=s.throughput) for point, s in zip(accuracy, settings, strict=True)]
    second, quality = (rates, "Accuracy") if evaluation.is_by_effort else (recall, "Recall")
    return {
        "legend": list({_caption(s): styles[s.target] for s in settings}.items()),
        "latency_plot": plots.trade_off(accuracy, "Median latency of one query, ms", "Accuracy", lower_is_faster=True),
        "throughput_plot": plots.trade_off(second, "Queries a second, in a batch", quality, lower_is_faster=False),
        "quality": quality,
    }


def _caption(setting: Setting) -> str:
    return setting.target + (f" ({setting.effort})" if setting.effort and setting.effort not in setting.target else "")


def _confidence_plots(run: Run, precision: float) -> dict[str, Any]:
    confidence, right = run.judged
    if not len(right):
        return {"reliability_plot": None}
    return {
        "reliability_plot": plots.reliability(binned(confidence, right)),
        "precision_plot": plots.precision_by_kept(cuts(confidence, right), precision, run.setting.threshold),
    }


def _matrix(truth: Array, predicted: Array, scores: ClassScores) -> dict[str, Any]:
    classes = scores.classes
    if len(classes) > _MATRIX_CLASSES:
        # The classes of the commonest confusions, so that both ends of each are on the page.
        pairs, counts = np.unique(np.column_stack([truth, predicted])[truth != predicted], axis=0, return_counts=True)
        ranked = dict.fromkeys([*pairs[np.argsort(-counts, kind="stable")].ravel(), *classes])
        classes = np.sort(list(ranked)[:_MATRIX_CLASSES])
    counts = confusion(truth, predicted, classes)
    shares = counts / np.maximum(scores.support[np.searchsorted(scores.classes, classes)], 1)[:, None]

    def cell(row: int, column: int) -> tuple[int, str, float]:
        tone = "none" if not counts[row, column] else "right" if row == column else "wrong"
        # Mistakes are the small numbers, so their shade rises faster.
        return int(counts[row, column]), tone, shares[row, column] ** (1 if row == column else 0.6)

    places = range(len(classes))
    return {
        "classes": classes.tolist(),
        "upright": all(len(str(label)) <= 3 for label in classes),
        "rows": [(classes.item(row), [cell(row, column) for column in places]) for row in places],
        "omitted": len(scores.classes) - len(classes),
    }


def _class_table(scores: ClassScores) -> Table:
    columns = ["Class", "Queries", "Precision", "Recall", "F1"]
    rows = [
        [str(scores.classes[c]), f"{scores.support[c]:,}", *(percent(score[c]) for score in scores[2:])]
        for c in np.argsort(scores.f1, kind="stable")
    ]
    return Table(columns, rows, columns[1:])


def _centring(sample: Array | None, image: Array, label: object) -> Sequence[Tile]:
    if sample is None or sample.shape[1:] != image.shape:
        return []
    mean = sample.mean(axis=0, dtype=np.float64)
    centred = image - mean
    reach = float(np.abs(centred).max())
    value_range = (0, 255) if sample.dtype == np.uint8 else (float(sample.min()), float(sample.max()))
    return [
        Tile(thumbnail(mean, value_range), "The mean", f"of {counted(len(sample), 'training image')}"),
        Tile(thumbnail(image, value_range), "A query", str(label)),
        Tile(thumbnail(centred, (-reach, reach)), "Centred", "mid-grey is 0"),
    ]


def _mistakes(run: Run, images: Array, gallery: Gallery) -> list[Card]:
    answers, found, queries = run.answers, run.answers.neighbors, run.queries
    wrong = np.flatnonzero(~run.right)
    is_calibrated = not np.isnan(answers.confidence).any()
    sureness, unit = (answers.confidence, "sure") if is_calibrated else (answers.share, "of the vote")
    rows = wrong[np.lexsort((found.distances[wrong, 0], -sureness[wrong]))][:_MISTAKES]
    ranks = range(min(NEIGHBORS_SHOWN, found.ids.shape[1]))
    names = {found.ids.item(r, n): None if found.names is None else found.names[r, n] for r in rows for n in ranks}
    pictures = {reference: thumbnail(image) for reference, image in gallery.references(names).items()}

    def neighbor(row: int, rank: int) -> Tile:
        reference = found.ids.item(row, rank)
        name = f"id {reference} {names[reference] or ''}".strip()
        return Tile(pictures.get(reference), found.labels[row, rank], figure(found.distances[row, rank]), name)

    return [
        Card(
            f"{queries.labels[row]} taken for {answers.labels[row]}",
            f"{sureness[row]:.0%} {unit}, " + (f"row {row}" if queries.names is None else str(queries.names[row])),
            Tile(thumbnail(images[row]), queries.labels[row], "query"),
            [neighbor(row, rank) for rank in ranks],
        )
        for row in rows
    ]
