"""Labelled images, read to suit an index."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nearvote.contract import DatasetError, IndexInfo, InvalidInputError
from nearvote.datasets import SAMPLE, Dataset, find_pictures, load, splits
from nearvote.datasets.arrays import take
from nearvote.datasets.labels import from_text, limited
from nearvote.evaluation.tables import some
from nearvote.images import Recipe

SAMPLED_REFERENCES = 10_000


def load_for(info: IndexInfo, source: str | os.PathLike[str], split: str = "train", **reading: Any) -> Dataset:
    """Load pictures as the index decodes them, labels as the type that it has, and columns in its order."""
    return load(source, split, recipe=Recipe.of(info.shape), classes=info.classes, columns=info.columns, **reading)


def load_references(source: str | os.PathLike[str], features: Sequence[str], **reading: Any) -> Dataset:
    """Load a training split, with photos at the size that these features are best taken at.

    Arrays keep their shape: give `size` and `grayscale` to the index too.
    """
    from nearvote.features import create_extractor

    sizes = [create_extractor(name).preferred_size or 0 for name in features]
    return load(source, default_size=max(sizes, default=0) or None, resize_arrays=False, **reading)


def labelled_pictures(info: IndexInfo, paths: Sequence[str], label: str) -> Dataset:
    """Pictures, and the pictures below folders, all with one label and named by their paths.

    A name starts at a folder called as the label is, as `load` would name it, so that a reference is not added twice.
    Otherwise, since a server shows names to its callers, an absolute path keeps only what the user pointed at.
    """
    if not label.strip():
        raise InvalidInputError("The label is empty.")
    files, names = [], []
    for path in map(Path, paths):
        start = next((folder for folder in (path, *path.parents) if folder.name == label), None)
        above = start.parent if start else path.parent if path.is_absolute() else Path()
        found = find_pictures([path])
        files += found
        names += [file.relative_to(above).as_posix() for file in found]
    if not files:
        raise DatasetError(f"There is no picture in {some(paths)}.")
    labels = from_text(np.full(len(files), label), keep_text=isinstance(info.classes[0], str))
    return Dataset(np.array(files, object), labels, np.array(names))


def scored_split(source: str | os.PathLike[str]) -> str:
    """The split to score: `test`, or else `val`, or else the only one that there is."""
    present = splits(source)
    return next((split for split in ("test", "val") if split in present), "train")


@dataclass(frozen=True)
class Source:
    """Where an evaluation's queries come from. `reading` is for `load`."""

    data: str | os.PathLike[str] | Dataset
    limit: int | None = None
    reading: Mapping[str, Any] = field(default_factory=dict)
    _loaded: dict[object, Dataset] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def split(self) -> str:
        """The split that is scored."""
        return "test" if isinstance(self.data, Dataset) else scored_split(self.data)

    @property
    def title(self) -> str:
        """The source's name in a sentence."""
        if isinstance(self.data, Dataset):
            return "the data given"
        name = "the Fashion-MNIST sample" if self.data == SAMPLE else os.fspath(self.data)
        return f"{name}, which has no test split" if self.split == "train" else f"the {self.split} split of {name}"

    def queries(self, info: IndexInfo) -> Dataset:
        """The images to score an index on. Indexes of one shape share them."""
        from nearvote.index.labels import check_same_type

        key = info.shape, info.columns, type(info.classes[0])
        if key not in self._loaded:
            self._loaded[key] = self._load(info)
        queries, classes = self._loaded[key], np.array(info.classes)
        check_same_type(queries.labels, classes)
        if not np.isin(queries.labels, classes).any():
            raise DatasetError(
                f"The data shares no label with the index: it has {queries.labels.item(0)!r} and the like,"
                f" and the index {classes.item(0)!r}. Is it the right data set?"
            )
        return queries

    def _load(self, info: IndexInfo) -> Dataset:
        from nearvote.index.labels import as_labels

        if not isinstance(self.data, Dataset):
            limit = self.limit or (SAMPLED_REFERENCES if self.split == "train" else None)
            return load_for(info, self.data, self.split, limit=limit, **self.reading)
        images, names = np.asarray(self.data.images), self.data.names
        if not len(images):
            raise DatasetError("There are no images to evaluate on.")
        labels = as_labels(self.data.labels, len(images))
        rows = limited(labels, self.limit)
        return Dataset(take(images, rows), take(labels, rows), None if names is None else take(names, rows))
