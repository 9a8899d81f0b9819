"""From a path to the one data set there."""

from pathlib import Path

from nearvote.contract import DatasetError, NotFoundError
from nearvote.datasets.files import listing
from nearvote.datasets.readers import READERS
from nearvote.datasets.source import Source


def discover(path: Path) -> Source:
    if not path.exists():
        raise NotFoundError(f"There is no file or folder {path}.")
    found = _gather(path, 2)
    if len(found) != 1:
        raise DatasetError(f"{path} holds {len(found)} data sets: {', '.join(str(s.path) for s in found)}.")
    return found[0]


def _gather(path: Path, depth: int) -> list[Source]:
    here = listing(path)
    found = [source for find in READERS for source in find(here)]
    return found + [source for folder in here.folders if depth for source in _gather(folder, depth - 1)]
