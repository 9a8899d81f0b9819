"""`nearvote tune`."""

from dataclasses import asdict
from typing import Annotated, Any

from typer import Option

from nearvote.cli import options
from nearvote.cli.messages import tell
from nearvote.cli.printing import print_json, print_lines, print_table


def tune(
    data: options.Data,
    *,
    k: Annotated[Any, options.listed(int, "1,3,5", "The values of k to try.", "--k", "-k")] = None,
    metric: Annotated[Any, options.listed_choices(options.Metric, "The metrics to try.")] = None,
    weights: Annotated[Any, options.listed_choices(options.Weights, "The weightings to try.")] = None,
    normalize: Annotated[Any, options.listed_choices(options.Normalize, "The normalisations to try.")] = None,
    features: Annotated[Any, options.listed(str, "pixels,gradients", "The features to try.  [default: auto]")] = None,
    learn: options.Learn = None,
    ties: options.TiesRule = None,
    balance: options.Balance = None,
    validate: Annotated[
        str | None, Option(metavar="DATA", help="Score on these images.  [default: the data's val split, if any]")
    ] = None,
    shuffled: Annotated[
        bool,
        Option("--shuffled", help="Score in shuffled folds alone, whatever splits, groups or look-alikes there are."),
    ] = False,
    folds: Annotated[
        int | None, Option(metavar="N", help="Cross-validate in N stratified folds.  [default: 5]")
    ] = None,
    holdout: Annotated[
        float | None, Option(metavar="SHARE", help="Score one held-out share, in place of folds.")
    ] = None,
    contiguous: Annotated[bool, Option("--contiguous", help="Cut unshuffled blocks.")] = False,
    queries: Annotated[int | None, Option(metavar="N", help="Score only a seeded sample of this many images.")] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seeds the folds and the sample.")] = 0,
    json: options.Json = False,
    report: options.Report = None,
    limit: options.Limit = None,
    preparing: options.Preparing,
    reading: options.Reading,
    threads: options.Threads = None,
) -> None:
    """Find the best k, metric and features by cross-validation."""
    from nearvote import index
    from nearvote.datasets import load, splits
    from nearvote.evaluation import summaries
    from nearvote.evaluation.tables import command_line

    train = load(data, limit=limit, threads=threads, **reading.given())
    grid = {"k": k, "metric": metric, "weights": weights, "normalize": normalize, "features": features, "learn": learn}
    fixed = {"ties": ties, "balance": balance, "folds": folds, "holdout": holdout, **preparing.given()}
    given: dict[str, Any] = {name: value for name, value in (grid | fixed).items() if value is not None}
    if validate:
        split = next((name for name in ("val", "test") if name in splits(validate, **reading.given())), "train")
        given["validate"] = load(validate, split=split, threads=threads, **reading.given())
    tuning = index.tune(
        train, shuffled=shuffled, contiguous=contiguous, queries=queries, seed=seed, threads=threads, **given
    )
    if json:
        print_json(list(map(asdict, tuning.trials)))
    else:
        is_long = len(tuning.trials) > summaries.TOP
        print_table(summaries.trials_table(tuning, tuning.ranked[: summaries.TOP] if is_long else tuning.trials))
        if is_long:
            print_lines(f"These are the best {summaries.TOP} of {len(tuning.trials):,}. --json and --report give all.")
        winning = {name: value for name, value in tuning.build_options.items() if value or name == "learn"}
        command = command_line("build", data, out="DIR", **preparing.decoding() | winning | reading.given())
        print_lines("", f"* {summaries.winner(tuning)} To build it:", f"  {command}")
    if report:
        from nearvote.evaluation.reports import write_tuning_report

        write_tuning_report(tuning, report)
        tell(f"Wrote {report}.")
