"""`nearvote evaluate`."""

from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nearvote.cli import options
from nearvote.cli.messages import tell
from nearvote.cli.printing import print_json, print_lines, print_table

if TYPE_CHECKING:
    from nearvote.evaluation import Evaluation


def evaluate(
    targets: Annotated[list[str], Argument(metavar="TARGET...", help=options.TARGET_HELP)],
    *,
    data: Annotated[
        str,
        Option(
            "--data",
            metavar="DATA",
            help="Its test split is scored. Without one, references are left out of their own vote.",
        ),
    ],
    limit: options.Limit = None,
    recall: Annotated[
        Any,
        options.listed(
            float, "0.9,0.99,1", "The settings to try.  [default: the index's; a sweep with --max-loss or --report]"
        ),
    ] = None,
    effort: Annotated[
        Any, options.listed_choices(options.Effort, "Also build the training split at these efforts of an encoder.")
    ] = None,
    precision: Annotated[
        float, Option(metavar="SHARE", help="Find the threshold of confidence at which this share is right.")
    ] = 0.95,
    max_loss: Annotated[
        float | None, Option(metavar="POINTS", help="Name the fastest setting within this many points of exact search.")
    ] = None,
    concurrency: Annotated[int | None, Option(metavar="N", help="Also measure with N callers at once.")] = None,
    json: options.Json = False,
    report: options.Report = None,
    voting: options.Voting,
    reading: options.Reading,
    access: options.Access,
) -> None:
    """Measure accuracy against speed."""
    from nearvote import evaluation

    with ExitStack() as stack:
        result = evaluation.evaluate(
            [stack.enter_context(access.open(target)) for target in dict.fromkeys(targets)],
            data,
            limit=limit,
            recall=recall,
            effort=effort,
            sweep=bool(report),
            precision=precision,
            max_loss=max_loss,
            concurrency=concurrency,
            threads=access.threads,
            **voting.given(),
            **reading.given(),
        )
        (_print_json if json else print_evaluation)(result)
        if report:
            from nearvote.evaluation.reports import write_evaluation_report

            write_evaluation_report(result, report)
            tell(f"Wrote {report}.")


def print_evaluation(result: "Evaluation") -> None:
    """Print the tables, how they were measured, and the choice."""
    from nearvote.evaluation import summaries

    table = summaries.settings_table(result)
    print_table(table)
    if (confidence := summaries.confidence_table(result)).rows:
        print()
        print_table(confidence)
    if result.concurrency:
        print()
        print_table(summaries.load_table(result))
    print()
    if table.marked:
        print_lines("* No other setting is both faster and more accurate.")
    print_lines(*summaries.method(result))
    if result.choice:
        print_lines("", *summaries.verdict(result.choice))
        if result.choice.command:
            print_lines(f"  {result.choice.command}")


def _print_json(result: "Evaluation") -> None:
    from nearvote.evaluation import summaries

    print_json(
        {
            "queries": result.count,
            "precision": result.precision,
            "settings": list(map(asdict, result.settings)),
            "choice": result.choice and asdict(result.choice),
            "notes": summaries.method(result),
        }
    )
