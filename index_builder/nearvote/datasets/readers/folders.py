"""A folder of pictures for each class. `discovery` decides when folders are classes, and when data sets or splits."""

import logging
import os
from functools import partial
from pathlib import Path

import numpy as np

from nearvote.datasets.files import entries, is_picture, pictures_at, walk
from nearvote.datasets.source import Options, Source, Split

_log = logging.getLogger("nearvote")


def source(folder: Path, root: Path) -> Source:
    """The classes in `folder`, with the pictures named by their paths from `root`."""
    return Source(folder, {"train": partial(_open, folder, root)})


def _open(folder: Path, root: Path, _: Options) -> Split:
    prefix = "".join(f"{part}/" for part in folder.relative_to(root).parts)
    loose, classes = entries(folder)
    names: list[str] = []
    others: list[str] = []
    sizes = []
    for name in classes:
        before = len(names)
        for file in walk(f"{folder}/{name}"):
            (names if is_picture(file) else others).append(f"{prefix}{name}/{file}")
        sizes.append(len(names) - before)
    _left_out([prefix + name for name in loose if is_picture(name)], "in no class folder")
    _left_out(others, "not named as a picture")
    return Split(
        np.repeat(_as_text(classes), sizes),
        partial(pictures_at, root, names),
        np.array(_as_text(names), object),
        from_text=True,
    )


def _as_text(names: list[str]) -> list[str]:
    """Bytes of a file's name that are not UTF-8 become escapes, so that the name can be stored and sent."""
    return [name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace") for name in names]


def _left_out(names: list[str], why: str) -> None:
    if names:
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        _log.warning("Left out %r%s: %s.", names[0], more, why)
