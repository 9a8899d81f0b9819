"""Where the pictures that a table lists lie."""

import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

from nearvote.contract import DatasetError
from nearvote.datasets.files import entries, is_picture
from nearvote.datasets.naming import name_and_split

_PROBES = 8
_SUFFIXES = (".jpg", ".png", ".jpeg", ".JPEG", ".JPG", ".webp", ".tif", ".tiff", ".bmp", ".gif")


def locate(table: Path, cells: Sequence[str]) -> list[str]:
    """Each picture's path from the table's folder, or its absolute path if it lies elsewhere.

    People list pictures from the table's folder, from a folder beside the table or from where their script ran,
    and competitions list them without a suffix.
    """
    folder = table.parent
    cells = [cell.replace("\\", "/") for cell in cells]
    probes = cells[:: len(cells) // _PROBES + 1]
    suffixes = ("",) if any(map(is_picture, probes)) else ("", *_SUFFIXES)
    for bases in _bases(folder):
        hits = {
            (base, suffix): sum((folder / base / f"{cell}{suffix}").is_file() for cell in probes)
            for base in bases
            for suffix in suffixes
        }
        if most := max(hits.values(), default=0):
            base, suffix = _likeliest(table, [place for place, count in hits.items() if count == most])
            inside = f"{folder.resolve().as_posix()}/"
            return [posixpath.normpath(posixpath.join(base, cell + suffix)).removeprefix(inside) for cell in cells]
    raise DatasetError(
        f"{table} has no pixels or vectors, and no picture {cells[0]!r} lies beside it or in the folders there."
    )


def _bases(folder: Path) -> Iterator[list[str]]:
    """Where paths may start, as seen from `folder`, the likeliest first."""
    yield [""]
    level = entries(folder)[1]
    yield level
    yield [folder.resolve().parent.as_posix()]
    yield [Path.cwd().as_posix()]
    yield [
        f"{name}/{inner}" for name in level if os.access(folder / name, os.R_OK) for inner in entries(folder / name)[1]
    ]


def _likeliest(table: Path, places: list[tuple[str, str]]) -> tuple[str, str]:
    """Where train/1.png and test/1.png both exist, train.csv means the first."""
    split = name_and_split(table.name)[1]
    own = [place for place in places if split and name_and_split(place[0])[1] == split] or places
    if len({base for base, _ in own}) > 1:
        raise DatasetError(
            f"The pictures that {table} lists could be those in {own[0][0]} or in {own[-1][0]}. "
            "Put the folder into its paths."
        )
    return own[0]
