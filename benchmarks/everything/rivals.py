"""What a user would write with FAISS, scikit-learn and NumPy, as steps that the jobs add up."""

import itertools
import math
import os
import subprocess
import sys
from collections.abc import Callable
from functools import cached_property, partial
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.peers import PROBES, faiss
from benchmarks.workloads import rows
from nearvote.datasets import Dataset

CHANGED = 10  # references that one add or remove takes
SINGLES = 20  # calls of one query each
_SELF_SAMPLE = 1000
_TREE_WIDTH = 15  # up to which scikit-learn picks a k-d tree, which then beats FAISS


class Step(NamedTuple):
    """`call` does one part in `scale` of the work."""

    name: str
    call: Callable[[], object]
    scale: float = 1


class Rivals:
    """The peers on one input. They get float32 rows, converted beforehand except in a build."""

    def __init__(self, train: Dataset, test: Dataset, k: int, folder: Path) -> None:
        self.train, self.k, self.folder = train, k, folder
        self.references, self.queries = rows(train.images), rows(test.images)
        self._indexes: dict[str, Any] = {}

    def _recipe(self, kind: str) -> str:
        return f"IVF{math.isqrt(len(self.train))},Flat" if kind == "ivf" else "Flat"

    def _build(self, recipe: str) -> None:
        references = rows(self.train.images)
        self._indexes[recipe] = index = faiss.index_factory(references.shape[1], recipe)
        if recipe != "Flat":
            index.cp.min_points_per_centroid = 1  # or it prints advice
        index.train(references)
        index.add(references)

    def _index(self, kind: str) -> Any:
        if (recipe := self._recipe(kind)) not in self._indexes:
            self._build(recipe)
        return self._indexes[recipe]

    def build(self, kind: str) -> Step:
        """A kind that learns from the data stands beside IVF, the cheapest of FAISS's indexes that do."""
        recipe = self._recipe("flat" if kind == "flat" else "ivf")
        return Step(f"FAISS {recipe} build", partial(self._build, recipe))

    def save(self, kind: str = "flat") -> Step:
        index, path = self._index(kind), self.folder / f"{self._recipe(kind)}.faiss"

        def write() -> None:
            faiss.write_index(index, str(path))
            with path.open("rb") as file:
                os.fsync(file.fileno())

        return Step("write_index, fsync", write)

    def open(self, kind: str = "flat") -> Step:
        if not (path := self.folder / f"{self._recipe(kind)}.faiss").exists():
            self.save(kind).call()
        return Step("read_index", partial(faiss.read_index, str(path)))

    def add(self, kind: str = "flat") -> Step:
        return Step("FAISS add", partial(faiss.clone_index(self._index(kind)).add, self.queries[:CHANGED]))

    def remove(self, kind: str = "flat") -> Step:
        index, starts = faiss.clone_index(self._index(kind)), itertools.count(0, CHANGED)
        return Step("FAISS remove_ids", lambda: index.remove_ids(np.arange(CHANGED) + next(starts)))

    @cached_property
    def model(self) -> KNeighborsClassifier:
        return KNeighborsClassifier(self.k, n_jobs=-1).fit(self.references, self.train.labels)

    @cached_property
    def _exact(self) -> tuple[str, Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]]:
        if self.references.shape[1] <= _TREE_WIDTH:
            return "k-d tree", self.model._tree.query
        return "FAISS flat", self._index("flat").search

    @cached_property
    def neighbors(self) -> np.ndarray:
        """The ids of each query's k nearest."""
        return self._exact[1](self.queries, self.k)[1]

    def search(self) -> Step:
        name, search = self._exact
        return Step(name, partial(search, self.queries, self.k))

    def singles(self, calls: int = SINGLES) -> Step:
        name, search = self._exact
        singles = self.queries[:SINGLES, None]
        return Step(f"{name}, singly", lambda: [search(one, self.k) for one in singles], calls / SINGLES)

    def self_search(self, k: int) -> Step:
        """The least that tuning or an audit takes."""
        (name, search), sample = self._exact, self.references[:_SELF_SAMPLE]
        return Step(f"{name} self-search", partial(search, sample, k), len(self.references) / len(sample))

    def approximate(self, recall: float) -> Step:
        """IVF with the fewest probes that reach the recall on these very queries."""
        index = self._index("ivf")
        for nprobe in PROBES:
            search = partial(index.search, self.queries, self.k, params=faiss.SearchParametersIVF(nprobe=nprobe))
            if (search()[1][:, :, None] == self.neighbors[:, None]).any(axis=2).mean() >= recall:
                break
        return Step(f"FAISS IVF, nprobe={nprobe}", search)

    def vote(self) -> Step:
        labels, ids, classes = self.train.labels, self.neighbors, self.train.labels.max() + 1

        def count() -> object:
            cells = labels[ids] + classes * np.arange(len(ids))[:, None]
            shares = np.bincount(cells.ravel(), minlength=len(ids) * classes).reshape(len(ids), -1) / self.k
            return shares, shares.argmax(axis=1)

        return Step("np.bincount", count)


def start(*modules: str) -> Step:
    """A process that only imports."""
    command = [sys.executable, "-c", f"import {', '.join(modules)}"]
    return Step(f"starting {', '.join(modules)}", partial(subprocess.run, command, check=True))


def plots(count: int) -> Step:
    def draw() -> None:
        for _ in range(count):
            figure = Figure(layout="constrained")
            figure.subplots().plot([1, 10, 100], [0.5, 0.9, 0.8])
            figure.savefig(BytesIO(), format="svg")

    return Step(f"{count} matplotlib plots", draw)


def thumbnails(images: np.ndarray, count: int) -> Step:
    def encode() -> None:
        for at in range(count):
            picture = Image.fromarray(images[at % len(images)])
            picture.thumbnail((128, 128))
            picture.save(BytesIO(), "PNG")

    return Step(f"{count} Pillow thumbnails", encode)
