"""From a path to the one data set that it holds. Where that is open to doubt, the error lists the candidates."""

import os
from pathlib import Path

from nearvote.contract import DatasetError, NotFoundError
from nearvote.datasets.downloads import PUBLISHED, download
from nearvote.datasets.files import holds_pictures, is_picture, listing, walk
from nearvote.datasets.naming import by_split, name_and_split, split_called
from nearvote.datasets.readers import READERS, delimited, folders
from nearvote.datasets.source import Listing, Source, reading
from nearvote.datasets.tables.splitting import with_marked_splits

_DEPTH = 4  # enough for data/archive/seg_train/seg_train/forest, and no crawl through a home folder
_MOST_LISTED = 10


def discover(source: str | os.PathLike[str]) -> Source:
    """The data set at a path or, if there is no such path, the published one of that name."""
    path = Path(source).expanduser()
    with reading(path):
        if isinstance(source, str) and source in PUBLISHED and not path.exists():
            path = download(source)
        if source == "" or not path.exists():
            raise NotFoundError(
                f"There is no file or folder {str(source)!r}. By name there are {', '.join(PUBLISHED)}."
            )
        found = _gather(path, None, _DEPTH)
        if not found:
            raise DatasetError(_why_none(path))
    if len(found) > 1:
        listed = ", ".join(str(one.path) for one in found[:_MOST_LISTED]) + ", ..." * (len(found) > _MOST_LISTED)
        raise DatasetError(f"{path} holds {len(found):,} data sets: {listed}. {_remedy(path, found)}")
    (one,) = found
    if len(one.splits) == 1 and (path.is_file() or split_called(path.name)):
        one = Source(one.path, {"train": next(iter(one.splits.values()))})  # whatever its name, it is all there is
    return with_marked_splits(one)


def _gather(path: Path, above_splits: Path | None, depth: int) -> list[Source]:
    """The data sets in and below `path`. Within a split's folder, `above_splits` is where pictures' names start."""
    root = above_splits or path
    here = listing(path)
    files = [source for find in READERS for source in find(here)]
    classes = [folder for folder in here.folders if holds_pictures(folder)]
    if all(split_called(folder.name) for folder in classes):
        classes = []  # `train` is a class beside `bus`, but beside `test` it is a split without labels
    splits = _split_folders(here, root, depth)
    if splits and (len(classes) < 2 or any(len(source.splits) > 1 for source in splits)):
        return splits  # files beside them describe the splits, or were made from them
    if len(classes) > 1 or (classes and not files):
        tables = [source for source in files if delimited.lists_pictures(source.path)]
        return [folders.source(path, root), *tables]
    below = [source for folder in here.folders if depth for source in _gather(folder, above_splits, depth - 1)]
    if len(below) > 1 and (above_splits or split_called(path.name)) and any(map(is_picture, walk(path))):
        return files or [folders.source(path, root)]  # within a split, classes may have folders of their own
    if below and any(delimited.lists_pictures(source.path) for source in files):
        return files  # the folders below are where those pictures lie
    # A lone candidate is named by the folder that holds it, which brings its other splits along.
    return [Source(path, files[0].splits)] if len(files) == 1 and not below and depth < _DEPTH else files + below


def _split_folders(here: Listing, root: Path, depth: int) -> list[Source]:
    """The data sets whose splits are folders: `train` and `test`, or `seg_train` and `seg_test`."""
    sources = []
    for group in by_split(folder for folder in here.folders if depth and name_and_split(folder.name)[1]):
        if len(group) == 1 and not split_called(min(group.values()).name):
            continue  # train_tracks, with no test_tracks beside it
        inner = {split: found for split, folder in group.items() if (found := _gather(folder, root, depth - 1))}
        if inner and all(len(found) == 1 == len(found[0].splits) for found in inner.values()):
            sources.append(Source(here.path, {name: next(iter(one.splits.values())) for name, (one,) in inner.items()}))
    return sources


def _remedy(path: Path, found: list[Source]) -> str:
    if found[0].path == path:
        return "Pass the table, or move it out of the folder to take the labels from the folders' names."
    if all(one.path.is_dir() for one in found):
        return "Pass one of them or, if they are the classes of one data set, move them into a folder named train."
    return "Pass one of them."


def _why_none(path: Path) -> str:
    if is_picture(path.name) or (path.is_dir() and any(map(holds_pictures, [path, *listing(path).folders]))):
        return f"{path} has pictures but no labels. Put them in a folder for each class, or list them in a CSV file."
    return (
        f"Found no data set in {path}. Expected a folder of pictures for each class, "
        "or IDX, CIFAR, .npz, .npy, CSV, TSV or Parquet files."
    )
