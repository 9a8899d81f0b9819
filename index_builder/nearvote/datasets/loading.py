"""`load`: find the data set, keep the rows that the limit allows, and bring the images into shape."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from nearvote.contract import Array, DatasetError, IndexInfo, InvalidInputError, whole_number
from nearvote.datasets import labels as label_rules
from nearvote.datasets.arrays import in_memory, take
from nearvote.datasets.dataset import Dataset
from nearvote.datasets.labelling import open_split, report
from nearvote.datasets.naming import SPLITS, name_and_split, split_called
from nearvote.datasets.options import checked_options
from nearvote.datasets.source import LabelFrom, Options, Selector, Source, Split, reading
from nearvote.images import Chunks, Pictures, Recipe, Size, Sizing, channels_last, conform, recipe_for_array
from nearvote.runtime import step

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
    label_from: LabelFrom | None = None,
    class_names: str | os.PathLike[str] | Mapping[Any, str] | None = None,
    label_column: Selector | None = None,
    name_column: Selector | None = None,
    vector_column: Selector | Sequence[Selector] | None = None,
    image_column: Selector | None = None,
    attribute_columns: Selector | Sequence[Selector] | None = None,
    group_column: Selector | None = None,
    root: str | os.PathLike[str] | None = None,
    header: bool | None = None,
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
        label_from: Which folder names a picture's class: the `top` one, the `leaf`, or the whole `path`.
        class_names: A mapping, or a file, from each label to its name.
        label_column, name_column, image_column: A table's columns, by header or by position from 0.
        vector_column: The column of vectors, or the columns of coordinates. `f*` stands for many.
        attribute_columns, group_column: The columns kept as attributes; the one whose equal values stay in one fold.
        root: The folder that a table's paths start from.
        header: Whether a table's first row is a header, where the file can't say.
        skip_bad: Leave out unreadable pictures with a warning, where they would stop the load.
        mmap: Map `.npy`, uncompressed `.npz` and plain IDX files read-only, and don't read them into memory.
        threads: By default, all cores.
    """
    given = {name: value for name, value in locals().items() if name not in ("source", "split")}
    if like:
        recipe, classes, columns = Recipe.of(like.shape), like.classes, like.columns
    limit = None if limit is None else whole_number("limit", limit)
    options = checked_options(**given)
    found = _discover(source, options)
    split = _resolve(found, Path(source), split)
    with reading(found.path), step(f"Reading {source}"):
        as_text = any(isinstance(one, str) for one in classes) if classes is not None and len(classes) else None
        opened = open_split(found, split, options, as_text)
        labels = opened.labels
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
        attributes={name: take(values, rows) for name, values in opened.attributes.items()},
        groups=None if opened.groups is None else take(opened.groups, rows),
        choices=opened.choices,
        validation=partial(load, source, "val", **given) if split == "train" and "val" in found.splits else None,
        from_text=opened.from_text,
        threads=threads,
    )
    if skip_bad and isinstance(content, Pictures):
        data = _readable(data, content)
    report(source, found, split, opened, data.labels)
    return data


def splits(source: str | os.PathLike[str], **options: Any) -> tuple[str, ...]:
    """Which of `train`, `val` and `test` a source has, when it is read with these options of `load`."""
    return _in_order(_discover(source, checked_options(**options)))


def load_sample(split: str = "train") -> Dataset:
    """The sample of Fashion-MNIST that ships in the package, labelled with its class names."""
    return load(SAMPLE, split)


def _discover(source: str | os.PathLike[str], options: Options) -> Source:
    from nearvote.datasets.discovery import discover  # the readers load on first use

    if not isinstance(source, str | os.PathLike):
        raise InvalidInputError(f"A source is a path or a data set's name, not a {type(source).__name__}.")
    return discover(source, options)


def _in_order(found: Source) -> tuple[str, ...]:
    return tuple(split for split in SPLITS if split in found.splits)


def _resolve(found: Source, path: Path, asked: str) -> str:
    split = split_called(str(asked))
    if split in found.splits:
        return split
    own = name_and_split(path.name)[1] if path.is_file() else split_called(path.name)
    if split and split == own and len(found.splits) == 1:
        return "train"  # the test split of test.csv
    raise DatasetError(f"{path} has no {asked} split, only {' and '.join(_in_order(found))}.")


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
