"""Accuracies that brute force gives on the full data sets, reproduced to the image."""

from contextlib import contextmanager

import numpy as np
import pytest

from nearvote.client import Client
from nearvote.datasets import load
from nearvote.index import Index
from nearvote.server import running

# The data set, its first references and queries, the metric, k, and the number right under each tie rule.
FIGURES = [
    ("MNIST", 60_000, 1_000, "l1", 5, {"nearest": 951, "lowest": 951}),
    ("MNIST", 60_000, 10_000, "l2", 1, {"nearest": 9_691, "lowest": 9_691}),
    ("cifar-10-batches-py", 5_000, 500, "l1", 7, {"nearest": 151, "lowest": 151}),
    ("cifar-10-batches-py", 50_000, 100, "l1", 6, {"nearest": 36, "lowest": 33}),
]


@contextmanager
def served(index):
    with running({"figures": index}) as server, Client(server.address, "figures", timeout=600) as client:
        yield client


@pytest.mark.parametrize("kind", ["flat", "sieve"])
@pytest.mark.parametrize(
    ("name", "references", "queries", "metric", "k", "correct"), FIGURES, ids=[f"{f[0]}-{f[1]}-{f[3]}" for f in FIGURES]
)
def test_search_figures(data_dir, kind, name, references, queries, metric, k, correct):
    train, test = load(data_dir / name, limit=references), load(data_dir / name, "test", limit=queries)
    assert (len(train), len(test)) == (references, queries)
    index = Index.build(train.images, train.labels, metric=metric, kind=kind)

    # A search by FAISS is slow, so one serves both rules in process, and the server repeats it only where they differ.
    found = index.search(test.images, k)
    votes = {ties: index.vote(found, index.resolve(k, ties=ties)) for ties in correct}
    assert {ties: (votes[ties].labels == test.labels).sum() for ties in correct} == correct

    with served(index) as client:
        remote = client.classify(test.images, k, ties="nearest")
        np.testing.assert_array_equal(remote.neighbors.ids, found.ids)
        np.testing.assert_array_equal(remote.neighbors.distances, found.distances)
        assert (remote.labels == test.labels).sum() == correct["nearest"]

        shares = remote.probabilities
        tied = (shares == shares.max(axis=1, keepdims=True)).sum(axis=1) > 1
        again = tied if kind == "flat" else np.ones(queries, bool)
        lowest = remote.labels.copy()
        lowest[again] = client.classify(test.images[again], k, ties="lowest").labels
        assert (lowest == test.labels).sum() == correct["lowest"]


@pytest.mark.parametrize("kind", ["flat", "sieve"])
@pytest.mark.parametrize(("references", "correct"), [(5_000, 957), (20_000, 964)])
def test_embedding_figures(data_dir, kind, references, correct):
    source = data_dir / "cifar10-dinov2.npz"
    train, test = load(source, limit=references), load(source, "test")
    assert (len(train), len(test)) == (references, 1_000)
    index = Index.build(train.images, train.labels, metric="cosine", kind=kind, k=20, weights="softmax")
    with served(index) as client:
        assert [(either.classify(test.images).labels == test.labels).sum() for either in (index, client)] == [
            correct
        ] * 2
