"""Tuning and the estimator beside scikit-learn, and how well an audit finds flipped labels.

python -m benchmarks.tuning [grid] [full-grid] [estimator] [small] [audit]

scikit-learn gets every core, and under L1 bytes, on which it is faster than on floats. There it needs many minutes,
so it answers a share of the queries and that part of its time is scaled up; the tables say by how much.
"""

import argparse
import time
from functools import partial
from typing import Any

import numpy as np
from sklearn import neighbors
from sklearn.datasets import load_digits, load_iris
from sklearn.model_selection import GridSearchCV, KFold, train_test_split

from benchmarks.harness import Table, data_dir, in_turn, seconds
from nearvote.contract import Array
from nearvote.datasets import load
from nearvote.estimator import KNeighborsClassifier
from nearvote.index import Index, Settings, audit, tune
from nearvote.runtime import cpu_budget

CIFAR = "cifar-10-batches-py"
KS = [1, 3, 5, 8, 10, 12, 15, 20, 50, 100]
GRID_SHARE = 10  # scikit-learn scores one in so many of each fold's images
L1_QUERIES = 1000  # of Fashion-MNIST's 10,000, that it answers


def rows(images: Array, dtype: type = np.uint8) -> Array:
    """Each image as one row."""
    return images.reshape(len(images), -1).astype(dtype)


def grid() -> None:
    """Ten values of k in five contiguous folds of 5,000 CIFAR-10 images, under L1."""
    train = load(data_dir() / CIFAR, limit=5000)
    ours = partial(tune, train.images, train.labels, k=KS, metric="l1", ties="lowest", contiguous=True)
    best = ours().best
    our_time = in_turn({"tune": ours})["tune"]

    folds = [(references, scored[::GRID_SHARE]) for references, scored in KFold(5).split(train.labels)]
    model = neighbors.KNeighborsClassifier(p=1)
    search = GridSearchCV(model, {"n_neighbors": KS}, cv=folds, n_jobs=cpu_budget(), refit=False)
    results = search.fit(rows(train.images), train.labels).cv_results_
    # From its own clocks, as if the jobs shared the cores perfectly and cost nothing to start.
    their_time = (results["mean_fit_time"] + GRID_SHARE * results["mean_score_time"]).sum() * len(folds) / cpu_budget()
    table = Table("Winner", "tune, s", f"GridSearchCV, s (scoring scaled x{GRID_SHARE})", "Ratio")
    table.add(f"k={best.k}, {best.mean:.2%}", our_time, their_time, their_time / our_time)


def full_grid() -> None:
    """That grid on all of CIFAR-10, beside one search of a built index against itself at k=100."""
    train = load(data_dir() / CIFAR)
    table = Table("Metric", "Winner", "tune, s", "Self-search, s", "Ratio")
    for metric in ("l2", "l1"):
        index = Index.build(train.images, train.labels, metric=metric)
        # Neither side's clock may include compiling.
        index.search_references(index.ids[:100], Settings(k=100))
        tune(train.images[:1000], train.labels[:1000], k=KS, metric=metric, contiguous=True)
        search_time = seconds(partial(index.search_references, index.ids, Settings(k=100)))
        start = time.perf_counter()
        best = tune(train.images, train.labels, k=KS, metric=metric, ties="lowest", contiguous=True).best
        tune_time = time.perf_counter() - start
        table.add(metric, f"k={best.k}, {best.mean:.2%}", tune_time, search_time, tune_time / search_time)


def fit_predict(model: Any, samples: Array, labels: Array, queries: Array) -> tuple[float, float, Array]:
    """The seconds to fit and to predict, and the predictions."""
    fitting, start = seconds(partial(model.fit, samples, labels)), time.perf_counter()
    predicted = model.predict(queries)
    return fitting, time.perf_counter() - start, predicted


def estimator() -> None:
    """Fit plus predict on all of Fashion-MNIST. Both sides get the same arrays."""
    train, test = load(data_dir() / "FashionMNIST"), load(data_dir() / "FashionMNIST", "test")
    table = Table("Metric", "Fit, s", "Predict, s", "scikit-learn, s", "Its queries", "Ratio", "Same labels")
    for p, dtype, asked in (
        (2, np.float32, len(test.labels)),
        (2, np.uint8, len(test.labels)),
        (1, np.uint8, L1_QUERIES),
    ):
        samples, queries = rows(train.images, dtype), rows(test.images, dtype)
        runs = [fit_predict(KNeighborsClassifier(p=p), samples, train.labels, queries) for _ in range(3)]
        fitting, predicting, ours = sorted(runs, key=lambda run: run[0] + run[1])[1]
        peer = neighbors.KNeighborsClassifier(p=p, n_jobs=-1)
        their_fit, their_predict, theirs = fit_predict(peer, samples, train.labels, queries[:asked])
        their_time = their_fit + their_predict * len(queries) / asked
        ratio, agreement = their_time / (fitting + predicting), np.mean(ours[:asked] == theirs)
        table.add(f"l{p}, {samples.dtype}", fitting, predicting, their_time, asked, ratio, f"{agreement:.2%}")


def small() -> None:
    """Fit plus predict on scikit-learn's own small sets, a quarter held out."""
    table = Table("Data", "Metric", "nearvote, ms", "scikit-learn, ms", "Ratio")
    for name, loader in (("iris", load_iris), ("digits", load_digits)):
        samples, queries, labels, _ = train_test_split(*loader(return_X_y=True), random_state=0)
        for p in (2, 1):
            calls = {
                kind.__module__: partial(fit_predict, kind(p=p), samples, labels, queries)
                for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier)
            }
            ours, theirs = in_turn(calls, rounds=25).values()
            table.add(name, f"l{p}", 1000 * ours, 1000 * theirs, theirs / ours)


def flipped_labels() -> None:
    """MNIST with 2% of its labels flipped: how many of as many top suspects are flipped ones."""
    train, rng = load(data_dir() / "MNIST"), np.random.default_rng(1)
    flipped, labels = rng.choice(len(train.labels), len(train.labels) // 50, replace=False), train.labels.copy()
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, len(flipped))) % 10
    table = Table("Features", f"Flipped, of the top {len(flipped):,}", "Suspects", "Groups of duplicates", "audit, s")
    for name, options in (("pixels", {}), ("gradients, deskewed", {"features": "gradients", "deskew": True})):
        index = Index.build(train.images, labels, **options)
        start = time.perf_counter()
        found = audit(index)
        elapsed = time.perf_counter() - start
        share = np.isin([suspect.id for suspect in found.suspects[: len(flipped)]], flipped).mean()
        table.add(name, f"{share:.1%}", len(found.suspects), len(found.duplicates), elapsed)


PARTS = {"grid": grid, "full-grid": full_grid, "estimator": estimator, "small": small, "audit": flipped_labels}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default, all")
    for part in parser.parse_args().parts or PARTS:
        PARTS[part]()
