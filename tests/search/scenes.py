"""References and queries that could trip a search up. Each scene makes `count` rows of `width` values."""

from typing import NamedTuple

import numpy as np

QUERIES = 9  # fresh ones: two tiles of four, and one over


def smooth(random, count, width, rank=48):
    """Clusters near a subspace of falling variance, as images are: bounds prune most of these, but not all."""
    directions = np.cos(np.outer(np.arange(rank), np.linspace(0, np.pi, width))) / (1 + np.arange(rank))[:, None] ** 0.7
    weights = random.normal(size=(12, rank))[random.integers(12, size=count)] + 0.7 * random.normal(size=(count, rank))
    return weights @ directions + 0.05 * random.normal(size=(count, width))


def images(random, count, width):
    return np.clip(110 + 45 * smooth(random, count, width), 0, 255).astype(np.uint8)


def detailed_images(random, count, width):
    """Given some hundreds of values, these need finer levels after a sieve's first."""
    return np.clip(110 + 45 * smooth(random, count, width, rank=width), 0, 255).astype(np.uint8)


def noise(random, count, width):
    return random.integers(0, 256, (count, width), np.uint8)


def duplicates(random, count, width):
    return images(random, 5, width)[random.integers(5, size=count)]


def ties(random, count, width):
    """So few distinct distances that the k-th place is nearly always shared."""
    return (random.random((count, width)) < min(0.5, 3 / width)).astype(np.uint8) * 7


def constant_images(random, count, width):
    return noise(random, count, 1).repeat(width, axis=1)


def all_alike(random, count, width):
    return noise(random, 1, width).repeat(count, axis=0)


def black_and_white(random, count, width):
    return random.choice(np.array([0, 255], np.uint8), (count, 1)).repeat(width, axis=1)


def grey_level_apart(random, count, width):
    """Groups of images that differ by one grey level in one pixel."""
    rows = images(random, count // 30 + 1, width)[random.integers(count // 30 + 1, size=count)]
    rows[np.arange(count), random.integers(width, size=count)] ^= 1
    return rows


def _ulp_apart(random, count, width, dtype):
    rows = smooth(random, count // 30 + 1, width).astype(dtype)[random.integers(count // 30 + 1, size=count)]
    places = np.arange(count), random.integers(width, size=count)
    rows[places] = np.nextafter(rows[places], dtype(np.inf))
    return rows


def float32_ulp_apart(random, count, width):
    return _ulp_apart(random, count, width, np.float32)


def float64_ulp_apart(random, count, width):
    return _ulp_apart(random, count, width, np.float64)


def embeddings(random, count, width):
    return smooth(random, count, width).astype(np.float32)


def far_clusters(random, count, width):
    return (smooth(random, count, width) + random.choice([-1e4, 1e4], (count, 1))).astype(np.float32)


def huge_offset(random, count, width):
    return smooth(random, count, width) + 10.0 ** random.choice([6, 10, 14])


def huge_values(random, count, width):
    return np.clip(smooth(random, count, width) * 2e14, -1e15, 1e15)


def tiny_values(random, count, width):
    return smooth(random, count, width) * 10.0 ** random.choice([-20, -42, -90, -130])


def outliers(random, count, width):
    rows = smooth(random, count, width) * 10.0 ** random.choice([0, -12])
    strays = count // 500 + 2
    rows[random.integers(count, size=strays), random.integers(width, size=strays)] = 10 ** random.uniform(2, 15, strays)
    return rows


def uneven_columns(random, count, width):
    return smooth(random, count, width) * 10 ** random.uniform(-9, 9, width)


def uneven_rows(random, count, width):
    return smooth(random, count, width) * 10 ** random.uniform(-9, 9, (count, 1))


def zero_vectors(random, count, width):
    return smooth(random, count, width) * (random.random((count, 1)) < 0.7)


def on_a_line(random, count, width):
    """Bounds are as tight as they get: one component holds everything, and neighbours on both sides tie."""
    return np.outer(random.integers(-count, count, count), 1 + np.arange(width) % 3) / 8


PIXELS = [images, noise, duplicates, ties, constant_images, all_alike, black_and_white, grey_level_apart]
FLOATS = [
    embeddings,
    float32_ulp_apart,
    float64_ulp_apart,
    far_clusters,
    huge_offset,
    huge_values,
    tiny_values,
    outliers,
    uneven_columns,
    uneven_rows,
    zero_vectors,
    on_a_line,
]
SCENES = PIXELS + FLOATS


class Case(NamedTuple):
    references: np.ndarray
    queries: np.ndarray  # of the references' type: fresh ones, then stored ones
    strangers: np.ndarray  # float64: fractional, far outside the references, and zero


def make_case(scene, count, width, seed=0):
    random = np.random.default_rng(seed)
    rows = scene(random, count + QUERIES, width)
    references = rows[:count]
    queries = np.vstack([rows[count:], references[random.integers(count, size=3)]])
    size = float(np.abs(rows).max()) or 1.0
    steps = np.array([[1e-9], [1e-3], [1], [1e3], [1e7]]) * size * random.normal(size=(5, width))
    strangers = np.vstack([queries[-5:] + steps, np.full(width, -1e15), np.zeros(width)])
    return Case(references, queries, np.clip(strangers, -1e15, 1e15))
