"""One reader a file. Each has a `find`, which looks at a listing's names and returns the data sets that it can read."""

from collections.abc import Callable, Iterable

from nearvote.datasets.readers import cifar, idx, npz
from nearvote.datasets.source import Listing, Source

READERS: tuple[Callable[[Listing], Iterable[Source]], ...] = (idx.find, cifar.find, npz.find)
