"""A pair of `.npy` files, such as `images.npy` and `labels.npy`, or `x_train.npy` and `y_train.npy`."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from nearvote.contract import Array, DatasetError
from nearvote.datasets.arrays import mapped
from nearvote.datasets.files import file_names
from nearvote.datasets.naming import foremost
from nearvote.datasets.pairs import Pair, open_pair, pair_up, read_header
from nearvote.datasets.source import Listing, Options, Source, Split, reading


def find(listing: Listing) -> Iterator[Source]:
    """In a folder, every pair. For one file, the pair that it belongs to."""
    names = _arrays([file.name for file in listing.files])
    if names and listing.files == [listing.path]:
        folder = listing.path.parent
        every = (pair for pairs in pair_up(_arrays(file_names(folder))) for pair in pairs.values())
        own = [pair for pair in every if listing.path.name in (pair.images, pair.labels)]
        if not own:
            raise DatasetError(
                f"{listing.path} has no partner beside it. "
                "Name the two files like images.npy and labels.npy, or x_train.npy and y_train.npy."
            )
        sets = [{"train": pair} for pair in own]
    else:
        folder, sets = listing.path, pair_up(names)
    for pairs in sets:
        first = foremost({split: folder / pair.images for split, pair in pairs.items()})
        yield Source(first, {split: partial(_open, folder, pair) for split, pair in pairs.items()})


def _arrays(names: list[str]) -> list[str]:
    return [name for name in names if name.lower().endswith(".npy")]


def _open(folder: Path, pair: Pair, _: Options) -> Split:
    return open_pair(pair, lambda name: _map(folder / name))


def _map(path: Path) -> Array:
    with reading(path), path.open("rb") as file:
        header = read_header(file, path)
        return header.arrange(mapped(path, file.tell(), header.dtype, math.prod(header.shape)))
