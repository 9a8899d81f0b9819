"""`load`: find the data set, keep the rows that the limit allows, and bring the images into shape."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets import labels as label_rules
from nearvote.datasets.discovery import discover
from nearvote.datasets.source import SPLITS, Options
from nearvote.images import Recipe, Size, channels_last, conform, recipe_for
from nearvote.images.recipe import Shapes

SAMPLE = Path(__file__).with_name("sample") / "fashion-mnist.npz"


@dataclass(frozen=True)
class Dataset:
    images: Array
    labels: Array
    names: Array | None = None

    def __len__(self) -> int:
        return len(self.labels)


def load(
    source: str | os.PathLike[str],
    split: str = "train",
    *,
    limit: int | None = None,
    size: Size | None = None,
    grayscale: bool = False,
    recipe: Recipe | None = None,
    classes: Array | None = None,
    shape: tuple[int, ...] | None = None,
    label_column: str | int | None = None,
    name_column: str | int | None = None,
    vector_column: str | None = None,
    skip_bad: bool = False,
    mmap: bool = False,
) -> Dataset:
    found = discover(Path(source))
    if split not in found.splits:
        raise DatasetError(f"{source} has no {split} split.")
    opened = found.splits[split](Options(shape, label_column, name_column, vector_column, mmap))
    labels = label_rules.from_array(opened.labels)
    rows = label_rules.limited(labels, limit)
    images = opened.fetch(rows)
    assert isinstance(images, np.ndarray)
    images = channels_last(images)
    if size or grayscale:
        recipe = recipe_for(Shapes([(*images.shape[1:3], images.ndim - 2)]), size or images.shape[1:3], grayscale)
    return Dataset(conform(images, recipe) if recipe and images.ndim > 2 else images, labels[rows])


def splits(source: str | os.PathLike[str]) -> tuple[str, ...]:
    found = discover(Path(source)).splits
    return tuple(split for split in SPLITS if split in found)


def load_sample(split: str = "train") -> Dataset:
    return load(SAMPLE, split)
