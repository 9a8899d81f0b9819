"""Pictures of an index's references: its own pixels where it has them at hand, and else the training data's."""

import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nearvote.contract import Array, Classifier, NearvoteError
from nearvote.datasets import load
from nearvote.evaluation.answers import at_zero
from nearvote.images import Recipe, channels_last, decode
from nearvote.index import Index

_log = logging.getLogger("nearvote")

_MEAN_SAMPLE = 1_000
_COPIES_SEARCHED = 16


class Tile(NamedTuple):
    """One image on a page."""

    picture: str | None  # a data address
    label: object
    detail: str
    name: str | None = None


class Card(NamedTuple):
    """An image, and the references that say something about it."""

    heading: str
    detail: str
    subject: Tile
    others: list[Tile]


class Gallery:
    """`data` is the source that the index was built from, if that is known, and `reading` is for `load`."""

    def __init__(self, classifier: Classifier, data: str | os.PathLike[str] | None, reading: Mapping[str, Any]) -> None:
        self._classifier, self._data, self._reading = classifier, data, reading
        self._info = classifier.info()
        self.holds_images = len(self._info.shape) > 1
        self._index = classifier if isinstance(classifier, Index) and self._info.features == "pixels" else None

    def references(self, names: Mapping[int, str | None]) -> dict[int, Array]:
        """The images of these references, given as id and name. Those that can't be found are left out."""
        if not names or not self.holds_images:
            return {}
        if self._index:
            return dict(zip(names, np.asarray(self._index.images_of(list(names))), strict=True))
        if self._data is None:
            _log.warning("The report lacks the references' pictures. Give the data that holds them with --data.")
            return {}
        found: dict[int, Array] = {}
        try:
            for candidates in self._candidates(self._data, names):
                found |= self._confirmed({key: image for key, image in candidates.items() if key not in found})
                if len(found) == len(names):
                    break
        except NearvoteError as error:
            _log.warning("The report lacks pictures of some references: %s", error)
        return found

    def sample(self) -> Array | None:
        """Enough training images for their mean."""
        if not self.holds_images:
            return None
        if self._index:
            ids = self._index.ids
            return self._index.images_of(ids[:: -(-len(ids) // _MEAN_SAMPLE)])
        try:
            data = self._data and load(self._data, like=self._info, limit=_MEAN_SAMPLE, **self._reading)
        except NearvoteError:
            return None  # the source has only a test split, say
        return self.upright(data.images) if data else None

    def upright(self, images: Array) -> Array:
        """A batch in any layout that the index takes, as it is shown."""
        return images.reshape(-1, *self._info.shape) if images.ndim == 2 else channels_last(images)

    def _candidates(self, data: str | os.PathLike[str], names: Mapping[int, str | None]) -> Iterator[dict[int, Array]]:
        """Guesses at the references' images, the cheapest first."""
        files = {key: file for key, name in names.items() if name and (file := _file_below(data, name))}
        if files and (recipe := Recipe.of(self._info.shape)):
            yield dict(zip(files, decode(list(files.values()), recipe), strict=True))
        for limit in (self._info.count, None):  # a limit may have picked other rows than the first
            train = load(data, like=self._info, limit=limit, **self._reading)
            by_name = {} if train.names is None else {name: row for row, name in enumerate(train.names.tolist())}
            if rows := {key: row for key, name in names.items() if (row := by_name.get(name, key)) < len(train)}:
                yield dict(zip(rows, self.upright(train[np.array([*rows.values()])].images), strict=True))

    def _confirmed(self, candidates: Mapping[int, Array]) -> dict[int, Array]:
        """A wrong picture is worse than none, so each must find its reference at distance 0."""
        if not candidates:
            return {}
        k = min(self._info.count, _COPIES_SEARCHED)
        found = self._classifier.search(np.stack(list(candidates.values())), k, recall=1)
        hits = (found.ids == np.array(list(candidates))[:, None]) & at_zero(found.distances, self._info)
        return {key: image for (key, image), hit in zip(candidates.items(), hits.any(axis=1), strict=True) if hit}


def _file_below(folder: str | os.PathLike[str], name: str) -> Path | None:
    """A server chooses the names and is sent the candidates, so a name must not lead out of the data."""
    file = Path(folder, name)
    return file if not Path(name).anchor and ".." not in Path(name).parts and file.is_file() else None
