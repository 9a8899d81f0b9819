"""The libraries that search is compared with, each with the settings worth trying."""

import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__

# The OpenBLAS in FAISS's wheel falls back to a slow kernel on a processor that is newer than itself.
if __cpu_features__.get("AVX512_SKX"):
    os.environ.setdefault("OPENBLAS_CORETYPE", "SkylakeX")

import faiss

from benchmarks.harness import seconds
from benchmarks.workloads import rows

Search = Callable[[np.ndarray, int], np.ndarray]  # float32 queries and k -> ids
PROBES = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 48, 64)


class Peer(NamedTuple):
    """One index, with each of its settings in order of rising effort."""

    name: str
    settings: dict[str, Search]


class Peers:
    """The peers over one set of references."""

    def __init__(self, references: np.ndarray, metric: str, threads: int) -> None:
        self.references, self.metric, self.threads = rows(references), metric, threads
        self.width = self.references.shape[1]
        self.build_seconds: dict[str, float] = {}
        faiss.omp_set_num_threads(threads)

    @cached_property
    def _pca(self) -> Any:
        pca = faiss.PCAMatrix(self.width, self.width)
        pca.train(self.references)
        return pca

    def _index(self, recipe: str) -> Any:
        metric = {"l2": faiss.METRIC_L2, "l1": faiss.METRIC_L1, "cosine": faiss.METRIC_INNER_PRODUCT}[self.metric]
        index = faiss.index_factory(self.width, recipe, metric)
        if recipe.startswith("PCA"):  # every recipe shares one training of the components
            outer = faiss.downcast_index(index.base_index) if recipe.endswith("RFlat") else index
            faiss.downcast_VectorTransform(outer.chain.at(0)).copy_from(self._pca)
        self.build_seconds[recipe] = seconds(lambda: (index.train(self.references), index.add(self.references)))
        return index

    def flat(self) -> Search:
        """FAISS flat. The embeddings have unit length, so the inner product orders them as cosine does."""
        return partial(_search, self._index("Flat"), {})

    def panorama(self) -> dict[str, Search]:
        """FAISS's exact search with pruning, for L2."""
        recipes = [f"PCA{self.width},FlatL2Panorama{levels}" for levels in (8, 16, 32)]
        return {recipe: partial(_search, self._index(recipe), {}) for recipe in recipes}

    def scikit_learn(self) -> Search:
        """scikit-learn's brute force."""
        from sklearn.neighbors import NearestNeighbors

        metric = self.metric.replace("l2", "euclidean")  # only that spelling gets its matrix product
        model = NearestNeighbors(algorithm="brute", metric=metric, n_jobs=self.threads).fit(self.references)
        return lambda queries, k: model.kneighbors(queries, k, return_distance=False)

    def approximate(self) -> Iterator[Peer]:
        """Every approximate peer that supports the metric."""
        yield _swept(
            "HNSW16", self._index("HNSW16"), "efSearch", (10, 12, 16, 20, 24, 32, 48, 64, 96, 128, 192, 256, 512)
        )
        yield _swept("IVF256,Flat", self._index("IVF256,Flat"), "nprobe", PROBES)
        if self.metric != "l2":
            return
        for width in (64, 128) if self.width < 1024 else (128, 192):
            for codes in ("SQ8", f"PQ{width // 2}x4fs"):
                recipe = f"PCAR{width},IVF256,{codes},RFlat"
                index = self._index(recipe)
                for factor in (2, 4, 8, 16):
                    yield _swept(recipe, index, "nprobe", PROBES, k_factor_rf=factor)
        if importlib.util.find_spec("scann"):
            yield from self._scann()

    def _scann(self) -> Iterator[Peer]:
        import scann

        builder = scann.scann_ops_pybind.builder(self.references, 10, "squared_l2")
        builder = builder.tree(num_leaves=256, num_leaves_to_search=8, training_sample_size=20_000)
        searcher = (
            builder.score_ah(4, training_sample_size=10_000).reorder(100).set_n_training_threads(self.threads).build()
        )
        searcher.set_num_threads(self.threads)

        def search(leaves: int, reorder: int, queries: np.ndarray, k: int) -> np.ndarray:
            if len(queries) == 1:
                return searcher.search(queries[0], k, reorder, leaves)[0][None]
            return searcher.search_batched_parallel(queries, k, reorder, leaves)[0]

        for reorder in (20, 40, 80, 160):
            yield Peer("ScaNN", {f"leaves={n}, reorder={reorder}": partial(search, n, reorder) for n in PROBES})


def _swept(name: str, index: Any, knob: str, values: tuple[int, ...], **fixed: int) -> Peer:
    settings = [fixed | {knob: value} for value in values]
    labels = (", ".join(f"{key}={value}" for key, value in setting.items()) for setting in settings)
    return Peer(
        name, {label: partial(_search, index, setting) for label, setting in zip(labels, settings, strict=True)}
    )


def _search(index: Any, setting: dict[str, int], queries: np.ndarray, k: int) -> np.ndarray:
    if getattr(index, "_setting", {}) is not setting and setting:  # not on every call, which would slow the peer
        for name, value in setting.items():
            faiss.ParameterSpace().set_index_parameter(index, name, value)
        index.__dict__["_setting"] = setting
    return index.search(queries, k)[1]
