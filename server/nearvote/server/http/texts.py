"""Labels and attributes that arrive as text, in a query string or a form, and may stand for integers."""

import re
from typing import Any

from nearvote.contract import LIMITS, Array, InvalidInputError, LimitError, is_text

_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,19}\s*")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # whose text comes back the same


def typed_labels(texts: list[str], classes: Array) -> list[Any]:
    """Labels of the type that the index has. Only integers may be listed with commas, since a string may hold one."""
    if is_text(classes) or not len(classes):
        return texts
    if sum(text.count(",") for text in texts) > LIMITS.queries:
        raise LimitError(f"A list of labels may have {LIMITS.queries:,} at most.")
    numbers = [number for text in texts for number in text.split(",")]
    for number in numbers:
        if not _INTEGER.fullmatch(number):
            raise InvalidInputError(f"The index's labels are integers, like {classes.item(0)}, and not {number!r:.60}.")
    return list(map(int, numbers))


def grouped(pairs: list[str]) -> dict[str, list[str]]:
    """The values of each name, from texts of the form NAME=VALUE. A filter takes 7 and "7" for one value."""
    groups: dict[str, list[str]] = {}
    for pair in pairs:
        name, _, value = pair.partition("=")
        groups.setdefault(name, []).append(value)
    return groups


def typed_attributes(pairs: list[str]) -> dict[str, Any]:
    """Each attribute's one value, or its value for each image. An empty one is absent, and 007 stays text."""
    attributes = {}
    for name, texts in grouped(pairs).items():
        convert = int if all(_PLAIN_INTEGER.fullmatch(text) for text in texts if text) else str
        values = [convert(text) if text else None for text in texts]
        attributes[name] = values if len(values) > 1 else values[0]
    return attributes
