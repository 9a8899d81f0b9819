"""Results as rows of text and sentences, which the terminal and the reports both show."""

import math
import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Table(NamedTuple):
    """Cells hold users' text as it is: whoever shows them escapes them."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Collection[str] = ()  # the columns to align right
    marked: Collection[int] = ()  # the rows to point out


def percent(share: float, decimals: int = 1) -> str:
    """0.951 as 95.1%."""
    return "-" if math.isnan(share) else f"{share:.{decimals}%}"


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:#.3g}".rstrip(".") if value else "0"


def counted(count: int, one: str, many: str | None = None) -> str:
    """A number with its noun."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def some(items: Sequence[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + more


def command_line(*arguments: object, **options: object) -> str:
    """A nearvote command that is safe to paste into a shell. Options that are None are left out."""
    words = ["nearvote", *map(str, arguments)]
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, tuple):
            words += [f"--{flag}", "x".join(map(str, value))]
        elif value is not None:
            words += [f"--{flag}", str(value).removesuffix(".0") if isinstance(value, float) else str(value)]
    return shlex.join(words)
