import logging
import pickle

import numpy as np
import pytest

from nearvote.contract import InvalidInputError
from nearvote.datasets import Dataset, load_sample
from nearvote.index import Index, audit, build_stored
from tests import oracle
from tests.features.test_learning import cluttered
from tests.voting.scenes import cloud, shots


def assert_same_votes(ours, theirs):
    np.testing.assert_array_equal(ours.neighbors.ids, theirs.neighbors.ids)
    np.testing.assert_array_equal(ours.neighbors.distances, theirs.neighbors.distances)
    np.testing.assert_array_equal(ours.top(3)[0], theirs.top(3)[0])
    np.testing.assert_allclose(ours.confidence, theirs.confidence, rtol=1e-9)


def accuracy(index, queries, truth):
    return (index.classify(queries).labels == truth).mean()


@pytest.mark.parametrize("kind", ["sieve", "flat", "ivf"])
def test_search_stays_exact_in_the_learned_space_through_changes(kind, tmp_path):
    (points, labels), queries = cluttered([50] * 6), cluttered([5] * 6, seed=1)[0]
    order = np.random.default_rng(0).permutation(300)
    points, labels = points[order], labels[order]
    index, metrics = Index.build(points[:150], labels[:150], learn=True, kind=kind, recall=1), []
    for start in range(150, 300, 10):
        index.add(points[start : start + 10], labels[start : start + 10])
        index.remove(index.ids[:2])
        metrics.append(metric := index._store.snapshot.geometry.learned)
        rows, distances = oracle.nearest(metric(points[index.ids]), metric(queries), 4, "cosine")
        found = index.search(queries, 4)
        np.testing.assert_array_equal(found.ids, index.ids[rows])
        np.testing.assert_allclose(found.distances, distances, atol=1e-9)
        np.testing.assert_array_equal(index.vectors_of(index.ids[::-1]), points[index.ids[::-1]])
    assert 2 < len(set(metrics)) < len(metrics), "it is fitted again, but not at every change"
    index.save(tmp_path)
    for copy in Index.open(tmp_path), pickle.loads(pickle.dumps(index)):
        assert copy.info() == index.info()
        assert_same_votes(copy.classify(queries), index.classify(queries))


def test_a_class_that_comes_later_does_as_well_as_if_it_had_been_there(tmp_path):
    (points, labels), (queries, truth) = cluttered([30] * 20 + [1]), cluttered([0] * 20 + [100], seed=1)
    Index.build(points[:-1], labels[:-1], learn=True).save(tmp_path)
    with Index.edit(tmp_path) as index:
        index.add(points[-1:], labels[-1:])
    plain = Index.build(points, labels, metric="cosine", weights="softmax", k=20)
    at_once = Index.build(points, labels, learn=True)
    assert accuracy(Index.open(tmp_path), queries, truth) == accuracy(at_once, queries, truth)
    assert accuracy(at_once, queries, truth) > accuracy(plain, queries, truth)


@pytest.mark.parametrize("learn", [None, False])
def test_streamed_and_sharded_builds_answer_as_one_in_memory(learn, tmp_path):
    train, test = load_sample()[:600], load_sample("test")[:50]
    options = {"features": "gradients", "learn": learn}
    whole = Index.build(train, **options)
    info = build_stored(tmp_path, train, shards=3, **options)
    assert (info.learned, info.metric, info.k) == ((True, "cosine", 20) if learn is None else (False, "l2", 5))
    assert not list(tmp_path.glob("*.partial"))
    for index in Index.open(tmp_path), Index.build(train, shards=2, threads=1, **options):
        assert_same_votes(index.classify(test), whole.classify(test))
        np.testing.assert_array_equal(index.vectors_of([599, 0]), whole.vectors_of([599, 0]))


def test_learning_is_left_out_where_it_was_not_meant_or_cannot_be_validated(caplog):
    caplog.set_level(logging.INFO, "nearvote")
    train = load_sample()[:300]
    assert not Index.build(train).info().learned
    assert not Index.build(train, features="gradients", max_distance=500).info().learned
    assert not Index.build(train.images[:9], range(9), features="gradients").info().learned
    assert Index.build(train, features="gradients").info().learned
    assert "on shuffled references, accuracy is 8" in caplog.text


def test_a_val_split_decides_whether_to_learn_and_how_sure_to_be(caplog):
    caplog.set_level(logging.INFO, "nearvote")
    train, test = load_sample()[:300], load_sample("test")
    plain = Index.build(train, features="gradients", learn=False)
    agreeing = Dataset(test.images, plain.classify(test).labels)
    assert (
        not Index.build(Dataset(train.images, train.labels, validation=lambda: agreeing), features="gradients")
        .info()
        .learned
    )
    assert "Left out the learned metric: on the val split" in caplog.text

    noisy = Dataset(test.images, np.where(np.arange(len(test)) % 2, test.labels, np.roll(test.labels, 1)))
    votes = Index.build(Dataset(train.images, train.labels, validation=lambda: noisy)).classify(test)
    assert votes.confidence.mean() == pytest.approx((votes.labels == noisy.labels).mean(), abs=0.03)


def test_a_faulty_val_split_earns_only_a_warning(caplog):
    points, labels = cloud(50, 1)
    assert len(Index.build(Dataset(points, labels, validation=lambda: Dataset(points[:, :3], labels)))) == 50
    assert "without the val split" in caplog.text


@pytest.mark.parametrize("learn", [False, True])
def test_reject_flags_its_share_of_new_images_despite_repeated_shots(learn):
    points, labels, groups = shots(240, 1)
    index = Index.build(Dataset(points, labels, groups=groups), learn=learn, reject=0.1)
    assert 0.03 < 1 - index.classify(shots(400, 2)[0]).known.mean() < 0.2


def test_confidence_follows_the_references_as_they_drift():
    (points, labels), (queries, truth) = cloud(900, 1), cloud(2000, 2)
    index = Index.build(points[:300], labels[:300] % 2)
    before = index.classify(queries)
    for start in range(300, 900, 50):
        index.add(points[start : start + 50], np.arange(50) % 25 + 2)  # noise
        assert index.classify(queries[:1]).confidence.shape == (1,)
    index.remove(np.arange(300))
    assert index.classify(queries).confidence.mean() < 0.1
    assert before.confidence.mean() == pytest.approx((before.labels == truth % 2).mean(), abs=0.06)


def test_votes_keep_their_chances_when_pickled_and_top_is_checked():
    index = Index.build(*cloud(100, 1))
    votes = index.classify(cloud(7, 2)[0])
    assert_same_votes(pickle.loads(pickle.dumps(votes)), votes)
    np.testing.assert_array_equal(votes.top(1), (votes.labels[:, None], votes.confidence[:, None]))
    assert votes.top(99)[0].shape == (7, len(index.classes))
    nothing = index.classify(np.empty((0, 32)))
    assert (nothing.confidence.shape, nothing.top(2)[1].shape) == ((0,), (0, 2))
    with pytest.raises(InvalidInputError, match="n must be"):
        votes.top(0)


def test_a_learned_index_owns_its_features_and_names_bad_ones():
    points, labels = cloud(100, 1)
    index, first = Index.build(points, labels, learn=True), points[0].copy()
    points[0], points[7, 3] = 0, np.inf
    np.testing.assert_array_equal(index.vectors_of(0), first)
    for call in (
        index.classify,
        index.prepare,
        lambda bad: index.add(bad, labels),
        lambda bad: Index.build(bad, labels, learn=True),
    ):
        with pytest.raises(InvalidInputError, match="row 7"):
            call(points)


def test_an_audit_sees_past_a_metric_that_has_learned_the_wrong_labels():
    train = load_sample()[:400]
    labels = np.where(np.arange(400) < 20, np.roll(train.labels, 1), train.labels)
    learned, plain = (Index.build(train.images, labels, features="gradients", learn=learn) for learn in (True, False))
    assert audit(learned) == audit(plain)


def test_reject_keeps_ordinary_images_known_while_few_classes_have_a_second_reference():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(12, 40))
    first, queries = (centres + 0.4 * rng.normal(size=(12, 40)) for _ in range(2))
    index = Index.build(first, np.arange(12), learn=True, reject=0.05)
    index.add(first[:2] + 0.05 * rng.normal(size=(2, 40)), [0, 1])  # second shots of the same scenes
    assert index.classify(queries).known.mean() > 0.8


def test_the_metric_of_classes_that_are_gone_does_not_outlive_them():
    (points, classes), (queries, _) = cloud(300, 1), cloud(50, 2)
    firsts = np.unique(classes, return_index=True)[1]
    index = Index.build(points[classes < 2], classes[classes < 2], learn=True)
    index.remove(index.ids)
    index.add(points[firsts], classes[firsts])
    fresh = Index.build(points[firsts], classes[firsts], learn=True)
    np.testing.assert_allclose(index.search(queries).distances, fresh.search(queries).distances, atol=1e-5)


def test_a_filter_that_leaves_one_reference_of_each_class_keeps_an_honest_confidence():
    rng = np.random.default_rng(0)
    means, classes = rng.normal(size=(30, 32)), np.arange(600) % 30
    points, queries = (means[classes] + rng.normal(size=(600, 32)) * 0.6 for _ in range(2))
    votes = Index.build(points, classes, attributes={"store": np.arange(600) // 30}, k=1).classify(
        queries, where={"store": 3}
    )
    assert votes.confidence.mean() == pytest.approx((votes.labels == classes).mean(), abs=0.1)
