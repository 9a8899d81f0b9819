"""The arguments of `load` that decide how a source is read, checked once."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from pathlib import Path
from typing import Any, get_args

import numpy as np

from nearvote.contract import Array, IndexInfo, InvalidInputError, NotFoundError
from nearvote.datasets.class_names import ClassNames
from nearvote.datasets.source import LabelFrom, Options, Selector
from nearvote.runtime import thread_count

_ONE_COLUMN = ("label_column", "name_column", "image_column", "group_column")
_SEVERAL_COLUMNS = ("vector_column", "attribute_columns")


def checked_options(
    *,
    like: IndexInfo | None = None,
    classes: Sequence[int | str] | Array | None = None,
    columns: Sequence[str] = (),
    shape: tuple[int, ...] | None = None,
    label_from: LabelFrom | None = None,
    class_names: str | os.PathLike[str] | Mapping[Any, str] | None = None,
    root: str | os.PathLike[str] | None = None,
    header: bool | None = None,
    threads: int | None = None,
    **rest: Any,
) -> Options:
    """Of `rest`, only the options that name columns matter to readers."""
    if shape is not None and (
        np.shape(shape) not in ((2,), (3,)) or not all(isinstance(side, Integral) and side >= 1 for side in shape)
    ):
        raise InvalidInputError(f"shape must be like (28, 28), (32, 32, 3) or (3, 32, 32), not {shape!r}.")
    if label_from not in (None, *get_args(LabelFrom)):
        raise InvalidInputError(f"label_from is top, leaf or path, not {label_from!r}.")
    if header is not None and not isinstance(header, bool):
        raise InvalidInputError(f"header is True or False, not {header!r}.")
    if root is not None and not Path(root).expanduser().is_dir():
        raise NotFoundError(f"There is no folder {root}, which was given as the root.")
    selected = {name: _selectors(name, rest.get(name)) for name in (*_ONE_COLUMN, *_SEVERAL_COLUMNS)}
    if like:
        classes, columns = like.classes, like.columns
    return Options(
        shape=None if shape is None else tuple(shape),
        label_from=label_from,
        root=None if root is None else Path(root).expanduser(),
        header=header,
        selected={name: selectors for name, selectors in selected.items() if selectors},
        class_names=None if class_names is None else ClassNames(class_names),
        remembered=like.choices if like else {},
        classes=frozenset(() if classes is None else map(str, classes)),
        columns=tuple(columns),
        threads=thread_count(threads),
    )


def _selectors(option: str, given: Any) -> list[Selector]:
    several = option in _SEVERAL_COLUMNS and np.iterable(given) and not isinstance(given, str)
    listed = [] if given is None else list(given) if several else [given]
    if not all(isinstance(one, str | Integral) for one in listed):
        raise InvalidInputError(f"{option} takes a header or a position, not {given!r}.")
    return [one if isinstance(one, str) else int(one) for one in listed]
