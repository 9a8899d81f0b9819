"""Which of a table's columns hold the labels, the names and the images. What is open to doubt is an error."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets.naming import words
from nearvote.datasets.source import Options

Kind: TypeAlias = Literal["number", "text", "path", "vector", "encoded", "other"]

# Earlier groups outrank later ones.
_LABEL_HEADERS = (
    {"label", "finelabel"},
    {"labels", "class", "classname", "labelname", "category", "target", "digit"},
    {"classid", "labelid", "categoryid"},
)
_NAME_HEADERS = {"name", "id", "file", "filename", "path", "filepath", "image", "imageid", "imagename", "imgid", "uid"}
_COUNTER_HEADERS = {"", "index", "idx", "row", "unnamed0", "indexlevel0"}  # as data frames write their index
_FEWEST_NUMBERED = 8
_DIGITS = re.compile(r"\d+")

_log = logging.getLogger("nearvote")


class Column(NamedTuple):
    """`header` is None in a table without headers."""

    position: int
    header: str | None
    kind: Kind

    def __str__(self) -> str:
        return repr(self.header) if self.header else f"column {self.position}"


class Roles(NamedTuple):
    """`content` is one column of pictures or vectors, or else the columns of numbers that make up a row."""

    label: Column
    name: Column | None
    content: list[Column]
    coordinates: tuple[str, ...] = ()  # the headers of `content`, where nothing else fixes the order of a row


def is_label_header(header: str) -> bool:
    """Whether a header says that its column holds the labels."""
    return any(header_key(header) in group for group in _LABEL_HEADERS)


def assign_roles(
    path: Path,
    columns: Sequence[Column],
    options: Options,
    numbers: Callable[[list[Column]], Array],
    split: Column | None,
) -> Roles:
    """Follow the options, then the headers, then the values, which `numbers` reads. `split` is spoken for."""
    label = _chosen(path, columns, options.label_column)
    name = _chosen(path, columns, options.name_column)
    vector = _chosen(path, columns, options.vector_column)
    series = _series([column for column in columns if column not in (label, name, vector, split)])
    taken = {label, name, vector, split, *series}
    free = [column for column in columns if column not in taken]
    label = label or _label_by_header(path, free)
    ids = [column for column in free if column is not label and header_key(column.header) in _NAME_HEADERS]
    free = [column for column in free if column is not label and not _is_bookkeeping(column)]
    content = [vector] if vector else _content(path, free, series)
    if not (vector or series):
        content = _names_as_paths(content, name or next(iter(ids), None), has_label=bool(label))
    if not content:
        raise DatasetError(f"{path} has no column of pixels, vectors or picture paths among {_list(columns)}.")
    if not label:
        label = _label_by_values(path, free, content, numbers)
        content = [column for column in content if column is not label]
        _log.info("%s: taking the labels from %s.", path.name, label)
    coordinates: tuple[str, ...] = ()
    if not series and all(column.kind == "number" and column.header for column in content):
        content = _in_order(path, content, options.columns) if options.columns else content
        coordinates = tuple(str(column.header) for column in content)
    if not name and content[0].kind != "path":
        # Numeric ids start again in every file and look like an index's own, so they are names only if asked for.
        guesses = [one for one in free if one.kind == "path"] + [one for one in ids if one.kind == "text"]
        name = next(iter(guesses), None)
    used = {column.position for column in (label, name, split, *content) if column}
    if unused := [
        one for one in columns if one.position not in used and header_key(one.header) not in _COUNTER_HEADERS
    ]:
        could_be_values = content[0].kind == "number" and not set(unused) <= set(ids)
        _log.log(logging.WARNING if could_be_values else logging.INFO, "%s: not using %s.", path.name, _list(unused))
    return Roles(label, name if name and name.position != content[0].position else None, content, coordinates)


def _in_order(path: Path, content: list[Column], headers: Sequence[str]) -> list[Column]:
    """The columns that the references' coordinates came from. Of several with one header, each in its turn."""
    left: defaultdict[str | None, list[Column]] = defaultdict(list)
    for column in content:
        left[header_key(column.header)].append(column)
    ordered = []
    for header in headers:
        if not (alike := left[header_key(header)]):
            raise DatasetError(
                f"{path} has no column of numbers called {header!r}, as the references do. It has {_list(content)}."
            )
        ordered.append(next((column for column in alike if column.header == header), alike[0]))
        alike.remove(ordered[-1])
    return ordered


def _is_bookkeeping(column: Column) -> bool:
    """Whether it is an id, a row number or a second form of the label, none of which may become a coordinate."""
    key = header_key(column.header)
    known = key in _NAME_HEADERS or key in _COUNTER_HEADERS or is_label_header(column.header or "")
    return known and column.kind in ("number", "text")


def _names_as_paths(content: list[Column], name: Column | None, has_label: bool) -> list[Column]:
    """The names are the pictures' paths if they look so, or if the table has nothing but them and its labels."""
    only_numbers = all(column.kind == "number" for column in content)
    if name and only_numbers and (name.kind == "path" or len(content) <= (0 if has_label else 1)):
        return [name._replace(kind="path")]
    return content


def header_key(header: str | None) -> str | None:
    """What headers are compared by: their words, run together."""
    return None if header is None else "".join(words(header))


def _list(columns: Sequence[Column]) -> str:
    shown = [*columns[:5], "...", *columns[-2:]] if len(columns) > 8 else columns
    return ", ".join(map(str, shown))


def _chosen(path: Path, columns: Sequence[Column], wanted: str | int | None) -> Column | None:
    """The column with that header, with that header in another spelling, or at that position."""
    if wanted is None:
        return None
    if isinstance(wanted, str):
        found = [column for column in columns if column.header == wanted]
        if not found and not re.fullmatch(r"-?[0-9]+", wanted):
            found = [column for column in columns if header_key(column.header) == header_key(wanted)]
        if len(found) == 1:
            return found[0]
    if re.fullmatch(r"-?[0-9]+", str(wanted)):
        position = int(wanted) if int(wanted) >= 0 else max(column.position for column in columns) + 1 + int(wanted)
        for column in columns:
            if column.position == position:
                return column
    raise DatasetError(f"{path} has no one column {wanted!r}. It has {_list(columns)}; positions count from 0.")


def _series(columns: Sequence[Column]) -> list[Column]:
    """The columns whose headers differ only in their numbers, such as pixel0 to pixel783, in that order."""
    patterns = [_DIGITS.sub("#", column.header.casefold()) if column.header else "" for column in columns]
    for pattern, count in Counter(pattern for pattern in patterns if "#" in pattern).most_common(1):
        if count >= _FEWEST_NUMBERED and count >= 0.75 * sum(column.kind == "number" for column in columns):
            series = [column for column, own in zip(columns, patterns, strict=True) if own == pattern]
            if any(column.kind == "number" for column in series):
                return sorted(series, key=lambda column: [*map(int, _DIGITS.findall(column.header or ""))])
    return []


def _label_by_header(path: Path, columns: Sequence[Column]) -> Column | None:
    keys = [header_key(column.header) for column in columns]
    for group in (*_LABEL_HEADERS, set() if "x" in keys else {"y"}):
        if found := [column for column, key in zip(columns, keys, strict=True) if key in group]:
            return _only(path, found, "labels", "--label-column")
    return None


def _content(path: Path, columns: Sequence[Column], series: list[Column]) -> list[Column]:
    """Pictures outrank vectors made from them, and a few numbers beside a path only describe its picture."""
    for kind in ("encoded", "vector", "series", "path"):
        if kind == "series" and series:
            return series
        if found := [column for column in columns if column.kind == kind]:
            return [_only(path, found, "images", "--vector-column")]
    return [column for column in columns if column.kind == "number"]


def _label_by_values(
    path: Path, free: Sequence[Column], content: list[Column], numbers: Callable[[list[Column]], Array]
) -> Column:
    """The one column of text, else the one number left over, else the end of the row that is unlike its neighbour."""
    used = set(content)
    for kind in ("text", "number"):
        if found := [column for column in free if column.kind == kind and column not in used]:
            return _only(path, found, "labels", "--label-column")
    # Headers such as pixel0 say that a column is no label. Those that only count, such as 0, say nothing.
    if len(content) > 2 and (content[0] in free or _DIGITS.fullmatch(content[0].header or "")):
        ends = [content[0], content[1], content[-1], content[-2]]
        distinct = list(dict.fromkeys(ends))
        values = dict(zip(distinct, numbers(distinct).T, strict=True))
        first, last = (_strangeness(values[end], values[inner]) for end, inner in (ends[:2], ends[2:]))
        best = ends[0] if first > last else ends[2]
        repeats = len(np.unique(values[best])) < len(values[best])
        if repeats and max(first, last) >= max(0.4, 2 * min(first, last)):
            return best
    raise DatasetError(
        f"Can't tell which column of {path} holds the labels, if any does: {_list([*free] or content)}. "
        "Give its header, or 0 for the first or -1 for the last, with --label-column."
    )


def _strangeness(end: Array, neighbour: Array) -> float:
    """From 0 to 1, the Kolmogorov-Smirnov distance between two columns. Fractions are no labels, and get 0."""
    if (end != np.round(end)).any():
        return 0.0
    points = np.union1d(end, neighbour)
    below = [np.searchsorted(np.sort(column), points, "right") for column in (end, neighbour)]
    return float(np.abs(below[0] - below[1]).max() / len(end))


def _only(path: Path, found: list[Column], what: str, option: str) -> Column:
    if len(found) > 1:
        raise DatasetError(f"In {path}, the {what} could be any of {_list(found)}. Choose one with {option}.")
    return found[0]
