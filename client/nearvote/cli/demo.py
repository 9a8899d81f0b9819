"""`nearvote demo`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearvote.cli import options
from nearvote.cli.evaluate import print_evaluation
from nearvote.cli.printing import print_lines


def demo(
    data: Annotated[
        str | None, Argument(metavar="[DATA]", help="Your data.  [default: a bundled Fashion-MNIST sample]")
    ] = None,
    *,
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the indexes and the report.")] = Path(
        "nearvote-demo"
    ),
    limit: Annotated[int | None, Option(min=1, metavar="N", help="Score only this many test images.")] = None,
    reading: options.Reading,
    force: options.Force = False,
    threads: options.Threads = None,
) -> None:
    """Build six indexes, serve them, and compare them."""
    from nearvote.datasets import SAMPLE
    from nearvote.evaluation.demo import run_demo
    from nearvote.evaluation.tables import command_line

    result = run_demo(data or SAMPLE, out, limit=limit, force=force, threads=threads, **reading.given())
    print_evaluation(result.evaluation)
    served = f"localhost:50051/{result.index.name}"
    commands = [
        result.picture and command_line("classify", result.index, result.picture),
        command_line("serve", result.index),
        (command_line("classify", served, result.picture) if result.picture else command_line("info", served))
        + "  # while it serves",
        command_line("build", "YOUR-PHOTOS", out="my-index", features="gradients") + "  # a folder for each class",
    ]
    print_lines("", f"Open {result.report} for the plots and the mistakes. Then try:")
    print_lines(*(f"  {command}" for command in commands if command))
