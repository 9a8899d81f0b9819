"""What the names of files and folders say about splits and classes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from pathlib import Path

SPLITS = ("train", "val", "test")

_SPELLINGS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
_IMAGES = {"images", "image", "imgs", "img", "jpegimages", "jpg", "jpeg", "png"}
_WORD = re.compile(r"t10k|\d+|[^\W\d_]+")
_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")


@lru_cache(maxsize=1 << 12)
def words(name: str) -> tuple[str, ...]:
    """The words of a name, in lower case: `X_Train.npy` has x, train and npy."""
    return tuple(_WORD.findall(_HUMP.sub(" ", name).casefold()))


def split_called(word: str) -> str | None:
    """The split that a word stands for, if any."""
    return _SPELLINGS.get(word.casefold())


def name_and_split(name: str) -> tuple[tuple[str, ...], str | None]:
    """A name's words less its split, and that split: `mnist_test` gives (mnist,) and test."""
    parts = words(name)
    for at in reversed(range(len(parts))):
        if split := split_called(parts[at]):
            return parts[:at] + parts[at + 1 :], split
    return parts, None


def is_no_class(folder: str) -> bool:
    """Whether a name says only that pictures lie here, as `images` and `train_images` do."""
    rest = {word for word in name_and_split(folder)[0] if not word.isdecimal()}
    return bool(rest) and rest <= _IMAGES


def split_of(folders: Iterable[str]) -> str | None:
    """The split that the innermost of these nested folders to name one names."""
    return next(filter(None, (name_and_split(name)[1] for name in reversed(list(folders)))), None)


def by_split(paths: Iterable[Path]) -> list[dict[str, Path]]:
    """Group the paths whose names differ in their split alone. One that names no split is a training split."""
    sets: defaultdict[object, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        rest, split = name_and_split(path.name)
        split = split or "train"
        sets[path if split in sets[rest] else rest][split] = path
    return list(sets.values())


def foremost(files: Mapping[str, Path]) -> Path:
    """Of a data set's files by split, the one that stands for it in a message."""
    return files[min(files, key=SPLITS.index)]
