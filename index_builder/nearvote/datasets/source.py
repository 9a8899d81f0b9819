"""What a reader is given, and what it hands back."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

from nearvote.contract import Array, Picture


@dataclass(frozen=True)
class Options:
    """The arguments of `load` that readers act on."""

    shape: tuple[int, ...] | None = None
    label_column: str | int | None = None
    name_column: str | int | None = None
    vector_column: str | None = None
    mmap: bool = False


class Pictures(NamedTuple):
    """Images that have still to be decoded. `chunks()` yields them in order."""

    chunks: Callable[[], Iterable[Sequence[Picture]]]


class Split(NamedTuple):
    """An opened split. The labels are read first, so that a limit spares reading the other images."""

    labels: Array
    fetch: Callable[[Array], Array | Pictures]  # takes row numbers, in rising order
    names: Array | None = None
    from_text: bool = False  # the labels are text that may stand for integers


class Source(NamedTuple):
    """A data set that a reader has recognised. `path` names it and no other."""

    path: Path
    splits: dict[str, Callable[[Options], Split]]


class Listing(NamedTuple):
    """The entries of a folder, without junk and sorted by name; or one file alone."""

    path: Path
    files: list[Path]
    folders: list[Path]


SPLITS = ("train", "val", "test")

_SPELLINGS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}


def words(name: str) -> list[str]:
    """The words of a file's or a column's name, in lower case: `X_Train.npy` has x, train and npy."""
    return re.findall(r"[^\W_]+", name.casefold())


def split_called(word: str) -> str | None:
    """The split that a word stands for, if any."""
    return _SPELLINGS.get(word.casefold())


def name_and_split(name: str) -> tuple[tuple[str, ...], str | None]:
    """A name's words less its split, and that split: `mnist_test` gives (mnist,) and test."""
    parts = words(name)
    for at in reversed(range(len(parts))):
        if split := split_called(parts[at]):
            return (*parts[:at], *parts[at + 1 :]), split
    return tuple(parts), None


def take(array: Array, rows: Array) -> Array:
    """The rows of an array, without a copy if they are its first."""
    return array[: len(rows)] if rows[-1] == len(rows) - 1 else array[rows]
