"""Labels are integers or strings. Here are the rules for which, and for what a limit keeps of each class."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from nearvote.contract import Array, DatasetError, LimitError, is_text, text_array
from nearvote.contract.labels import MAX_LABEL_LENGTH

_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_TOTALS = {"total", "totals", "sum", "grand total", "average", "mean"}
_WHOLE_FLOAT = re.compile(r"\d+\.0+(e\+\d+)?")

_log = logging.getLogger("nearvote")


def from_text(texts: Array, keep_text: bool = False) -> Array:
    """Integers if every label is written just as Python writes that integer; else text. `007` stays text."""
    listed = texts.tolist()
    distinct = set(listed)
    if not keep_text and all(map(_INTEGER.fullmatch, distinct)):
        return np.fromiter(map({text: int(text) for text in distinct}.__getitem__, listed), np.int64, len(listed))
    # macOS spells an accent in a folder's name as two characters, and other systems as one.
    if all(unicodedata.is_normalized("NFC", text) for text in distinct):
        return texts
    return text_array([unicodedata.normalize("NFC", text) for text in listed])


def named(positions: Array, classes: Sequence[str] | Array, where: object) -> Array:
    """The labels of a source that stores class names apart, and positions in that list."""
    if (wrong := np.flatnonzero((positions < 0) | (positions >= len(classes)))).size:
        raise DatasetError(
            f"{where} names {len(classes):,} classes, but row {wrong[0]} has the label {positions[wrong[0]]}."
            + (" Publishers write that in a split whose labels they withhold." if positions[wrong[0]] == -1 else "")
        )
    return (classes if isinstance(classes, np.ndarray) else text_array(classes)).take(positions)


def from_array(labels: Array) -> Array:
    """Stored labels as int64 or str, of shape (n,). A column (n, 1) and one-hot rows are taken too."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and labels.dtype.kind in "biuf" and _one_hot(labels):
        labels = labels.argmax(axis=1)
    if labels.ndim != 1:
        raise DatasetError(f"Expected one label for each image, but the labels have the shape {labels.shape}.")
    if is_text(labels):
        return labels
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8")
    if labels.dtype.kind not in "biuf":
        raise DatasetError(f"Labels are integers or strings, not {labels.dtype}.")
    if np.can_cast(labels.dtype, np.int64):
        return labels.astype(np.int64)
    with np.errstate(invalid="ignore"):
        whole = labels.astype(np.int64)
    if (wrong := np.flatnonzero(whole != labels)).size:
        raise DatasetError(f"Labels are integers or strings, but row {wrong[0]} has {labels[wrong[0]]}.")
    return whole


def _one_hot(labels: Array) -> bool:
    return bool((labels == 1).any(axis=1).all()) and np.count_nonzero(labels) == len(labels)


def limited(labels: Array, limit: int | None) -> Array:
    """The rows that a limit keeps: the first ones or, if they are sorted by class, each class's share."""
    count = len(labels)
    if limit is None or limit >= count:
        return np.arange(count)
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    changes = np.count_nonzero(classes[1:] != classes[:-1])
    changes_if_shuffled = count - np.square(sizes).sum() / count
    # The second test catches sorted parts laid end to end, and a sorted set with a few rows appended.
    if changes >= len(sizes) and changes > changes_if_shuffled / 2:
        return np.arange(limit)
    place = np.empty(count)  # how far into its class each row comes, from 0 to 1
    place[np.argsort(classes, kind="stable")] = np.arange(count) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return np.sort(np.argsort(place / sizes[classes], kind="stable")[:limit])


def of_folder(folders: Sequence[str], label_from: str | None) -> str:
    """The label of a picture that lies in these nested folders."""
    return "/".join(folders if label_from == "path" else folders[-1:] if label_from == "leaf" else folders[:1])


def attribute(cells: Sequence[object]) -> Array:
    """A table's column as integers if it holds nothing else, and otherwise as text. A blank cell is None."""
    # Data frames make floats of a column of integers that has gaps. True is 1, as it is in a filter.
    texts = [str(int(cell) if isinstance(cell, float | bool) and float(cell).is_integer() else cell) for cell in cells]
    values = from_text(text_array([text for text in texts if text]))
    if len(values) == len(texts):
        return values
    found = np.full(len(texts), None, object)
    found[np.array(list(map(bool, texts)))] = values.tolist()
    return found


def check_lengths(labels: Iterable[str], where: object) -> None:
    """Refuse a label past the limit."""
    if len(longest := max(labels, key=len, default="")) > MAX_LABEL_LENGTH:
        raise LimitError(
            f"{where} has a label of {len(longest):,} characters, {longest[:40]!r}... "
            f"The limit is {MAX_LABEL_LENGTH:,}."
        )


def check_typed(path: Path, labels: Sequence[str]) -> None:
    """Catch the slips that a spreadsheet invites, each of which would make a class of its own."""
    counts, last = Counter(labels), labels[-1]
    check_lengths(counts, path)
    if last.casefold().rstrip(":") in _TOTALS and counts[last] == 1:
        raise DatasetError(f"The last row of {path} is labelled {last!r}, like a summary and not an image. Remove it.")
    spellings: dict[str, str] = {}
    for label in counts:
        other = spellings.setdefault(
            unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 2 else label, label
        )
        if other != label:
            _log.warning("%s: %r and %r count as two classes.", path.name, other, label)
            break
    odd = [label for label in counts if not label.isdecimal()]
    rare = sum(map(counts.__getitem__, odd)) < len(labels) / len(counts) / 2
    if odd and (rare or all(map(_WHOLE_FLOAT.fullmatch, odd))):
        _log.warning("%s: the labels count as text, not as numbers, because of %r.", path.name, odd[0])
