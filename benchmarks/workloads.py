"""The data that the search benchmarks run on. Queries are always test images."""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from benchmarks.harness import data_dir
from nearvote.datasets import load

FOLDERS = {"mnist": "MNIST", "fashion": "FashionMNIST", "cifar": "cifar-10-batches-bin", "dinov2": "cifar10-dinov2.npz"}


class Workload(NamedTuple):
    """References, their labels, and queries."""

    references: np.ndarray
    labels: np.ndarray
    queries: np.ndarray


def rows(images: np.ndarray) -> np.ndarray:
    """Images as the float32 rows that the peers take."""
    return images.reshape(len(images), -1).astype(np.float32)


@cache
def published(name: str) -> Workload:
    """A full data set, as published."""
    train, test = (load(data_dir() / FOLDERS[name], split) for split in ("train", "test"))
    return Workload(train.images, train.labels, test.images)


def first(name: str, count: int) -> Workload:
    """A data set's first references."""
    references, labels, queries = published(name)
    return Workload(references[:count], labels[:count], queries)


def shifted(name: str, count: int) -> Workload:
    """`count` references, made by shifting and mirroring the training images."""
    images, labels, queries = published(name)
    shifts = sorted(((y, x) for y in range(-4, 5) for x in range(-4, 5)), key=lambda shift: np.hypot(*shift))
    references = np.empty((count, *images.shape[1:]), images.dtype)
    for copy, start in enumerate(range(0, count, len(images))):
        moved = np.roll(images[: count - start], shifts[copy // 2], axis=(1, 2))
        references[start : start + len(images)] = moved[:, :, ::-1] if copy % 2 else moved
    return Workload(references, np.resize(labels, count), queries)


def shuffled(name: str) -> Workload:
    """Plain vectors: the pixels in a fixed random order."""
    references, labels, queries = published(name)
    order = np.random.default_rng(0).permutation(references[0].size)
    return Workload(
        *(np.take(references.reshape(len(references), -1), order, axis=1), labels),
        np.take(queries.reshape(len(queries), -1), order, axis=1),
    )


def mosaics(count: int) -> Workload:
    """64x64 colour: a CIFAR-10 image at twice its size, a quarter blended with four others at their own."""

    def blend(images: np.ndarray, count: int) -> np.ndarray:
        others = images[np.random.default_rng(0).integers(len(images), size=(count, 2, 2))]
        detail = others.transpose(0, 1, 3, 2, 4, 5).reshape(count, 64, 64, 3)
        return images[:count].repeat(2, axis=1).repeat(2, axis=2) // 4 * 3 + detail // 4

    references, labels, queries = published("cifar")
    return Workload(blend(references, count), labels[:count], blend(queries, len(queries)))


def noise(dtype: type, count: int, width: int) -> Workload:
    """Uniform noise, which no bound prunes."""
    values = (np.random.default_rng(0).random((count + 2000, width), np.float32) * 256).astype(dtype)
    return Workload(values[:count], np.arange(count) % 10, values[count:])


WORKLOADS: dict[str, Callable[[], Workload]] = {
    **{name: partial(published, name) for name in FOLDERS},
    "noise-8-bit": partial(noise, np.uint8, 50_000, 256),
    "noise-float": partial(noise, np.float32, 50_000, 256),
    "noise-wide": partial(noise, np.uint8, 50_000, 784),
    "fashion-15k": partial(first, "fashion", 15_000),
    "fashion-shuffled": partial(shuffled, "fashion"),
    "colour-64": partial(mosaics, 20_000),
    "fashion-250k": partial(shifted, "fashion", 250_000),
    "fashion-1m": partial(shifted, "fashion", 1_000_000),
}
