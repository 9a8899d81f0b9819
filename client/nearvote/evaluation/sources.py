"""Labelled images, read to suit an index."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nearvote.contract import DatasetError, Form, IndexInfo, as_batch
from nearvote.datasets import SAMPLE, Dataset, find_pictures, load, splits
from nearvote.datasets.labels import from_text, limited
from nearvote.evaluation.tables import some
from nearvote.images import Pictures, Recipe, Sizing

SAMPLED_REFERENCES = 10_000


def labelled_pictures(info: IndexInfo, paths: Sequence[str], label: str) -> Dataset:
    """Pictures, and the pictures below folders, all with one label and named by their paths.

    A name starts at a folder called as the label is, as `load` would name it, so that a reference is not added twice.
    Otherwise, since a server shows names to its callers, an absolute path keeps only what the user pointed at.
    """
    files, names = [], []
    for path in map(Path, paths):
        start = next((folder for folder in (path, *path.parents) if folder.name == label), None)
        above = start.parent if start else path.parent if path.is_absolute() else Path()
        found = find_pictures([path])
        files += found
        names += [file.relative_to(above).as_posix() for file in found]
    if not files:
        raise DatasetError(f"There is no picture in {some(paths)}.")
    labels = from_text(np.full(len(files), label), keep_text=any(isinstance(one, str) for one in info.classes[:1]))
    return Dataset(Pictures.of(files), labels, np.array(names, object))


def scored_split(source: str | os.PathLike[str], **reading: Any) -> str:
    """The split to score: `test`, or else `val`, or else the only one that there is."""
    present = splits(source, **reading)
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
        return "test" if isinstance(self.data, Dataset) else scored_split(self.data, **self.reading)

    @property
    def title(self) -> str:
        """The source's name in a sentence."""
        if isinstance(self.data, Dataset):
            return "the data given"
        name = "the Fashion-MNIST sample" if self.data == SAMPLE else os.fspath(self.data)
        return f"{name}, which has no test split" if self.split == "train" else f"the {self.split} split of {name}"

    def queries(self, info: IndexInfo) -> Dataset:
        """The images to score an index on. Indexes of one shape share them."""
        from nearvote.contract.labels import check_same_type

        if not info.classes:
            raise DatasetError("The index is empty, so there is nothing to score. Add references to it first.")
        key = info.shape, info.columns, repr(info.choices), type(info.classes[0])
        if key not in self._loaded:
            data = self._load(info)
            self._loaded[key] = replace(data, content=np.asarray(data.images))  # so that no timed call decodes
        queries, classes = self._loaded[key], np.array(info.classes)
        check_same_type(queries.labels, classes)
        if not np.isin(queries.labels, classes).any():
            raise DatasetError(
                f"The data shares no label with the index: it has {queries.labels.item(0)!r} and the like,"
                f" and the index {classes.item(0)!r}. Is it the right data set?"
            )
        return queries

    def _load(self, info: IndexInfo) -> Dataset:
        from nearvote.contract.labels import as_labels

        if not isinstance(self.data, Dataset):
            limit = self.limit or (SAMPLED_REFERENCES if self.split == "train" else None)
            return load(self.data, self.split, like=info, limit=limit, **self.reading)
        if not len(self.data):
            raise DatasetError("There are no images to evaluate on.")
        images = as_batch(self.data, Form.of(info))
        labels = as_labels(self.data.labels, len(images))
        content = (
            replace(Pictures.of(images), sizing=Sizing(recipe=Recipe.of(info.shape)))
            if isinstance(images, list)
            else images
        )
        data = Dataset(content, labels, self.data.names)
        return data[limited(labels, self.limit)] if self.limit else data
