"""The tables and conclusions of an evaluation, a tuning and an audit, and an index's description."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from rich import filesize

from nearvote.contract import IndexInfo
from nearvote.evaluation.results import Candidate, Choice, Evaluation, Setting
from nearvote.evaluation.scores import frontier
from nearvote.evaluation.tables import Table, counted, figure, percent, some
from nearvote.evaluation.timing import LATENCY_SECONDS, LOAD_SECONDS, Latency

if TYPE_CHECKING:
    from nearvote.index import Audit, Trial, Tuning

TOP = 20
SURE_SCORE = 0.9  # a suspect's score is 2p - 1, where p is the chance that its witnesses favour the other label


def settings_table(evaluation: Evaluation, *, full: bool = False) -> Table:
    """A row for each setting. Those that no other beats on both accuracy and speed are marked."""
    settings, by_effort = evaluation.settings, evaluation.is_by_effort
    decimals = 1 if evaluation.count <= 1000 else 2
    cells: dict[str, Callable[[Setting], str] | None] = {
        "Index": lambda s: s.target,
        "Effort": (lambda s: s.effort or "") if any(s.effort for s in settings) else None,
        "Kind": lambda s: s.kind,
        "Metric": lambda s: s.metric,
        "k": lambda s: str(s.k),
        "Asked": None if by_effort else lambda s: "exact" if s.recall == 1 else f"{s.recall:g}",
        "Recall": None if by_effort else lambda s: f"{s.measured_recall:.3f}",
        "Accuracy": lambda s: percent(s.accuracy, decimals),
        "Unknown": (lambda s: percent(s.unknown)) if any(s.unknown for s in settings) else None,
        "Batch q/s": lambda s: figure(s.throughput),
        "p50 ms": lambda s: figure(s.latency.p50_ms),
        "p99 ms": lambda s: figure(s.latency.p99_ms),
        "95% interval": (lambda s: " to ".join(percent(end) for end in s.accuracy_interval)) if full else None,
        "Agrees with exact": (lambda s: percent(s.agreement, decimals)) if full and not by_effort else None,
        "Size": lambda s: filesize.decimal(s.size_bytes),
    }
    shown = {column: cell for column, cell in cells.items() if cell}
    best = frontier([s.speed for s in settings], [s.correct for s in settings])
    marked = [row for row, is_best in enumerate(best) if is_best] if len(settings) > 1 else []
    columns = list(shown)
    return Table(
        columns, [[cell(s) for cell in shown.values()] for s in settings], columns[columns.index("k") :], marked
    )


def confidence_table(evaluation: Evaluation) -> Table:
    """What confidence is worth, at each target's highest recall."""
    columns = ["Index", "Top 3", "Calibration error", f"Threshold for {evaluation.precision * 100:g}% right", "Keeps"]
    rows = [
        [
            s.target,
            percent(s.top3_accuracy),
            f"{s.calibration_error:.3f}",
            f"{s.threshold.confidence:.3f}" if s.threshold else "out of reach",
            percent(s.threshold.kept if s.threshold else 0),
        ]
        for s in {s.target: s for s in evaluation.settings}.values()
        if s.top3_accuracy is not None
    ]
    return Table(columns, rows, columns[1:])


def load_table(evaluation: Evaluation) -> Table:
    """The figures under load."""

    def cells(load: Latency) -> list[str]:
        return [figure(load.per_second), figure(load.p50_ms), figure(load.p99_ms), f"{load.refused:,}"]

    columns = [f"With {counted(evaluation.concurrency or 0, 'caller')}", "Calls/s", "p50 ms", "p99 ms", "Refused"]
    return Table(columns, [[s.title, *cells(s.under_load)] for s in evaluation.settings if s.under_load], columns[1:])


def method(evaluation: Evaluation) -> list[str]:
    """What was scored and what was sampled."""
    count, runs = evaluation.count, evaluation.runs
    margin = max(s.accuracy_interval.high - s.accuracy_interval.low for s in evaluation.settings) * 50
    fewest, most = (pick(s.latency.calls for s in evaluation.settings) for pick in (min, max))
    calls = counted(most, "single call") if fewest == most else f"{fewest:,} to {most:,} single calls"
    notes = [
        f"Accuracy (±{margin:.1f} points at 95%), recall and batch rate are of {counted(count, 'query', 'queries')}"
        f" from {evaluation.source.title}.",
        f"Latency is of {calls} a setting, on distinct queries after a warm-up"
        + ("." if fewest == most else f"; a slow setting stops after {LATENCY_SECONDS:g} s."),
    ]
    if evaluation.concurrency:
        notes.append(f"Each load ran for {LOAD_SECONDS:g} s.")
    if left_out := max(run.answers.left_out for run in runs):
        notes.append(f"The index holds {left_out:,} of the queries; each was left out of its own vote.")
        if any(s.learned for s in evaluation.settings):
            notes.append("The metric was learned from them, which flatters. `nearvote tune` gives an honest figure.")
    elif evaluation.source.split == "train":
        notes.append("The index holds none of them unchanged, so they count as held out.")
    if copies := max(run.answers.copies for run in runs):
        notes.append(f"The references hold copies of {copies:,} of the queries. `nearvote audit --test` lists them.")
    return notes


def verdict(choice: Choice) -> list[str]:
    """What `max_loss` found, in sentences."""
    points = f"{choice.max_loss:g} point" + "s" * (choice.max_loss != 1)
    within = f"within {points} of {choice.baseline.title}"
    if not choice.chosen:
        fastest = choice.undecided[0]
        return [
            f"There are too few queries to tell whether {fastest.setting.title} is {within}: {_loss(fastest)}.",
            "Evaluate on more queries, or allow a larger loss.",
        ]
    setting = choice.chosen.setting
    if setting is choice.baseline:
        sentences = [f"Nothing clearly faster than {setting.title} stays within {points} of its accuracy."]
    else:
        gain = setting.speed / choice.baseline.speed
        sentences = [
            f"The fastest setting {within} is {setting.title}, at {gain:.1f}x its speed: {_loss(choice.chosen)}."
        ]
    if choice.undecided:
        sentences.append(f"There are too few queries to tell for {choice.undecided[0].setting.title}, which is faster.")
    if choice.command and choice.command.startswith("nearvote set DIR "):
        sentences.append("DIR is the folder that holds that index.")
    return sentences


def _loss(candidate: Candidate) -> str:
    verb, scale = ("gains", -100) if candidate.loss < 0 else ("loses", 100)
    low, high = sorted(end * scale for end in candidate.loss_interval)
    return f"it {verb} {candidate.loss * scale:.2f} points (95% interval {low:.2f} to {high:.2f})"


def trials_table(tuning: Tuning, trials: Sequence[Trial], *, folds: bool = False) -> Table:
    """A row for each of `trials`, with the winner marked. Options that the grid did not vary have no column."""
    options = [
        o for o in ("features", "normalize", "metric", "weights") if len({getattr(t, o) for t in tuning.trials}) > 1
    ]
    scores: dict[str, list[str]] = {"k": [str(t.k) for t in trials], "Mean": [percent(t.mean, 2) for t in trials]}
    if len(tuning.fold_sizes) > 1:
        scores["Spread"] = [f"±{t.spread * 100:.2f}" for t in trials]
        for fold in range(len(tuning.fold_sizes) if folds else 0):
            scores[f"Fold {fold + 1}"] = [percent(t.fold_accuracy[fold]) for t in trials]
    best = tuning.best
    if best.cautious_accuracy:
        scores["Look-alikes together"] = [percent(t.cautious, 2) for t in trials]
    columns = {option.capitalize(): [getattr(t, option) for t in trials] for option in options}
    if len({trial.learn for trial in tuning.trials}) > 1:
        columns["Learn"] = ["yes" if trial.learn else "no" for trial in trials]
    columns |= scores
    marked = [row for row, trial in enumerate(trials) if trial == best]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), list(scores), marked)


def winner(tuning: Tuning) -> str:
    """The best trial, in a sentence."""
    best = tuning.best
    images, folds = counted(sum(tuning.fold_sizes), "image"), len(tuning.fold_sizes)
    score = f" ±{best.spread * 100:.2f} on {images} in {folds} folds" if folds > 1 else f" on {images} held out"
    score += {"folds": "", "groups": ", with each group kept whole", "validation": " for validation"}[tuning.scheme]
    if best.cautious_accuracy:
        score += f", and {percent(best.cautious, 2)} with look-alikes kept together, which decided"
    metric = f"learned {best.metric}" if best.learn else best.metric
    return (
        f"Best: k={best.k}, {metric}, {best.weights} weights, {best.features}, normalize {best.normalize}:"
        f" {percent(best.mean, 2)}{score}."
    )


def audit_tables(audit: Audit, top: int) -> list[tuple[str, Table]]:
    """A heading and the first `top` rows for each kind of finding."""
    suspects = Table(
        ["Id", "Name", "Label", "Suggested", "Score"],
        [[str(s.id), s.name or "", str(s.label), str(s.suggested), f"{s.score:.2f}"] for s in audit.suspects[:top]],
        ["Id", "Score"],
    )
    duplicates = Table(
        ["Ids", "Names", "Labels", "Distance"],
        [
            [some(d.ids), some(d.names or ()), some(list(dict.fromkeys(d.labels))), _likeness(d.exact, d.distance)]
            for d in audit.duplicates[:top]
        ],
        ["Distance"],
    )
    leaks = Table(
        ["Test row", "Id", "Name", "Label", "Distance"],
        [
            [str(leak.position), str(leak.id), leak.name or "", str(leak.label), _likeness(leak.exact, leak.distance)]
            for leak in (audit.leaks or ())[:top]
        ],
        ["Test row", "Id", "Distance"],
    )
    return list(
        zip(audit_headings(audit, top), map(_without_empty_columns, (suspects, duplicates, leaks)), strict=False)
    )


def audit_headings(audit: Audit, top: int) -> list[str]:
    """How many findings of each kind there are. There is none for leaks unless a test set was given."""
    kinds = [
        (audit.suspects, "doubtful label", None),
        (audit.duplicates, "group of duplicates", "groups of duplicates"),
        (audit.leaks, "test image leaks from training", "test images leak from training"),
    ]
    return [
        counted(len(found), one, many) + (f" (the first {top:,})" if len(found) > top else "")
        for found, one, many in kinds
        if found is not None
    ]


def removable(audit: Audit, kind: str, top: int | None = None, min_score: float = SURE_SCORE) -> list[int]:
    """The references behind the first `top` findings of one kind.

    Of duplicates it gives only what can go without loss: all but the oldest of exact copies that share a label. Of
    suspects it gives only those above `min_score`, since most of the rest are hard images with the right label.
    """
    if kind == "suspects":
        return [suspect.id for suspect in audit.suspects[:top] if suspect.score > min_score]
    if kind == "duplicates":
        groups = [group for group in audit.duplicates[:top] if group.exact and len(set(group.labels)) == 1]
        return [reference for group in groups for reference in group.ids[1:]]
    return list(dict.fromkeys(leak.id for leak in (audit.leaks or ())[:top]))


def contents(info: IndexInfo) -> str:
    """What an index holds, in a phrase."""
    classes = counted(len(info.classes), "class", "classes")
    shards = f" in {info.shards} shards" if info.shards > 1 else ""
    return (
        f"{counted(info.count, 'reference')} in {classes}; {_form(info)}, {_metric(info)}, {info.kind}{shards},"
        f" k={info.k}; {filesize.decimal(info.size_bytes)}"
    )


def defaults(info: IndexInfo) -> str:
    """An index's stored defaults, in a phrase."""
    parts = [f"k={info.k}", f"{info.weights} weights", f"ties to the {info.ties}", f"recall {info.recall:g}"]
    if info.balance:
        parts.append("balanced classes")
    if info.max_distance is not None:
        parts.append(f"max distance {info.max_distance:g}")
    return ", ".join(parts)


def info_table(name: str, info: IndexInfo) -> Table:
    """An index's description."""
    classes = [f"{label} ({size:,})" for label, size in zip(info.classes, info.class_sizes, strict=True)]
    rows = {
        "References": f"{info.count:,}",
        "Classes": f"{len(classes):,}: {some(classes, TOP)}" if classes else "0",
        "Input": _form(info),
        "Search": f"{_metric(info)}, {info.kind}, normalize {info.normalize}, {counted(info.shards, 'shard')}",
        "Defaults": defaults(info),
        **({"Attributes": some(info.attributes, TOP)} if info.attributes else {}),
        **({"Pictures": "kept"} if info.keeps_pictures else {}),
        "Size": filesize.decimal(info.size_bytes),
        "Version": info.version,
    }
    return Table(["Index", name], list(rows.items()))


def _form(info: IndexInfo) -> str:
    if not info.shape:
        return "any images, as the first add decides"
    if len(info.shape) == 1:
        return f"vectors of {info.shape[0]:,}"
    return f"{'x'.join(map(str, info.shape))} images as {info.features}" + (f" ({info.effort})" if info.effort else "")


def _metric(info: IndexInfo) -> str:
    return f"learned {info.metric}" if info.learned else info.metric


def _likeness(exact: bool, distance: float) -> str:
    return "exact" if exact else figure(distance)


def _without_empty_columns(table: Table) -> Table:
    used = [column for column in range(len(table.columns)) if any(row[column] for row in table.rows)]
    return Table([table.columns[c] for c in used], [[row[c] for c in used] for row in table.rows], table.numeric)
