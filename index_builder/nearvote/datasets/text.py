"""Text files, within limits that keep a small file from taking much time or memory."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TextIO

from nearvote.contract import DatasetError, LimitError
from nearvote.datasets.files import open_bytes

LONGEST_LINE = 1 << 22
MOST_BLANK_LINES = 1 << 20  # in a row: a whole sheet of Excel's
LONGEST_DOCUMENT = 1 << 28


def most_unpacked(path: Path) -> int:
    """The bytes that a compressed file may grow to. Tables of pixels grow about tenfold, and bombs a thousandfold."""
    return max(1 << 25, 100 * path.stat().st_size)


def check_expansion(path: Path) -> None:
    """Refuse a gzipped file that grows past the limit, before anything is kept of it."""
    if path.suffix.lower() == ".gz":
        left = most_unpacked(path)
        with open_bytes(path) as file:
            while block := file.read(1 << 20):
                if (left := left - len(block)) < 0:
                    raise LimitError(f"{path} grows past the limit of 100 times its size. If it is data, unpack it.")


def lines(path: Path) -> Iterator[str]:
    """The lines, with their ends."""
    blank = 0
    with _opened(path) as file:
        for number, line in enumerate(iter(partial(file.readline, LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise LimitError(f"Line {number} of {path} is over the limit of {LONGEST_LINE:,} characters.")
            blank = 0 if line.lstrip(',;|" \t\r\n') else blank + 1
            if blank > MOST_BLANK_LINES:
                raise LimitError(f"{path} has over {MOST_BLANK_LINES:,} blank rows in a row, which is the limit.")
            yield line


def whole(path: Path) -> str:
    """All of a file that can't be read a line at a time."""
    if path.stat().st_size > LONGEST_DOCUMENT:
        raise LimitError(f"{path} is over the limit of {LONGEST_DOCUMENT >> 20} MiB. Save it as JSON Lines or CSV.")
    with _opened(path) as file:
        return file.read()


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with io.TextIOWrapper(open_bytes(path), encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError as error:
        raise DatasetError(f'{path} is not UTF-8 text. Save it again as "CSV UTF-8".') from error
