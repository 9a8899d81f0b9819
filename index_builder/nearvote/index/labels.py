"""Users' labels and names, checked and brought to one form each."""

from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

import numpy as np

from nearvote.contract import Array, InvalidInputError, LimitError, is_text, text_array

MAX_LABEL_LENGTH = 1_000
MAX_NAME_LENGTH = 4_096


def as_labels(labels: Any, count: int) -> Array:
    """One label for each of `count` images: int64, or strings as `text_array` holds them."""
    values = _column(labels, count, "labels")
    if values.dtype.kind in "OST":
        values = _unmixed(values.tolist())
    if values.dtype.kind == "U":
        _check_length(int(np.strings.str_len(values).max(initial=0)), MAX_LABEL_LENGTH, "label")
    if is_text(values):
        return values
    if values.dtype.kind not in "biuf":
        raise InvalidInputError(f"Labels must be integers or strings, not values of type {values.dtype}.")
    with np.errstate(invalid="ignore"):
        whole = values.astype(np.int64)
    if (wrong := np.flatnonzero(whole != values)).size:
        raise InvalidInputError.at(
            wrong[0], f"Labels must be 64-bit integers or strings; {{rows}} has {values[wrong[0]]}."
        )
    return whole


def classes_of(labels: Array) -> tuple[Array, Array]:
    """The distinct labels, sorted, and each label's position among them."""
    if not is_text(labels):
        classes, positions = np.unique(labels, return_inverse=True)
        return classes, positions.astype(np.int32)
    texts = labels.tolist()
    places = {text: place for place, text in enumerate(sorted(set(texts)))}
    return text_array(list(places)), np.fromiter(map(places.__getitem__, texts), np.int32, len(texts))


def as_names(names: Any, count: int) -> Array:
    """One name for each of `count` images: an object array of strings, in which "" stands for no name."""
    texts = [as_name(name) for name in _column(names, count, "names").tolist()]
    _check_length(max(map(len, texts), default=0), MAX_NAME_LENGTH, "name")
    return np.array(texts, object)


def as_name(name: object) -> str:
    """The text that a name is kept as. A user's numeric id becomes its digits."""
    if isinstance(name, str):
        return _text(name)
    if isinstance(name, PathLike):
        return _text(fspath(name))
    if isinstance(name, Integral):
        return str(name)
    raise InvalidInputError(f"Names must be strings, paths or integers, not {name!r:.60}.")


def check_same_type(labels: Array, classes: Array) -> None:
    """Refuse string labels for an index of integer labels, and the reverse."""
    ours, theirs = ("strings" if is_text(array) else "integers" for array in (classes, labels))
    if len(labels) and ours != theirs:
        raise InvalidInputError(
            f"The index's labels are {ours}, like {classes.item(0)!r}; these are {theirs}, like {labels.item(0)!r}."
        )


def _column(values: Any, count: int, what: str) -> Array:
    # A list goes through objects, since numpy would turn [1, "a"] into strings without a word.
    array = np.asarray(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim == 0 or array.shape[1:] == (1,):
        array = array.reshape(-1)
    if array.shape != (count,):
        got = f"{len(array):,} {what}" if array.ndim == 1 else f"{what} of shape {array.shape}"
        raise InvalidInputError(f"There are {count:,} images and {got}. Give one for each image.")
    return array


def _unmixed(labels: list[Any]) -> Array:
    types = set(map(type, labels))
    if all(issubclass(kind, Real | np.bool_) for kind in types):
        numbers = np.array(labels)
        if numbers.dtype.kind == "O":
            raise InvalidInputError("Labels must be 64-bit integers or strings; some of these are larger.")
        return numbers
    if all(issubclass(kind, str | bytes) for kind in types):
        texts = {label: _text(label) for label in set(labels)}
        _check_length(max(map(len, texts.values())), MAX_LABEL_LENGTH, "label")
        return text_array([texts[label] for label in labels])
    if all(hasattr(kind, "__array__") and hasattr(kind, "item") for kind in types):  # a list of torch's scalars
        return _unmixed([label.item() for label in labels])
    row = next((row for row, label in enumerate(labels) if type(label) is not type(labels[0])), 0)
    raise InvalidInputError.at(row, f"Labels must be all integers or all strings; {{rows}} has {labels[row]!r:.60}.")


def _text(value: str | bytes) -> str:
    # File names that are not UTF-8 arrive with lone surrogates, which neither a file nor the wire could carry.
    encoded = value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
    if b"\0" in encoded:
        raise InvalidInputError(f"Labels and names can't hold the NUL character, as {value!r:.60} does.")
    return encoded.decode(errors="backslashreplace")


def _check_length(longest: int, limit: int, what: str) -> None:
    if longest > limit:
        raise LimitError(f"A {what} has {longest:,} characters, and the limit is {limit:,}.")
