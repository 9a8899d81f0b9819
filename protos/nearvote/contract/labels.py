"""Users' labels, names, attributes and references, checked and brought to one form each."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any

import numpy as np

from nearvote.contract.errors import InvalidInputError, LimitError
from nearvote.contract.results import Array
from nearvote.contract.texts import is_text, text_array

MAX_LABEL_LENGTH = 1_000
MAX_NAME_LENGTH = 4_096  # also of an attribute's value
MAX_ATTRIBUTES = 256
MAX_KEY_LENGTH = 200  # of an attribute's name, or a request id


def described(dataset: Any, labels: Any, names: Any = None, attributes: Any = None) -> tuple[Any, Any, Any]:
    """The labels, names and attributes that were given, or else the data set's."""
    if dataset is None:
        if labels is None:
            raise InvalidInputError(
                "The images have no labels. Give one for each, or pass the data set that `load` gave."
            )
        return labels, names, attributes
    if attributes is None or isinstance(attributes, Mapping):
        attributes = {**dataset.attributes, **(attributes or {})}
    return dataset.labels if labels is None else labels, dataset.names if names is None else names, attributes


def as_labels(labels: Any, count: int, of: str = "images") -> Array:
    """A label for each of `count` images, from one each or one for all: int64, or a `text_array`."""
    values = _column(labels, count, "labels", of, may_repeat=True)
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


def as_names(names: Any, count: int) -> list[str]:
    """One name for each of `count` images: strings, of which "" stands for no name."""
    texts = [as_name(name) for name in _column(names, count, "names").tolist()]
    _check_length(max(map(len, texts), default=0), MAX_NAME_LENGTH, "name")
    return texts


def as_name(name: object) -> str:
    """The text that a name is kept as. A user's numeric id becomes its digits."""
    if isinstance(name, str):
        return _text(name)
    if isinstance(name, PathLike):
        return _text(fspath(name))
    if isinstance(name, Integral):
        return str(name)
    raise InvalidInputError(f"Names must be strings, paths or integers, not {name!r:.60}.")


def as_attributes(attributes: Any, count: int) -> dict[str, list[int | str | None]]:
    """Each attribute's value for each of `count` images, from one for each or one for all. None is absent."""
    if attributes is None:
        return {}
    if not hasattr(attributes, "items"):
        raise InvalidInputError(
            f"attributes maps names to values, such as {{'store': stores}}, not {attributes!r:.60}."
        )
    checked: dict[str, list[int | str | None]] = {}
    for name, given in attributes.items():
        if not isinstance(name, str) or not 0 < len(name) <= MAX_KEY_LENGTH:
            raise InvalidInputError(f"An attribute's name has 1 to {MAX_KEY_LENGTH} characters, unlike {name!r:.60}.")
        if len(checked) == MAX_ATTRIBUTES:
            raise LimitError(f"An index has {MAX_ATTRIBUTES} attributes at most.")
        values = _column(given, count, f"values of {name!r}", may_repeat=True).tolist()
        checked[_text(name)] = [_attribute(name, row, value) for row, value in enumerate(values)]
    return checked


def as_references(references: Any) -> list[int | str]:
    """One or several ids (integers) and names (strings or paths), as a list."""
    if hasattr(references, "tolist"):
        references = references.ravel().tolist() if isinstance(references, np.ndarray) else references.tolist()
    if isinstance(references, str | bytes) or not isinstance(references, Iterable):
        references = [references]
    listed = list(references)
    if any(isinstance(reference, bool | np.bool_) for reference in listed):
        raise InvalidInputError("Give ids or names, not a mask. `index.ids[mask]` turns one into ids.")
    return [int(one) if isinstance(one, int | np.integer) else as_name(one) for one in listed]


def as_renaming(mapping: Any) -> dict[int | str, int | str]:
    """The new label of each of some classes."""
    if not isinstance(mapping, Mapping):
        raise InvalidInputError(f"rename maps labels to new ones, such as {{'cta': 'cat'}}, not {mapping!r:.60}.")
    old, new = (as_labels(list(labels), len(mapping)).tolist() for labels in (mapping, mapping.values()))
    return dict(zip(old, new, strict=True))


def as_request_id(request_id: Any) -> str | None:
    """What a caller knows one change by."""
    if request_id is not None and not (isinstance(request_id, str) and 0 < len(request_id) <= MAX_KEY_LENGTH):
        raise InvalidInputError(f"A request id is text of 1 to {MAX_KEY_LENGTH} characters, not {request_id!r:.60}.")
    return request_id and _text(request_id)


def check_same_type(labels: Array, classes: Array) -> None:
    """Refuse string labels for an index of integer labels, and the reverse."""
    ours, theirs = ("strings" if is_text(array) else "integers" for array in (classes, labels))
    if len(labels) and len(classes) and ours != theirs:
        raise InvalidInputError(
            f"The index's labels are {ours}, like {classes.item(0)!r}; these are {theirs}, like {labels.item(0)!r}."
        )


def _column(values: Any, count: int, what: str, of: str = "images", *, may_repeat: bool = False) -> Array:
    # A list goes through objects, since numpy would turn [1, "a"] into strings without a word.
    array = np.asarray(values, object) if isinstance(values, list | tuple) else np.asarray(values)
    if array.ndim == 0 and may_repeat:
        return np.full(count, values, object) if isinstance(values, str) else array.repeat(count)
    if array.ndim == 0 or array.shape[1:] == (1,):
        array = array.reshape(-1)
    if array.shape != (count,):
        got = f"{len(array):,} {what}" if array.ndim == 1 else f"{what} of shape {array.shape}"
        raise InvalidInputError(f"There are {count:,} {of} and {got}. Give one for each.")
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


def _attribute(name: str, row: int, value: Any) -> int | str | None:
    if isinstance(value, str):
        _check_length(len(value), MAX_NAME_LENGTH, "value of an attribute")
        return _text(value)
    if value is None or type(value).__name__ == "NAType" or value != value:  # as data frames mark a gap
        return None
    if isinstance(value, Real | np.bool_) and -(2**63) <= value < 2**63 and int(value) == value:  # type: ignore[arg-type, operator]
        return int(value)  # type: ignore[arg-type]
    raise InvalidInputError.at(
        row, f"Attributes are 64-bit integers or strings; {{rows}} has {value!r:.60} for {name!r}."
    )


def _text(value: str | bytes) -> str:
    if type(value) is str and value.isascii() and "\0" not in value:
        return value
    # File names that are not UTF-8 arrive with lone surrogates, which neither a file nor the wire could carry.
    encoded = value if isinstance(value, bytes) else value.encode(errors="backslashreplace")
    if b"\0" in encoded:
        raise InvalidInputError(f"Labels and names can't hold the NUL character, as {value!r:.60} does.")
    return encoded.decode(errors="backslashreplace")


def _check_length(longest: int, limit: int, what: str) -> None:
    if longest > limit:
        raise LimitError(f"A {what} has {longest:,} characters, and the limit is {limit:,}.")
