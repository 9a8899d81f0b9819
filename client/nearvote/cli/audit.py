"""`nearvote audit`."""

from dataclasses import asdict
from typing import Annotated, Literal

from typer import BadParameter, Option

from nearvote.cli import options
from nearvote.cli.messages import tell
from nearvote.cli.printing import print_json, print_lines, print_table


def audit(
    folder: options.Folder,
    *,
    test: Annotated[
        str | None, Option(metavar="DATA", help="Also find its test images that leak from training.")
    ] = None,
    near_distance: Annotated[
        float | None, Option(metavar="DISTANCE", help="How close near copies are.  [default: from the data]")
    ] = None,
    top: Annotated[
        int | None, Option(min=1, metavar="N", help="Findings of each kind.  [default: 20; all for --json and --ids]")
    ] = None,
    json: options.Json = False,
    ids: Annotated[
        Literal["suspects", "duplicates", "leaks"] | None,
        Option(help="Print only the ids for `nearvote remove`. Duplicates are the surplus exact copies of one label."),
    ] = None,
    min_score: Annotated[
        float | None,
        Option(min=0, max=1, metavar="SCORE", help="For --ids suspects: only those above it.  [default: 0.9]"),
    ] = None,
    report: options.Report = None,
    data: Annotated[
        str | None,
        Option("--data", metavar="DATA", help="The report's pictures, if the index keeps none.  [default: --test]"),
    ] = None,
    reading: options.Reading,
    threads: options.Threads = None,
    mmap: options.Mmap = False,
) -> None:
    """Find wrong labels, duplicates and leaks."""
    if json and ids:
        raise BadParameter("give either --json or --ids.")
    if ids == "leaks" and not test:
        raise BadParameter("leaks are found with --test DATA.", param_hint="--ids")
    if min_score is not None and ids != "suspects":
        raise BadParameter("it goes with --ids suspects.", param_hint="--min-score")
    from nearvote import index as indexes
    from nearvote.datasets import load
    from nearvote.evaluation import summaries
    from nearvote.evaluation.sources import scored_split
    from nearvote.evaluation.tables import counted, figure

    index = indexes.Index.open(folder, threads=threads, mmap=mmap)
    held_out = (
        load(test, scored_split(test, **reading.given()), like=index.info(), threads=threads, **reading.given())
        if test
        else None
    )
    found = indexes.audit(index, held_out, near_distance=near_distance)
    if json:
        print_json({key: value[:top] if isinstance(value, tuple) else value for key, value in asdict(found).items()})
    elif ids:
        least = summaries.SURE_SCORE if min_score is None else min_score
        print_lines(*map(str, summaries.removable(found, ids, top, least)))
        if ids == "suspects" and (unsure := sum(suspect.score <= least for suspect in found.suspects[:top])):
            tell(f"Left out {counted(unsure, 'suspect')} with a score of {least:g} or less. --min-score changes that.")
    else:
        print_lines(f"Audited {found.count:,} references. Near copies lie within {figure(found.near_distance)}.")
        for heading, table in summaries.audit_tables(found, top or summaries.TOP):
            print_lines("", heading)
            if table.rows:
                print_table(table)
    if report:
        from nearvote.evaluation.reports import write_audit_report

        write_audit_report(
            found, index, report, test=held_out, data=data or test, top=top or summaries.TOP, **reading.given()
        )
        tell(f"Wrote {report}.")
