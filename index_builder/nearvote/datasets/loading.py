"""`load`: find the data set, keep the rows that the limit allows, and bring the images into shape."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import cast

import numpy as np

from nearvote.contract import Array, DatasetError, IndexInfo, InvalidInputError, whole_number
from nearvote.datasets import labels as label_rules
from nearvote.datasets.arrays import in_memory, take
from nearvote.datasets.dataset import Dataset
from nearvote.datasets.naming import SPLITS, name_and_split, split_called
from nearvote.datasets.source import Options, Source, Split, reading
from nearvote.images import Chunks, Pictures, Recipe, Size, Sizing, channels_last, conform, recipe_for_array
from nearvote.runtime import step, thread_count

SAMPLE = Path(__file__).with_name("sample") / "fashion-mnist.npz"
"""The first 5,000 training and 500 test images of Zalando's Fashion-MNIST. Its licence lies beside it."""

_log = logging.getLogger("nearvote")


def load(
    source: str | os.PathLike[str],
    split: str = "train",
    *,
    limit: int | None = None,
    size: Size | None = None,
    default_size: Size | None = None,
    grayscale: bool = False,
    resize_arrays: bool = True,
    like: IndexInfo | None = None,
    recipe: Recipe | None = None,
    classes: Sequence[int | str] | Array | None = None,
    columns: Sequence[str] = (),
    shape: tuple[int, ...] | None = None,
    label_column: str | int | None = None,
    name_column: str | int | None = None,
    vector_column: str | int | None = None,
    skip_bad: bool = False,
    mmap: bool = False,
    threads: int | None = None,
) -> Dataset:
    """Read one split of the data set in a file or a folder, or of `mnist`, `fashion-mnist` or `cifar10`.

    Args:
        split: `train`, `val` or `test`. A source without splits is a training split.
        limit: The most rows: the first ones or, if the source is sorted by class, some of every class.
        size: The side, or (height, width), to resize to. By default small pictures of one size keep it.
        default_size: What large pictures, or those of mixed sizes, are resized to without `size`. By default 64.
        grayscale: Drop the colours.
        resize_arrays: If False, `size` and `grayscale` apply only to pictures. Arrays are left for `Index.build`,
            whose index then takes queries in their original shape too.
        like: An index's `info()`, to read the source as that index's was. It sets the next three.
        recipe: An index's recipe, to prepare the images as its references were. It overrides the four above.
        classes: An index's labels. If they are text, a folder or a cell called `7` is text too.
        columns: An index's `columns`. A table's named columns are taken in this order.
        shape: Says that flat rows are images: (28, 28), (32, 32, 3) or (3, 32, 32).
        label_column, name_column, vector_column: A table's columns, by header or by position from 0.
        skip_bad: Leave out unreadable pictures with a warning, where they would stop the load.
        mmap: Map `.npy`, uncompressed `.npz` and plain IDX files read-only, and don't read them into memory.
        threads: By default, all cores.
    """
    again = partial(
        load, source, **{name: value for name, value in locals().items() if name not in ("source", "split")}
    )
    if like:
        recipe, classes, columns = Recipe.of(like.shape), like.classes, like.columns
    limit = None if limit is None else whole_number("limit", limit)
    options = Options(_checked(shape), label_column, name_column, vector_column, tuple(columns), thread_count(threads))
    found = _discover(source)
    split = _resolve(found, Path(source), split)
    with reading(found.path), step(f"Reading {source}"):
        opened = found.splits[split](options)
        if opened.labels.shape[:1] == (0,):
            raise DatasetError(f"The {split} split of {source} holds 0 images.")
        # Another split follows the training split, so that a coordinate and a label mean the same in both.
        training = (
            cache(partial(found.splits["train"], options)) if split != "train" and "train" in found.splits else None
        )
        if training and opened.columns and not columns and training().columns not in ((), opened.columns):
            opened = found.splits[split](replace(options, columns=training().columns))
        labels = _labels(opened, classes, training)
        rows = label_rules.limited(labels, limit)
        labels, names = take(labels, rows), None if opened.names is None else _unique(take(opened.names, rows), source)
        images = opened.fetch(rows)
        if isinstance(images, np.ndarray):
            images = _arranged(images, options.shape)
            if recipe:
                images = _converted(images, recipe, options.threads)
            elif size is not None or grayscale:
                if images.ndim == 2:
                    raise DatasetError(
                        "size and grayscale apply to images, but these rows are flat. Give their --shape."
                    )
                if resize_arrays:
                    images = conform(images, recipe_for_array(images.shape[1:], size, grayscale), threads=threads)
            content: Array | Pictures = images if mmap else in_memory(images, options.threads)
        else:
            content = _pictures(opened, rows, Sizing(size, grayscale, default_size, recipe))
    data = Dataset(
        content,
        labels,
        names,
        opened.columns,
        validation=partial(again, "val") if split == "train" and "val" in found.splits else None,
        from_text=opened.from_text,
        threads=threads,
    )
    return _readable(data, content) if skip_bad and isinstance(content, Pictures) else data


def splits(source: str | os.PathLike[str]) -> tuple[str, ...]:
    """Which of `train`, `val` and `test` a source has."""
    return _in_order(_discover(source))


def load_sample(split: str = "train") -> Dataset:
    """The sample of Fashion-MNIST that ships in the package, labelled with its class names."""
    return load(SAMPLE, split)


def _discover(source: str | os.PathLike[str]) -> Source:
    from nearvote.datasets.discovery import discover  # the readers load on first use

    if not isinstance(source, str | os.PathLike):
        raise InvalidInputError(f"A source is a path or a data set's name, not a {type(source).__name__}.")
    return discover(source)


def _in_order(found: Source) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if split in found.splits)


def _checked(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    if np.shape(shape) not in ((2,), (3,)) or not all(isinstance(side, Integral) and side >= 1 for side in shape):
        raise InvalidInputError(f"shape must be like (28, 28), (32, 32, 3) or (3, 32, 32), not {shape!r}.")
    return tuple(shape)


def _resolve(found: Source, path: Path, asked: str) -> str:
    split = split_called(str(asked))
    if split in found.splits:
        return split
    own = name_and_split(path.name)[1] if path.is_file() else split_called(path.name)
    if split and split == own and len(found.splits) == 1:
        return "train"  # the test split of test.csv
    raise DatasetError(f"{path} has no {asked} split, only {' and '.join(_in_order(found))}.")


def _labels(opened: Split, classes: Sequence[int | str] | Array | None, training: Callable[[], Split] | None) -> Array:
    if not opened.from_text:
        return label_rules.from_array(opened.labels)
    if classes is not None:
        return label_rules.from_text(opened.labels, keep_text=any(isinstance(label, str) for label in classes))
    labels = label_rules.from_text(opened.labels)
    # Among the classes 1, 2 and A, the label 1 is text, also in a test split that lacks A.
    if labels.dtype.kind == "i" and training and _labels(training(), None, None).dtype.kind == "U":
        return opened.labels
    return labels


def _unique(names: Array, source: object) -> Array:
    listed = names.tolist()
    if len(set(listed)) < len(listed):
        name, count = Counter(listed).most_common(1)[0]
        raise DatasetError(f"{source} has the name {name!r} {count:,} times. Each image needs a name of its own.")
    return names.astype(object, copy=False)


def _arranged(images: Array, shape: tuple[int, ...] | None) -> Array:
    if images.dtype.kind not in "biuf":
        raise DatasetError(f"Images and vectors must hold real numbers, not values of type {images.dtype}.")
    if shape and images.shape[1:] != shape:
        if images.shape[1:] != (math.prod(shape),):
            raise DatasetError(
                f"The shape {shape} takes rows of {math.prod(shape):,} values, "
                f"but these have {'x'.join(map(str, images.shape[1:]))}."
            )
        images = images.reshape(-1, *shape)
    return channels_last(images)


def _converted(images: Array, recipe: Recipe, threads: int) -> Array:
    if images.ndim == 2 or images.dtype != np.uint8 or images.shape[1:] == recipe.shape:
        return images  # if they don't fit, the index says so
    _log.info("Converting images of shape %s to %s, as the index holds them.", images.shape[1:], recipe)
    return conform(images, recipe, threads=threads)


def _pictures(opened: Split, rows: Array, sizing: Sizing) -> Pictures:
    fetch, names = cast(Callable[[Array], Chunks], opened.fetch), opened.names
    return Pictures(
        fetch,
        rows,
        lambda row: f"row {row}" if names is None else str(names[row]),
        sizing,
        "--skip-bad leaves such files out.",
    )


def _readable(data: Dataset, pictures: Pictures) -> Dataset:
    """Without the unreadable pictures, which only decoding can find."""
    failures = pictures.failures(data.threads)
    if len(failures) == len(data):
        raise replace(pictures, remedy="").error(failures)
    for row, why in failures.items():
        _log.warning("Left out %r: %s.", pictures.name(pictures.rows[row]), why)
    return data[np.delete(np.arange(len(data)), list(failures))]
