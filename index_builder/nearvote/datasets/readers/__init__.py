"""One reader a file. Each `find` looks at a listing and yields the data sets that it can read there.

Class folders have no `find`, because only `discovery` can tell them from folders of splits or of data sets.
"""

from collections.abc import Callable, Iterable

from nearvote.datasets.readers import cifar, delimited, idx, npy, npz, parquet
from nearvote.datasets.source import Listing, Source

READERS: tuple[Callable[[Listing], Iterable[Source]], ...] = (
    idx.find,
    cifar.find,
    npz.find,
    npy.find,
    delimited.find,
    parquet.find,
)
