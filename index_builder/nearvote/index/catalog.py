"""What a build knows of its references beside their images."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nearvote.contract import Array
from nearvote.contract.labels import as_attributes, as_labels, as_names, classes_of
from nearvote.store import NAMES


class Catalog(NamedTuple):
    """Each array has a row for each reference."""

    classes: Array  # sorted
    positions: Array  # of each label among them
    fields: Mapping[str, list[Any]]  # the names and the attributes, with None where one is absent
    ids: Array  # ascending
    next_id: int

    @classmethod
    def create(cls, labels: Any, names: Any, count: int, attributes: Any = None) -> Self:
        """Check what a caller gave for `count` references, which take the first ids."""
        return cls(*classes_of(as_labels(labels, count)), fields_of(names, attributes, count), np.arange(count), count)


def fields_of(names: Any, attributes: Any, count: int) -> dict[str, list[Any]]:
    """A caller's names and attributes, checked, as the store takes them."""
    named = {} if names is None else {NAMES: [name or None for name in as_names(names, count)]}
    return named | as_attributes(attributes, count)
