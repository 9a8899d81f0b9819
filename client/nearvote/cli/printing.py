"""Results, on standard output. Labels and file names are users' text, and stay text wherever they land."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from nearvote.evaluation.tables import Table

# What could move the cursor, recolour the screen or reorder a line, and the undecodable bytes of file names.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet runs a cell that starts so. One set to semicolons starts a new cell at each, within quotes too.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def printable(text: str) -> str:
    """The text with control characters spelled out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def print_lines(*lines: str) -> None:
    """Print sentences."""
    for line in lines:
        print(printable(line))


def print_table(table: "Table") -> None:
    """Print aligned columns, one line a row and nothing cut, so that `grep` and `sort` work on it."""
    from rich.cells import cell_len

    lines = [[printable(cell) for cell in row] for row in (table.columns, *table.rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

    def aligned(cells: list[str]) -> str:
        padded = []
        for column, cell, width in zip(table.columns, cells, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if column in table.numeric else cell + padding)
        return "  ".join(padded).rstrip()

    typer.secho(aligned(lines[0]), bold=True)
    for row, cells in enumerate(lines[1:]):
        print(aligned(cells) + ("  *" if row in table.marked else ""))


def print_json(value: object) -> None:
    """Print JSON, in ASCII."""
    print(json.dumps(value, indent=2))


def print_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print CSV in which an apostrophe disarms any text that a spreadsheet would take for a formula."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(
        [_FORMULA.sub(r"\1'", printable(cell)) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
