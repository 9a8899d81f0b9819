"""`nearvote classify`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option

from nearvote.cli import options
from nearvote.cli.printing import print_csv, print_json, print_table

if TYPE_CHECKING:
    from nearvote.evaluation.labelling import Prediction

_NEIGHBORS = 3
_SHOWN = 0.005  # the table leaves out a guess whose chance would read 0.00
_NEIGHBOR_FIELDS = ("id", "name", "label", "distance")


def classify(
    target: options.TargetText,
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Pictures, folders of them, or .npy batches.")],
    *,
    top: Annotated[int, Option(min=1, metavar="N", help="Show the N likeliest labels.")] = 1,
    json: options.Json = False,
    csv: Annotated[bool, Option("--csv", help="Print CSV that is safe to open in a spreadsheet.")] = False,
    filtering: options.Filtering,
    voting: options.Voting,
    recall: options.Recall = None,
    nprobe: Annotated[int | None, Option(metavar="N", help="Cells to search, for ivf, in place of --recall.")] = None,
    skip_bad: options.SkipBad = None,
    access: options.Access,
) -> None:
    """Label images, and show the references behind each."""
    if json and csv:
        raise BadParameter("give either --json or --csv.")
    from nearvote.evaluation.labelling import label_files

    with access.open(target) as opened:
        overrides = {"recall": recall, "nprobe": nprobe, **voting.given(), **filtering.resolved(opened.classifier.info)}
        predictions = label_files(opened.classifier, inputs, skip_bad=bool(skip_bad), top=top, **overrides)
    if json:
        print_json(
            [
                vars(one) | {"neighbors": list(map(vars, one.neighbors)), "top": list(map(vars, one.top))}
                for one in predictions
            ]
        )
    elif csv:
        _print_csv(predictions)
    else:
        _print_table(predictions)


def _print_csv(predictions: "list[Prediction]") -> None:
    ranks = range(1, min(_NEIGHBORS, len(predictions[0].neighbors)) + 1)
    places = range(2, len(predictions[0].top) + 1)
    print_csv(
        [
            "input",
            "label",
            "probability",
            "known",
            *(f"{field}_{rank}" for rank in ranks for field in _NEIGHBOR_FIELDS),
            "confidence",
            *(f"top_{field}_{place}" for place in places for field in ("label", "confidence")),
        ],
        (
            [one.input, one.label, one.probability, one.known]
            + [getattr(neighbor, field) for neighbor in one.neighbors[:_NEIGHBORS] for field in _NEIGHBOR_FIELDS]
            + [one.confidence, *(value for guess in one.top[1:] for value in (guess.label, guess.confidence))]
            for one in predictions
        ),
    )


def _print_table(predictions: "list[Prediction]") -> None:
    from nearvote.evaluation.tables import Table, figure

    has_others = len(predictions[0].top) > 1
    rows = [
        [
            one.input,
            str(one.label) if one.known else f"unknown ({one.label}?)",
            f"{one.confidence:.2f}",
            *[
                ", ".join(
                    f"{guess.label} ({guess.confidence:.2f})" for guess in one.top[1:] if guess.confidence >= _SHOWN
                )
            ]
            * has_others,
            ", ".join(
                f"{near.name or f'#{near.id}'} ({near.label}, {figure(near.distance)})"
                for near in one.neighbors[:_NEIGHBORS]
            ),
        ]
        for one in predictions
    ]
    columns = ["Input", "Label", "Confidence", *["Or else"] * has_others, "Nearest references (label, distance)"]
    print_table(Table(columns, rows, ["Confidence"]))
