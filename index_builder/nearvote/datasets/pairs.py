"""NumPy arrays that go together by name, whether as `.npy` files or as the members of an `.npz`."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from nearvote.contract import Array, DatasetError
from nearvote.datasets import labels as label_rules
from nearvote.datasets.arrays import take
from nearvote.datasets.naming import name_and_split
from nearvote.datasets.source import Split

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "embeddings", "features", "vectors"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
    **dict.fromkeys(("names", "filenames", "paths"), "names"),
}
_CLASS_LISTS = {("classes",), ("class", "names"), ("label", "names"), ("target", "names")}


class Pair(NamedTuple):
    """The names of one split's arrays."""

    images: str
    labels: str
    names: str | None
    classes: str | None


class Header(NamedTuple):
    """What the start of an `.npy` file says of the values that follow it."""

    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype[np.generic]

    def arrange(self, values: Array) -> Array:
        """View the flat values in their shape."""
        return values.reshape(self.shape, order="F" if self.fortran_order else "C")


def pair_up(arrays: Iterable[str]) -> list[dict[str, Pair]]:
    """The data sets among these names, each by split. `x_train` goes with `y_train`, `a_images` with `a_labels`."""
    roles: defaultdict[tuple[tuple[str, ...], str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    classes = None
    for name in arrays:
        parts, split = name_and_split(name)
        parts = tuple(part for part in parts if part != "npy")
        if parts in _CLASS_LISTS:
            classes = name
        elif known := [part for part in parts if part in _ROLES]:
            rest = tuple(part for part in parts if part not in _ROLES)
            roles[rest, split or "train"][_ROLES[known[-1]]].append(name)
    sets: defaultdict[object, dict[str, Pair]] = defaultdict(dict)
    for (rest, split), found in roles.items():
        for rival, (images, labels) in enumerate((x, y) for x in found["images"] for y in found["labels"]):
            sets[rest, rival][split] = Pair(images, labels, min(found["names"], default=None), classes)
    return list(sets.values())


def open_pair(pair: Pair, read: Callable[[str], Array]) -> Split:
    """The split that a pair holds, given a way to read an array by its name."""
    images, labels = read(pair.images), label_rules.from_array(read(pair.labels))
    names = read(pair.names).astype(str) if pair.names else None
    for name, array in ((pair.images, images), (pair.names, names)):
        if array is not None and array.shape[:1] != labels.shape:
            raise DatasetError(f"{name} has the shape {array.shape}, but {pair.labels} has {len(labels):,} labels.")
    if pair.classes and labels.dtype.kind == "i" and (classes := read(pair.classes)).dtype.kind in "SU":
        labels = label_rules.named(labels, label_rules.from_array(classes), pair.classes)
    return Split(labels, partial(take, images), names)


def read_header(file: IO[bytes], name: object) -> Header:
    """Read an `.npy` header, and leave the file at the first value."""
    old = np.lib.format.read_magic(file) == (1, 0)
    header = Header(*(np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file))
    if header.dtype.hasobject:
        raise DatasetError(
            f"{name} holds pickled Python objects, which are never loaded. "
            "Save labels with .astype(str), and images of one size with np.stack."
        )
    return header
