"""Arrays of labels that are text."""

from collections.abc import Sequence

import numpy as np

from nearvote.contract.results import Array

_MOST_PADDED = 100  # characters


def text_array(texts: Sequence[str]) -> Array:
    """NumPy strings or, if one is long, an array of objects: NumPy would pad every string to that one's length."""
    return np.array(texts, object if max(map(len, texts), default=0) > _MOST_PADDED else np.str_)


def is_text(labels: Array) -> bool:
    """Whether labels are strings, in either form, and not integers."""
    return labels.dtype.kind in "UO"
