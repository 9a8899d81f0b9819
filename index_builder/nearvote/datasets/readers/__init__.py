"""One reader a file. Each `find` here looks at a listing and yields the data sets of arrays that it can read there.

Class folders and tables are not among them, because `discovery` must weigh those against each other.
"""

from collections.abc import Callable, Iterable

from nearvote.datasets.readers import cifar, idx, npy, npz
from nearvote.datasets.source import Listing, Source

READERS: tuple[Callable[[Listing], Iterable[Source]], ...] = (idx.find, cifar.find, npz.find, npy.find)
