"""A search at some recall finds about that share of the true neighbours, and is exact where it can't promise to."""

import numpy as np
import pytest

from nearvote.datasets import load, load_sample
from nearvote.search import Mask, build_searcher
from tests import oracle
from tests.search import scenes
from tests.search.judging import assert_nearest, assert_same, build, compacted

approximate_kinds = pytest.mark.parametrize("kind", ["sieve", "ivf"])
QUERIES = {1: 3000, 10: 1000, 100: 300}  # by k: enough that luck moves a recall by well under 0.01


def recall_of(found, exact):
    """Distances decide, so a neighbour that ties with the k-th counts."""
    return (found.distances <= exact.distances[: len(found.ids), [found.ids.shape[1] - 1]]).mean()


@pytest.fixture(
    scope="module", params=[("MNIST", "l2"), ("FashionMNIST", "l1"), ("cifar10-dinov2.npz", "cosine")], ids="-".join
)
def real(request, data_dir):
    name, metric = request.param
    train, test = (load(data_dir / name, split, limit=limit) for split, limit in (("train", 14000), ("test", 3000)))
    labels, train, test = train.labels[:12000], train.images, test.images
    # The embeddings have too few test rows, so training rows that the index does not hold make up the number.
    references, queries = train[:12000].reshape(12000, -1), np.vstack([test, train[12000:]])[:3000].reshape(3000, -1)
    sieve = build(references, metric, "sieve", "none")
    exact = sieve.search(queries, 100)
    assert_nearest(exact._make(part[:5] for part in exact), oracle.distances(references, queries[:5], metric), metric)
    return {"sieve": sieve, "ivf": build(references, metric, "ivf", "none")}, queries, exact, labels


@approximate_kinds
@pytest.mark.parametrize("k", QUERIES)
def test_recall_on_real_data_is_at_most_a_hundredth_below_that_asked(real, kind, k):
    searchers, queries, exact, _ = real
    reached = {
        asked: recall_of(searchers[kind].search(queries[: QUERIES[k]], k, recall=asked), exact)
        for asked in (0.9, 0.95, 0.99)
    }
    assert all(recall >= asked - 0.01 for asked, recall in reached.items()), reached
    assert reached[0.9] < 0.99, "The search is hardly approximate, so it can't be saving much."


@approximate_kinds
@pytest.mark.parametrize("mask", ["nine tenths", "a quarter", "nine classes", "five classes", "two classes"])
def test_recall_holds_under_a_mask_also_for_queries_of_the_excluded_classes(real, kind, mask):
    searchers, queries, exact, labels = real
    places = np.unique(labels, return_inverse=True)[1] * 7 % 10  # so that like classes fall on both sides
    chance = np.random.default_rng(0).random(len(labels))
    shares = {"nine tenths": chance < 0.9, "a quarter": chance < 0.25}
    allowed = (shares | {"nine classes": places < 9, "five classes": places < 5, "two classes": places < 2})[mask]
    queries = queries[~allowed[exact.ids[:, 0]]][:600]
    truth = searchers["sieve"].search(queries, 10, allowed=Mask(allowed))
    for asked in (0.9, 0.99):
        found = searchers[kind].search(queries, 10, recall=asked, allowed=Mask(allowed))
        assert allowed[found.ids].all()
        assert recall_of(found, truth) >= asked - 0.015
        if asked == 0.9 and mask in shares:
            assert recall_of(found, truth) < 0.99, "Tombstones should leave the search approximate."


@approximate_kinds
def test_recall_holds_when_shards_go_on_from_each_other(real, kind):
    searchers, queries, exact, _ = real
    whole, found = searchers[kind], None
    for shard in range(3):
        ids = whole.ids[shard::3]
        searcher = build_searcher(whole.vectors(ids), whole.space, kind, ids=ids)
        found = searcher.search(queries[:1000], 10, recall=0.95, best=found)
    assert recall_of(found, exact) >= 0.94


@approximate_kinds
def test_near_copies_among_the_references_do_not_make_a_search_seem_easy(kind):
    images, queries = (load_sample(split).images.reshape(-1, 784) for split in ("train", "test"))
    speckle = np.random.default_rng(0).integers(0, 2, (2, *images.shape), np.uint8)
    searcher = build(np.vstack(images ^ speckle), "l2", kind, "none")
    assert recall_of(searcher.search(queries, 1, recall=0.99), searcher.search(queries, 1)) >= 0.98


@pytest.fixture(scope="module")
def noise():
    """No structure, so that any shortcut loses neighbours."""
    rows = np.random.default_rng(0).normal(size=(3500, 24)).astype(np.float32)
    return rows[:3000], rows[3000:]


@approximate_kinds
def test_outside_the_calibrated_range_search_is_exact(noise, kind):
    references, queries = noise
    searcher, uncalibrated = build(references, kind=kind), build(references, kind=kind, calibrate=False)
    exact = searcher.search(queries, 101)
    assert recall_of(searcher.search(queries, 100, recall=0.5), exact) < 0.9
    assert_same(searcher.search(queries, 101, recall=0.5), exact)
    assert_same(searcher.search(queries, 10, recall=0.9999), searcher.search(queries, 10))
    assert_same(uncalibrated.search(queries, 10, recall=0.5), searcher.search(queries, 10))


@approximate_kinds
def test_approximate_neighbours_are_real_ones_at_their_true_distances(noise, kind):
    references, queries = noise
    found = build(references, kind=kind).search(queries[:50], 30, recall=0.5)
    table = oracle.distances(references, queries[:50], "l2")
    np.testing.assert_allclose(found.distances, np.take_along_axis(table, found.ids, axis=1), rtol=1e-12)
    assert (np.diff(found.distances) > 0).all()


@approximate_kinds
@pytest.mark.parametrize("k", [1, 2, 7, 20])
def test_copies_among_the_references_do_not_flatter_the_calibration(noise, kind, k):
    references, queries = noise
    searcher = build(np.tile(references[:1500], (3, 1)), kind=kind)
    assert recall_of(searcher.search(queries, k, recall=0.9), searcher.search(queries, k)) >= 0.87


@approximate_kinds
def test_recall_holds_after_references_of_another_sort_are_added(noise, kind):
    references, queries = noise
    searcher = build(scenes.embeddings(np.random.default_rng(0), 3000, 24) + 5, kind=kind)
    searcher = compacted(searcher, references, np.arange(3000, 6000))
    assert recall_of(searcher.search(queries, 10, recall=0.95), searcher.search(queries, 10)) >= 0.9
