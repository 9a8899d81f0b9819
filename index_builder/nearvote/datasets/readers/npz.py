"""A NumPy archive with `x_train`, `y_train`, `x_test` and `y_test`, or with `images` and `labels`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from nearvote.contract import DatasetError
from nearvote.datasets.pairs import Pair, pair_up
from nearvote.datasets.source import Listing, Options, Source, Split, take


def find(listing: Listing) -> Iterator[Source]:
    for file in listing.files:
        if file.suffix.lower() == ".npz":
            with np.load(file) as archive:
                sets = pair_up(archive.files)
            if len(sets) != 1:
                raise DatasetError(f"{file} holds {archive.files}. Expected images and labels.")
            yield Source(file, {split: partial(_open, file, pair) for split, pair in sets[0].items()})


def _open(file: Path, pair: Pair, _: Options) -> Split:
    with np.load(file) as archive:
        return Split(archive[pair.labels], partial(take, archive[pair.images]))
