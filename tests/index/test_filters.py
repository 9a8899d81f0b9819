"""Attributes and filters, beyond the exact answers that the store's model test checks."""

import numpy as np
import pytest

from nearvote.contract import InvalidInputError, NotFoundError
from nearvote.index import Index
from tests import oracle

RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(12, 24)) * 0.6


def scene(count, classes=12):
    rng = np.random.default_rng([count, classes])
    labels = rng.integers(classes, size=count)
    return (CENTRES[labels] + rng.normal(size=(count, 24))).astype(np.float32), labels


VECTORS, LABELS = scene(6000)
SHOPS = RNG.choice(["oslo", "bergen", "bodø"], 6000, p=[0.6, 0.37, 0.03])
QUERIES, TRUTH = scene(1000, classes=2)


@pytest.fixture(scope="module")
def index():
    return Index.build(VECTORS, LABELS, attributes={"shop": SHOPS}, kind="sieve", k=15)


@pytest.mark.parametrize("kind", ["sieve", "ivf"])
def test_an_approximate_search_keeps_to_the_filter_and_to_its_recall(kind):
    index = Index.build(VECTORS, LABELS, attributes={"shop": SHOPS}, kind=kind)
    queries = scene(1000)[0]  # of every class, as the calibration supposes
    filters = [({"where": {"shop": shop}}, np.equal(SHOPS, shop)) for shop in ("oslo", "bodø")]
    for wanted, kept in [*filters, ({"classes": range(1, 7)}, np.isin(LABELS, range(1, 7)))]:
        found = index.search(queries, 10, recall=0.9, **wanted)
        assert kept[found.ids].all()
        exact = oracle.nearest(VECTORS[kept], queries, 10, "l2")[1]
        assert (found.distances <= exact[:, -1:] * (1 + 1e-6)).mean() >= 0.9


def test_a_vote_is_that_of_an_index_of_the_matching_references_alone(index):
    kept = (SHOPS == "bodø") & (LABELS < 5)
    options = {"k": 9, "balance": True, "max_distance": 5.5}
    votes = index.classify(QUERIES, classes=range(5), where={"shop": "bodø"}, **options)
    alone = Index.build(VECTORS[kept], LABELS[kept]).classify(QUERIES, **options)
    for field in ("labels", "classes", "probabilities", "known"):
        np.testing.assert_array_equal(getattr(votes, field), getattr(alone, field))
    assert 0 < votes.known.mean() < 1
    assert set(votes.neighbors.attributes["shop"].ravel()) == {"bodø"}


def test_confidence_is_judged_among_the_matching_references(index):
    whole, filtered = index.classify(QUERIES), index.classify(QUERIES, classes=[0, 1])
    assert (filtered.labels == TRUTH).mean() > (whole.labels == TRUTH).mean() + 0.1
    assert filtered.confidence.mean() == pytest.approx((filtered.labels == TRUTH).mean(), abs=0.03)


def test_fewer_matches_than_k_all_vote_and_none_is_an_error():
    index = Index.build(VECTORS[:20], LABELS[:20], attributes={"year": [2026, 2026, None] + [2027] * 17})
    assert sorted(index.search(QUERIES[0], 5, where={"year": "2026"}).ids[0]) == [0, 1]
    assert index.attributes_of([1, 2])["year"].tolist() == [2026, None]
    with pytest.raises(InvalidInputError, match="No reference matches year"):
        index.search(QUERIES[0], where={"year": 1999})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda index: index.search(QUERIES, where={"shpo": "oslo"}), "shpo"),
        (lambda index: index.search(QUERIES, where="oslo"), "maps attributes"),
        (lambda index: index.search(QUERIES, where={"shop": 1.5}), "integers or strings"),
        (lambda index: index.search(QUERIES, classes=["1"]), "No reference matches"),
        (lambda index: index.add(QUERIES[:2], 0, attributes={"shop": ["a", "b", "c"]}), "shop"),
        (lambda index: index.add(QUERIES[:2], 0, attributes={"price": [1, 2.5]}), "2.5"),
        (lambda index: index.remove(), "either"),
        (lambda index: index.remove(where={}), "either"),
        (lambda index: index.relabel([0, 0], [1, 2]), "two different labels"),
        (lambda index: index.relabel([0, 6000], 1), "6000"),
        (lambda index: index.rename({99: 1}), "99"),
        (lambda index: index.rename({1: "one"}), "integers"),
    ],
)
def test_a_wrong_call_names_its_cause_and_changes_nothing(index, call, message):
    version = index.version
    with pytest.raises((InvalidInputError, NotFoundError), match=message):
        call(index)
    assert index.version == version


def test_one_fractional_image_does_not_widen_the_others():
    images = RNG.integers(256, size=(2000, 16, 16), dtype=np.uint8)
    index = Index.build(images, np.arange(2000) % 3, kind="sieve")
    before = index.info().size_bytes
    (added,) = index.add(images[0] * 0.9, 0)
    index.compact()
    assert index.info().size_bytes < 1.2 * before
    assert index.search(images[0] * 0.9, 1).ids[0, 0] == added
