"""Which of a table's columns hold the images, the labels and the names. Two that could are an error."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.source import Options, Selector, some
from nearvote.datasets.tables.table import MISSING, Column, Table

_FEWEST_PIXELS = 64
_SMALLEST_SERIAL = 10_000
_IMAGES, _SEVERAL = {"image_column", "vector_column"}, {"vector_column", "attribute_columns"}
_FOLDS = {"fold", "Fold", "FOLD", "kfold"}  # of a cross-validation
_REGIONS = {"objects", "bbox", "bboxes", "boxes", "polygon", "segmentation", "keypoints"}
_QUANTITY = re.compile(r"[$€£]?-?\d[\d.,' ]{0,30}[%a-zµ°]{0,3}")


class Roles(NamedTuple):
    """`content` is one column of pictures or vectors, or the numbers that make up a row. Several labels are one-hot."""

    content: list[Column]
    labels: list[Column]
    name: Column | None
    coordinates: tuple[str, ...]  # the headers of `content`, where nothing else fixes the order of a row


def selected(table: Table, options: Options, option: str) -> list[Column]:
    """The columns that an option names or, failing that, those of the remembered ones that this table has."""
    if option in options.selected:
        return [column for one in options.selected[option] for column in _asked(table, one, option in _SEVERAL)]
    if option in _IMAGES and not _IMAGES.isdisjoint(options.selected):
        return []
    remembered: Any = options.remembered.get(option, [])
    wanted = remembered if isinstance(remembered, list) else [remembered]
    fitting = [one for one in wanted if isinstance(one, str) or not table.columns[-1].header]
    found = [column for one in fitting for column in _matching(table.columns, one)]
    return [column for column in found if option != "label_column" or column.kind in ("number", "text")]


def _asked(table: Table, wanted: Selector, takes_several: bool) -> list[Column]:
    found = _matching(table.columns, wanted)
    if not found and takes_several:
        patterns = [pattern.strip() for pattern in str(wanted).split(",")]
        groups = [[c for c in table.columns if fnmatchcase(c.header or str(c.position), p)] for p in patterns]
        if all(groups):
            return [column for group in groups for column in group]
    if len(found) != 1:
        listed = some(table.columns, 12)
        raise DatasetError(f"{table.path} has no one column {wanted!r}. It has {listed}; positions count from 0.")
    return found


def _matching(columns: Sequence[Column], wanted: Selector) -> list[Column]:
    """Those with that header, with that header in another spelling, or at that position."""
    if exact := [column for column in columns if column.header == wanted]:
        return exact
    if re.fullmatch(r"-?[0-9]{1,9}", str(wanted)):
        position = int(wanted) if int(wanted) >= 0 else columns[-1].position + 1 + int(wanted)
        return [column for column in columns if column.position == position]
    key = Column(0, str(wanted), "text").key
    return [column for column in columns if key and "*" not in str(wanted) and column.key == key]


def picture_column(table: Table, options: Options, are_pictures: Callable[[Sequence[str]], bool]) -> Column | None:
    """The column that names the table's pictures, unless it holds its images itself."""
    if chosen := selected(table, options, "image_column"):
        return None if chosen[0].kind == "encoded" else chosen[0]
    held = [column for column in table.columns if column.kind in ("encoded", "vector", "other")]
    regions = [column for column in held if column.kind != "encoded" and not _REGIONS.isdisjoint(column.words)]
    if regions and not any(c.key == "label" for c in table.columns) and not selected(table, options, "label_column"):
        raise DatasetError(f"In {table.path}, {regions[0]} is for finding objects, and not for classifying.")
    holds = any(column.kind != "other" and column not in regions for column in held)
    if holds or table.series or options.columns or selected(table, options, "vector_column"):
        return None
    spoken_for = selected(table, options, "label_column") + selected(table, options, "attribute_columns")
    free = [column for column in table.columns if column not in spoken_for and not column.says_label]
    if found := [column for column in free if column.kind == "path"]:
        return _only(table, found, "pictures", "--image-column")
    for kind in ("text", "number"):
        could = [column for column in free if column.kind == kind and column.header != ""]
        could = [c for c in could if c.says_identifier or (_differ(c.sample) and (kind == "text" or c.is_whole))]
        if len(free) < _FEWEST_PIXELS and (found := [column for column in could if are_pictures(column.sample)]):
            if len(_measures(free)) > 1:
                raise DatasetError(
                    f"In {table.path}, the images could be the pictures that {found[0]} names, or the numbers in "
                    f"{some(_measures(free))}. Choose with --image-column or --vector-column."
                )
            return _only(table, found, "pictures", "--image-column")
    return None


def assign_roles(table: Table, options: Options, pictures: Column | None, split: Column | None) -> Roles:
    """Follow the options, and then take the one reading that is left. `split` is spoken for."""
    asked = partial(selected, table, options)
    labels, names, vectors = asked("label_column"), asked("name_column"), asked("vector_column")
    content = [pictures] if pictures else asked("image_column") or vectors
    taken = {*labels, *names, *content, *asked("attribute_columns"), *asked("group_column"), split}
    content = content or _held(table, taken)
    taken |= set(content)
    free = [column for column in table.columns if column not in taken and column.header not in _FOLDS]
    numbers = [] if content else [column for column in free if _is_coordinate(column, table.columns)]
    if not (content or numbers):
        raise DatasetError(
            f"{table.path} has no pixels or vectors among {some(table.columns)}, and names no picture that lies near "
            "it. If a column names pictures, give it with --image-column, and their unpacked folder with --root."
        )
    if not labels and not (pictures and options.label_from):
        labels = _labels(table, options, free, content, numbers)
    free = [column for column in free if column not in labels]
    content = [column for column in content or numbers if column not in labels]
    coordinates: tuple[str, ...] = ()
    if not content:
        raise DatasetError(f"{table.path} has labels, but no pixels, vectors or pictures among {some(table.columns)}.")
    if content[0].kind == "number" and not pictures:
        if not (options.columns or options.shape or vectors):
            _check_coordinates(table, free, content, bool(numbers))
        if (numbers or vectors) and all(column.header for column in content):
            content = _in_order(table, content, options.columns) if options.columns else content
            coordinates = tuple(str(column.header) for column in content)
    # Numeric ids start again in every file and look like an index's own, so they are names only if asked for.
    guesses = [c for c in free if c.kind == "path"] + [c for c in free if c.kind == "text" and c.says_identifier]
    name = next(iter(names or ([] if pictures else guesses)), None)
    return Roles(content, labels, None if name is pictures else name, coordinates)


def _held(table: Table, taken: set[Column | None]) -> list[Column]:
    """Pictures outrank the vectors that were made from them."""
    for kind in ("encoded", "vector"):
        if found := [column for column in table.columns if column.kind == kind and column not in taken]:
            return [_only(table, found, "images", "--vector-column")]
    return [column for column in table.series if column not in taken]


def _is_coordinate(column: Column, columns: Sequence[Column]) -> bool:
    lone_y = column.key == "y" and not any(other.key == "x" or other.says_label for other in columns)
    return column.kind == "number" and not (column.is_whole and (column.says_identifier or column.says_label or lone_y))


def _labels(
    table: Table, options: Options, free: list[Column], content: list[Column], numbers: list[Column]
) -> list[Column]:
    """The column headed `label`, or else the only one that could hold labels."""
    for keys in (("label", "finelabel"), ("labels",)):
        if plain := [column for column in free if column.key in keys]:
            return [_only(table, plain, "labels", "--label-column")]
    coordinates = set(numbers)
    could = [column for column in free if (column.kind == "text" or column.is_whole) and column not in coordinates]
    cells = dict(zip(could, table.read(could)[0], strict=True)) if could else {}
    could = [column for column in could if not (column.says_identifier and _differ([*filter(None, cells[column])]))]
    if any(column.says_label for column in could):  # a width beside `class` is no rival, but a product's id is
        could = [column for column in could if column.kind == "text" or column.says_label or column.says_identifier]
    texts = [column for column in could if column.kind == "text"]
    if len(texts) == 1:  # `class_id` beside `class` is the same labels again
        twins = [c for c in could if c.kind == "number" and (c.says_label or c.says_identifier)]
        could = [c for c in could if c not in twins or not one_to_one(cells[c], cells[texts[0]])]
    if len(could) > 1 and options.class_names:
        could = [column for column in could if options.class_names.are_all(cells[column])] or could
    if len(could) > 1 and all(c.header and {*map(str, cells[c])} <= {"0", "1", "0.0", "1.0"} for c in could):
        return could
    if len(could) == 1 and not could[0].says_label and _differ(cells[could[0]]):
        could += [column for column in numbers if column.is_whole and not _differ(column.sample)]
        if len(could) == 1 and len(cells[could[0]]) > 3:
            could = []  # it could as well be names or captions
    if could:
        return [_only(table, could, "labels", "--label-column")]
    row = numbers or (content if (content[0].header or "").isdecimal() else [])
    if len(row) > 2 and (end := _labelled_end(table.read([], row)[1])) is not None:
        return [row[end]]
    raise DatasetError(
        f"Can't tell which column of {table.path} holds the labels, if any does: {some(free or content)}. Give its "
        "header, or 0 for the first or -1 for the last, with --label-column"
        + (", or take them from the pictures' folders with --label-from." if len(content) == 1 else ".")
        + " If a column names pictures, give it with --image-column, and their folder with --root."
        * (len(numbers) == 1)
    )


def _labelled_end(rows: Array) -> int | None:
    """In rows of numbers alone, the one end that could be class numbers: whole, repeating, and on no pixel's scale."""
    count, width = rows.shape
    pixels = width >= _FEWEST_PIXELS
    if pixels and any(channels * isqrt(width // channels) ** 2 == width for channels in (1, 3)):
        return None  # the whole row is a square image
    could = []
    for end, rest in ((0, rows[:, 1:]), (-1, rows[:, :-1])):
        values = np.unique(rows[:, end])
        if 1 < len(values) <= max(2, count // 2) and (values % 1 == 0).all() and values[-1] != rest.max():
            # An image's corner takes a few scattered values, or none but 0.
            gapless = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
            if pixels and (gapless or not rows[:, -1 - end].any()):
                could.append(end)
            elif not pixels:
                could += [end] + [end for other in rest.T if 1 < len(np.unique(other)) <= len(values)]
    return could[0] if len(could) == 1 else None


def _check_coordinates(table: Table, free: list[Column], content: list[Column], are_named: bool) -> None:
    """Every column that could be a coordinate is one, and none that is one could be something else."""
    used, first = set(content), content[0]
    for column in (column for column in free if column not in used and not column.says_label):
        filled = set(column.sample) - MISSING
        quantities = column.kind == "text" and filled and all(map(_QUANTITY.fullmatch, filled))
        varies = _is_coordinate(column, table.columns) and len(set(column.sample)) > 1
        if varies or (quantities and not column.says_identifier):
            raise DatasetError(
                f"In {table.path}, {column} could be a coordinate or a note. Keep it apart with --attribute-columns, "
                "or write plain numbers and list the coordinates with --vector-column."
            )
        ids = column.header is None and len(content) < _FEWEST_PIXELS and _differ(column.sample)
        if (column.says_picture or ids) and column.kind == "text" and are_named and len(_measures(content)) < 2:
            raise DatasetError(
                f"In {table.path}, {column} seems to name pictures, but none lies near. Give their folder with "
                f"--root or, if the images are {some(content)}, list those with --vector-column."
            )
    if not are_named or len(first.sample) < 4 or not all(map(str.isdecimal, first.sample)):
        return
    values = list(map(float, first.sample))
    steps = set(np.diff(values).tolist())
    serial = _differ(values) and (min(steps) > 0 or min(values) >= _SMALLEST_SERIAL)
    if (first.position == 0 and steps == {1}) or (serial and _measures(content)):
        raise DatasetError(
            f"In {table.path}, {first} could number the rows or be a coordinate. "
            "Keep it apart with --name-column, or list the coordinates with --vector-column."
        )


def _in_order(table: Table, content: list[Column], headers: Sequence[str]) -> list[Column]:
    """The columns that the references' coordinates came from. Of several with one header, each in its turn."""
    left: defaultdict[str, list[Column]] = defaultdict(list)
    for column in content:
        left[column.key].append(column)
    ordered = []
    for header in headers:
        if not (alike := left[Column(0, header, "number").key]):
            raise DatasetError(
                f"{table.path} has no column of numbers called {header!r}, as the references do: {some(content)}."
            )
        ordered.append(next((column for column in alike if column.header == header), alike[0]))
        alike.remove(ordered[-1])
    return ordered


def _measures(columns: Sequence[Column]) -> list[Column]:
    return [column for column in columns if column.kind == "number" and not column.is_whole]


def _differ(values: Sequence[object]) -> bool:
    return len(set(values)) == len(values)


def one_to_one(left: Sequence[object], right: Sequence[object]) -> bool:
    """Whether two columns divide the rows alike."""
    return len(set(zip(left, right, strict=True))) == len(set(left)) == len(set(right))


def _only(table: Table, found: list[Column], what: str, option: str) -> Column:
    if len(found) > 1:
        raise DatasetError(f"In {table.path}, the {what} could be any of {some(found, 12)}. Choose one with {option}.")
    return found[0]
