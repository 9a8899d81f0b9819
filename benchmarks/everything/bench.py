"""The inputs, and what the jobs on one input share. Each thing is made when a job first needs it, outside the timing.

| Input | References, all from CIFAR-10 in forms that nothing was tuned to |
|---|---|
| small, usual, large | 500, 5,000 and 50,000 centre crops of 16x16 colour |
| 1000-classes | 10,000 such crops |
| k=200 | 10,000 such crops |
| 3-d | 100,000 mean colours of half images, as float32 |
| 224 | 200 mosaics of 224x224 colour |
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.everything.rivals import Rivals, Step
from benchmarks.loading_files import mosaics
from benchmarks.workloads import published
from nearvote.datasets import Dataset
from nearvote.index import Index

KINDS = ("auto", "flat", "ivf", "sieve")
_QUERIES = 1000


class Input(NamedTuple):
    train: Dataset
    test: Dataset
    k: int = 5


class Race(NamedTuple):
    """Our call, and the steps that add up to the peer's."""

    ours: Callable[[], object]
    peer: Sequence[Step]


def _labelled(references: np.ndarray, queries: np.ndarray, labels: np.ndarray, k: int = 5) -> Input:
    return Input(Dataset(references, labels[: len(references)]), Dataset(queries, labels[-len(queries) :]), k)


def _classes() -> np.ndarray:
    return np.unique(published("cifar").labels, return_inverse=True)[1]


def crops(count: int, classes: int = 10, k: int = 5) -> Input:
    references, _, queries = published("cifar")
    labels = _classes() + 10 * (np.arange(len(references)) % (classes // 10))
    cropped = (np.ascontiguousarray(images[:, 8:24, 8:24]) for images in (references[:count], queries[:_QUERIES]))
    return _labelled(*cropped, labels, k)


def mean_colours() -> Input:
    references, _, queries = published("cifar")
    halves = (images.reshape(-1, 512, 3).mean(axis=1, dtype=np.float32) for images in (references, queries[:500]))
    return _labelled(*halves, _classes().repeat(2))


def large_images() -> Input:
    images = mosaics(220, 7, 7)
    return _labelled(images[:200], images[200:], _classes())


# The queries' labels are arbitrary: nothing here reports accuracy.
INPUTS: dict[str, Callable[[], Input]] = {
    "small": partial(crops, 500),
    "usual": partial(crops, 5_000),
    "large": partial(crops, 50_000),
    "1000-classes": partial(crops, 10_000, classes=1000),
    "k=200": partial(crops, 10_000, k=200),
    "3-d": mean_colours,
    "224": large_images,
}
SIZES = ("small", "usual", "large")
SHAPES = (*SIZES, "3-d", "224")  # for jobs that neither k nor the classes bear on


class Bench:
    """One input, with our indexes of it and the peers'."""

    def __init__(self, given: Input, folder: Path, stack: ExitStack) -> None:
        self.train, self.test, self.k = given
        self.folder, self.stack = folder, stack
        self.rivals = Rivals(self.train, self.test, self.k, folder)
        self.kept: dict[str, object] = {}  # what a timed job made, for the jobs after it
        for kind in KINDS:  # loading the kernels is timed on the command line's route
            Index.build(self.train.images[:16], self.train.labels[:16], kind=kind).warm()

    def made(self, name: str, make: Callable[[], object]):
        """What `keeping` kept under that name, or else what `make` gives now."""
        return self.kept[name] if name in self.kept else self.keeping(name, make)

    def keeping(self, name: str, make: Callable[[], object]):
        self.kept[name] = make()
        return self.kept[name]

    def build(self, kind: str) -> Index:
        return Index.build(self.train.images, self.train.labels, kind=kind, k=self.k)

    def index(self, kind: str = "auto") -> Index:
        return self.made(kind, partial(self.build, kind))

    def stored(self, kind: str = "auto") -> Path:
        self.index(kind).save(self.folder / kind)
        return self.folder / kind

    @cached_property
    def data(self) -> Path:
        """Both splits in one file."""
        train, test, path = self.train, self.test, self.folder / "data.npz"
        np.savez(path, x_train=train.images, y_train=train.labels, x_test=test.images, y_test=test.labels)
        return path


class Job(NamedTuple):
    name: str
    prepare: Callable[[Bench], Race]
    inputs: Collection[str] = tuple(INPUTS)
