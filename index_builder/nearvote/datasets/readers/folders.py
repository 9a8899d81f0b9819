"""A folder of pictures for each class, below or above a folder for each split."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import TypeAlias, get_args

import numpy as np

from nearvote.contract import DatasetError, text_array
from nearvote.datasets.files import Folder, Tree, outermost, paths, pictures_at, prefix, printable
from nearvote.datasets.labels import of_folder
from nearvote.datasets.naming import by_split, is_no_class, name_and_split, split_called, words
from nearvote.datasets.source import LabelFrom, Opener, Options, Source, Split, some

_Classes: TypeAlias = dict[Folder, Folder]
"""For each folder of pictures, the part of its path that could name its class."""

_MASKS = {"masks", "mask", "labels", "label", "annotations", "segmentation", "segmentations", "gt"}
_GROUND_TRUTH = {"groundtruth", "gtfine", "gtcoarse", "trimaps"}


def masks(tree: Tree) -> list[Folder]:
    """The folders of pictures in `ground_truth`, in `masks` or the like beside `images`, or in `gt` of a pair."""
    steps = {(folder[:at], name) for folder in tree.pictures for at, name in enumerate(folder)}
    homes, sizes = {home for home, name in steps if is_no_class(name)}, Counter(home for home, _ in steps)
    found = {
        (*home, name)
        for home, name in steps
        if "".join(words(name)) in _GROUND_TRUTH
        or (home in homes and not _MASKS.isdisjoint(words(name)))
        or (words(name) == ("gt",) and sizes[home] == 2)
    }
    return [folder for folder in tree.pictures if any(folder[: at + 1] in found for at in range(len(folder)))]


def find(tree: Tree, options: Options) -> tuple[Source, int] | None:
    """The reading that takes the labels from folders, if they name any classes, and how many folders those are."""
    masked = masks(tree)
    every = _unwrapped({folder: folder for folder in sorted(tree.pictures.keys() - masked)}, options, options.classes)
    top = next((folder[: -len(below)] for folder, below in every.items() if below), ())
    parts: dict[str, _Classes] = {}
    for split, classes in sorted(_splits(tree, every).items(), key=lambda part: part[0] != "train"):
        known = options.classes | {below[0] for below in parts.get("train", {}).values()}
        classes = {folder: below for folder, below in _unwrapped(classes, options, known).items() if below}
        names = {below[0] for below in classes.values()}
        marks = {split_called(name.rstrip("0123456789")) for name in names}  # one may be a class, as beside `bus`
        repeats = all(name_and_split(below[0])[1] and folder[-2:] == below * 2 for folder, below in classes.items())
        nameless = repeats or any(map(is_no_class, names)) or marks == {split} or len(marks - {None}) > 1
        nameless |= "train" in parts and len(names) == 1 and names.isdisjoint(known)  # as in test/unknown
        if classes and (not nameless or (options.label_from and split == "train")):
            parts[split] = classes
    read = {folder for classes in parts.values() for folder in classes}
    loose = paths({folder: tree.pictures[folder] for folder, below in every.items() if not below})
    if not read or (len(loose) > sum(len(tree.pictures[folder]) for folder in read) and not options.label_from):
        return None
    unread = [prefix(folder) for folder in tree.pictures if folder not in read and every.get(folder, True)]
    inside = {folder: names for folder, names in tree.others.items() if folder in read}
    left_out = {
        "in no class folder": loose,
        "in no split, or without labels": outermost(unread, map(prefix, read)),
        "not named as a picture": paths(inside),
        "a link to a picture that is read anyway": [path for one in parts.values() for path in _repeats(tree, one)],
    }
    splits: dict[str, Opener] = {split: partial(_open, tree, top, classes) for split, classes in parts.items()}
    count = len({below for classes in parts.values() for below in classes.values()})
    return Source(tree.root.joinpath(*top), splits, left_out=left_out), count


def _unwrapped(classes: _Classes, options: Options, known: frozenset[str]) -> _Classes:
    """Less the folders that only wrap the rest, as `archive/pets` does."""
    starts = {label.partition("/")[0] for label in known}
    while len(names := {below[0] for below in classes.values() if below}) == 1:
        (name,), inner = names, {below[1:2] for below in classes.values() if below}
        is_class = name in starts or (() in inner and (len(inner) < 3 or options.label_from == "top"))
        folder, below = next(item for item in classes.items() if item[1])
        if is_class or (split_called(name) and name not in folder[: -len(below)]):  # train/train wraps itself
            break
        classes = {folder: below[1:] for folder, below in classes.items()}
    return classes


def _splits(tree: Tree, classes: _Classes) -> dict[str, _Classes]:
    inner: defaultdict[str, set[Folder]] = defaultdict(set)
    for below in filter(None, classes.values()):
        inner[below[0]] |= {below[1:2]} - {()}
    named = by_split(Path(name) for name in inner if name_and_split(name)[1])
    groups = [{path.name: split for split, path in group.items()} for group in named]
    groups = [group for group in groups if len(group) > 1 or split_called(min(group))]  # train_tracks alone is a class
    parts: defaultdict[str, _Classes] = defaultdict(dict)
    for group in groups:
        ours, others = set().union(*map(inner.__getitem__, group)), inner.keys() - group
        # Beside `bus`, `train` is a class, unless there is a `test` too or the other folder has the same classes.
        if not others or (ours and (len(group) > 1 or any(ours & inner[name] for name in others))):
            if parts:
                raise DatasetError(f"{tree.root} holds several sets of splits: {some(sorted(inner))}. Pass one folder.")
            for folder, below in classes.items():
                if below and below[0] in group:
                    parts[group[below[0]]][folder] = below[1:]
    if parts:
        return parts
    for folder, below in classes.items():  # cat/train and cat/test
        for at, name in enumerate(below):
            if at and (own := split_called(name)):
                parts[own][folder] = below[:at] + below[at + 1 :]
                break
    return parts if sum(map(len, parts.values())) == sum(map(bool, classes.values())) > 1 else {"train": classes}


def _repeats(tree: Tree, classes: _Classes) -> list[str]:
    files = paths({folder: tree.pictures[folder] for folder in classes}) if tree.links else []
    first = {path: path for path in files if path not in tree.links}
    return [path for path in files if path in tree.links and first.setdefault(tree.links[path], path) != path]


def _open(tree: Tree, top: Folder, classes: _Classes, options: Options) -> Split:
    # cat/images is no class of its own.
    classes = {
        folder: below[:-1] if below[1:] and is_no_class(below[-1]) else below for folder, below in classes.items()
    }
    readings = {one: sorted({of_folder(below, one) for below in classes.values()}) for one in get_args(LabelFrom)}
    inner = {below[1:] for below in classes.values() if set(below) != {below[0]}}
    in_doubt = len(inner) > 1 or any(below[0] in readings["top"] for below in inner)
    how, before = options.label_from, options.remembered.get("label_from")
    if not how and before in readings:
        known = {one: len(options.classes.intersection(found)) for one, found in readings.items()}
        how = before if in_doubt or known[before] >= known["top"] else None
    if in_doubt and not how:
        raise DatasetError(
            f"The folders in {tree.root.joinpath(*top)} have folders of their own. Say which name the classes with "
            "--label-from: "
            + "; ".join(f"{one} gives {len(found):,} ({some(found, 3)})" for one, found in readings.items())
            + ". If they are separate data sets, pass one of them."
        )
    # Only `train` is a word for a thing as well as for a split.
    splits = [name for name in readings["top"] if split_called(name) and name.casefold() != "train"]
    if not (how or before) and (splits := [name for name in splits if name not in options.classes]):
        raise DatasetError(
            f"In {tree.root.joinpath(*top)}, {some(splits)} could be a class or a split. "
            "Pass --label-from top for a class. For a split, move the classes beside it into a folder called train."
        )
    repeats, start = set(_repeats(tree, classes)), len(prefix(top))
    files = [[path for path in paths({folder: tree.pictures[folder]}) if path not in repeats] for folder in classes]
    listed = [path for found in files for path in found]
    return Split(
        np.repeat(text_array(printable([of_folder(below, how) for below in classes.values()])), [*map(len, files)]),
        partial(pictures_at, tree.root, listed),
        np.array(printable([path[start:] for path in listed]), object),
        from_text=True,
        choices={"label_from": how} if how else {},
        origin={"leaf": "their innermost folders", "path": "their folders' paths"}.get(how or "", "their folders"),
    )
