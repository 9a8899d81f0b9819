"""Which of several named arrays are images and which are their labels: for `.npz` members and `.npy` files alike."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from nearvote.datasets.source import name_and_split

_ROLES = {
    **dict.fromkeys(("x", "images", "image", "imgs", "data", "embeddings", "features", "vectors"), "images"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
    **dict.fromkeys(("names", "ids"), "names"),
}


class Pair(NamedTuple):
    """The names of one split's arrays."""

    images: str
    labels: str
    names: str | None


def pair_up(names: Iterable[str]) -> list[dict[str, Pair]]:
    """The data sets among these names, each by split. `x_train` goes with `y_train`, `a_images` with `a_labels`."""
    roles: defaultdict[tuple[tuple[str, ...], str], defaultdict[str, list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for name in names:
        parts, split = name_and_split(name)
        if known := [part for part in parts if part in _ROLES]:
            rest = tuple(part for part in parts if part not in _ROLES)
            roles[rest, split or "train"][_ROLES[known[-1]]].append(name)
    sets: defaultdict[object, dict[str, Pair]] = defaultdict(dict)
    for (rest, split), found in roles.items():
        for rival, (images, labels) in enumerate((x, y) for x in found["images"] for y in found["labels"]):
            sets[rest, rival][split] = Pair(images, labels, min(found["names"], default=None))
    return list(sets.values())
