import math
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsClassifier

from nearvote.contract import ConflictError, InvalidInputError
from nearvote.index import Index, Settings, vote_by_label
from nearvote.voting import share_out, vote


def plain_vote(positions, distances, sizes, settings):
    """One query's vote, straight from the rules."""
    if settings.weights == "softmax":
        weights = [math.exp(-distance / 0.07) for distance in distances]
    elif settings.weights == "distance":
        weights = [float(distance == 0) if 0 in distances else 1 / distance for distance in distances]
    else:
        weights = [1] * len(distances)
    scores = defaultdict(float)
    for position, weight in zip(positions, weights, strict=True):
        scores[position] += weight
    if settings.balance:
        scores = {position: score / sizes[position] for position, score in scores.items()}
    tied = [position for position in positions if math.isclose(scores[position], max(scores.values()))]
    shares = [scores.get(position, 0) / sum(scores.values()) for position in range(len(sizes))]
    return (min(tied) if settings.ties == "lowest" else tied[0]), shares


@pytest.mark.parametrize("weights", ["uniform", "distance", "softmax"])
@pytest.mark.parametrize("ties", ["nearest", "lowest"])
@given(seed=st.integers(0, 2**32), k=st.integers(1, 9), classes=st.integers(1, 5), balance=st.booleans())
def test_every_rule_matches_its_definition(weights, ties, seed, k, classes, balance):
    rng = np.random.default_rng(seed)
    positions = rng.integers(classes, size=(12, k + 2))
    distances = np.sort(rng.choice([0, 0.25, 0.5, 1], positions.shape), axis=1)
    sizes = rng.choice([10, 20, 30], classes)
    settings = Settings(k=k, weights=weights, ties=ties, balance=balance)

    winners, divided = share_out(positions, distances, sizes, settings)
    shares = divided.dense(classes)

    for row in range(12):
        winner, expected = plain_vote(positions[row, :k].tolist(), distances[row, :k].tolist(), sizes, settings)
        assert winners[row] == winner
        np.testing.assert_allclose(shares[row], expected)
    assert (np.diff(divided.rows * classes + divided.positions) > 0).all()
    np.testing.assert_array_equal(vote(positions, distances, sizes, settings), winners)


@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_votes_match_scikit_learn(weights):
    rng = np.random.default_rng(0)
    points, labels = rng.normal(size=(200, 4)), rng.choice(["ant", "bee", "cat"], 200)
    queries = np.concatenate([rng.normal(size=(60, 4)), points[:5]])
    peer = KNeighborsClassifier(6, weights=weights, algorithm="kd_tree").fit(points, labels)

    votes = Index.build(points, labels).classify(queries, 6, weights=weights, ties="lowest")

    np.testing.assert_array_equal(votes.labels, peer.predict(queries))
    np.testing.assert_array_equal(votes.classes, peer.classes_)
    np.testing.assert_allclose(votes.probabilities, peer.predict_proba(queries))


def test_renaming_classes_changes_no_prediction():
    rng = np.random.default_rng(1)
    points, labels, queries = rng.normal(size=(100, 3)), rng.integers(4, size=100), rng.normal(size=(200, 3))
    renamed = np.array(["z", "m", "a", "k"])
    first, second = Index.build(points, labels, k=4), Index.build(points, renamed[labels], k=4)

    np.testing.assert_array_equal(renamed[first.classify(queries).labels], second.classify(queries).labels)
    by_label = [index.classify(queries, ties="lowest").labels for index in (first, second)]
    assert (renamed[by_label[0]] != by_label[1]).any(), "the data must hold tied votes"


def test_balance_lets_a_small_class_win():
    index = Index.build(np.arange(11.0)[:, None], ["common"] * 10 + ["rare"], k=3)
    assert index.classify([10.0]).labels == ["common"]
    balanced = index.classify([10.0], balance=True)
    assert balanced.labels == ["rare"]
    np.testing.assert_allclose(balanced.probabilities, [[1 / 6, 5 / 6]])


@pytest.mark.parametrize(("weights", "distances"), [("distance", [1e-308, 1e-308, 1]), ("softmax", [100, 100, 200])])
def test_extreme_distances_give_probabilities(weights, distances):
    _, shares = share_out(np.array([[0, 0, 1]]), np.array([distances]), np.ones(2), Settings(k=3, weights=weights))
    np.testing.assert_array_equal(shares.dense(2), [[1, 0]])


def test_a_search_can_be_voted_on_later_and_elsewhere():
    rng = np.random.default_rng(2)
    index = Index.build(rng.normal(size=(50, 3)), rng.choice(["a", "b", "c"], 50))
    queries, settings, info = rng.normal(size=(9, 3)), index.resolve(4, balance=True), index.info()
    expected = index.classify(queries, 4, balance=True)
    wider = index.search(queries, 7)

    for votes in index.vote(wider, settings), vote_by_label(wider, info.classes, info.class_sizes, settings):
        np.testing.assert_array_equal(votes.labels, expected.labels)
        np.testing.assert_array_equal(votes.probabilities, expected.probabilities)
    with pytest.raises(InvalidInputError, match=r"k=8 .* 7"):
        index.vote(wider, index.resolve(8))
    with pytest.raises(InvalidInputError, match="among the classes"):
        vote_by_label(wider, ["a", "b"], [1, 1], settings)
    index.remove(wider.ids[0])
    with pytest.raises(ConflictError, match="another version"):
        index.vote(wider, settings)
