from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.special import softmax

from nearvote.features.learning import LearnedMetric
from nearvote.index import Settings
from nearvote.search import Found
from nearvote.voting import Calibration, Evidence, Holdout, Labelled, Tally, gather_evidence, vote
from nearvote.voting.lookalikes import deal, lookalike_groups, repetition
from tests.voting.scenes import MEANS, cloud, shots


def brute_force(points, ids):
    def search(queries, k):
        distances = cdist(queries, points[ids])
        order = distances.argsort(axis=1, kind="stable")[:, :k]
        return Found(ids[order], np.take_along_axis(distances, order, axis=1))

    return search


def calibrated(points, classes, **more):
    ids = np.arange(len(points))
    evidence = gather_evidence(Labelled(ids, classes, points.__getitem__, **more), brute_force(points, ids))
    return evidence, Calibration(evidence, classes, np.bincount(classes))


def top(calibration, search, classes, queries, settings, count=1):
    found, sizes = search(queries, settings.k), np.bincount(classes)
    tally = Tally(classes[found.ids], found.distances, sizes, settings, lambda: calibration)
    return tally.shares().likeliest(tally.chances(), count, len(sizes))


@pytest.mark.parametrize(
    "settings",
    [Settings(k=1), Settings(k=5), Settings(k=20, weights="distance", balance=True), Settings(k=100)],
    ids=str,
)
def test_chances_match_the_true_posterior(settings):
    (points, classes), (queries, _) = cloud(1500, 1), cloud(2000, 2)
    posterior = softmax(-cdist(queries, MEANS, "sqeuclidean") / 2, axis=1)
    labels, chances = top(
        calibrated(points, classes)[1], brute_force(points, np.arange(1500)), classes, queries, settings, 3
    )

    true = np.take_along_axis(posterior, labels, axis=1)
    for third in np.array_split(chances[:, 0].argsort(), 3):
        assert chances[third, 0].mean() == pytest.approx(true[third, 0].mean(), abs=0.05)
    assert chances.sum(axis=1).mean() == pytest.approx(true.sum(axis=1).mean(), abs=0.04)


def test_a_lone_neighbour_is_trusted_less_when_it_is_far():
    def blurred(seed):
        points, classes = cloud(1500, seed)
        return MEANS[classes] + (points - MEANS[classes]) * np.linspace(0.5, 2, 1500)[:, None], classes

    (points, classes), (queries, truth) = blurred(1), blurred(2)
    search = brute_force(points, np.arange(1500))
    labels, chances = top(calibrated(points, classes)[1], search, classes, queries, Settings(k=1))
    for part in (np.s_[:500], np.s_[-500:]):
        assert chances[part].mean() == pytest.approx((labels[:, 0] == truth)[part].mean(), abs=0.07)
    assert chances[:500].mean() > chances[-500:].mean() + 0.3


@pytest.mark.parametrize("source", ["look-alikes", "groups", "holdout"])
def test_repeated_shots_do_not_flatter(source):
    (points, classes, groups), (queries, truth) = shots(96, 1), cloud(2000, 2)
    more = {"groups": {"groups": groups}, "holdout": {"holdout": Holdout(*cloud(600, 3))}}.get(source, {})
    calibration, search = calibrated(points, classes, **more)[1], brute_force(points, np.arange(len(points)))
    labels, chances = top(calibration, search, classes, queries, Settings())
    assert (classes[search(points, 2).ids[:, 1]] == classes).mean() > 0.99, "a twin gives each reference away"
    assert -0.15 < chances.mean() - (labels[:, 0] == truth).mean() < 0.08  # 96 scenes give a score to about 0.05


def test_a_small_held_out_set_that_is_much_harder_prevails_over_the_references():
    def blurred(count, seed):
        points, classes = cloud(count, seed)
        return points, np.where(np.arange(count) % 2, classes, np.roll(classes, 1))

    (points, classes), (queries, truth) = cloud(1500, 1), blurred(2000, 2)
    evidence, calibration = calibrated(points, classes, holdout=Holdout(*blurred(300, 3)))
    labels, chances = top(calibration, brute_force(points, np.arange(1500)), classes, queries, Settings())
    assert (len(evidence.ids), evidence.surest.sum(), evidence.source) == (1800, 300, "the val split")
    assert chances.mean() == pytest.approx((labels[:, 0] == truth).mean(), abs=0.1)
    assert calibration.accuracy(Settings()) == pytest.approx((labels[:, 0] == truth).mean(), abs=0.06)


def test_repetition_is_told_from_clouds_of_any_dimension():
    points, classes, _ = shots(96, 1)
    assert repetition(points.__getitem__, classes) == 1
    points, classes = (np.repeat(column, 25, axis=0) for column in cloud(60, 1))
    bursts = points + np.random.default_rng(0).normal(size=points.shape) * 0.2
    assert repetition(bursts.__getitem__, classes) == 1
    for features in (2, 8, 32):
        points, classes = cloud(600, 1)
        assert repetition(points[:, :features].__getitem__, classes) == 0
        assert repetition(np.tile(points[:, :features], (2, 1)).__getitem__, np.tile(classes, 2)) < 1


@pytest.mark.parametrize("size", [60, 1500])
def test_look_alikes_share_a_fold_and_a_class_spreads_over_all(size):
    rng = np.random.default_rng(0)
    scenes = rng.permutation(np.arange(2 * size) % (10 if size == 60 else 64))
    points, classes = rng.normal(size=(64, 20))[scenes] + rng.normal(size=(2 * size, 20)) * 0.05, scenes % 2
    turns = deal(classes, lookalike_groups(points.__getitem__, classes), 5)
    assert all(len(set(turns[scenes == scene])) == 1 for scene in set(scenes))
    assert all(set(turns[classes == position]) == set(range(5)) for position in (0, 1))


def test_a_metric_never_measures_an_image_that_it_was_fitted_on():
    rng = np.random.default_rng(0)
    points, classes, ids = rng.normal(size=(120, 100)), rng.integers(2, size=120), np.arange(120)

    def fit(kept):
        metric = LearnedMetric.fit(points[kept], classes[kept])
        return lambda queries, k: brute_force(metric(points), kept)(metric(queries), k)

    gather = partial(gather_evidence, Labelled(ids, classes, points.__getitem__), fit(ids))
    leaky, honest = (Calibration(gather(refit), classes, np.bincount(classes)) for refit in (None, fit))
    assert leaky.accuracy(Settings()) > 0.8
    assert honest.accuracy(Settings()) < 0.65


def test_evidence_narrows_to_the_references_that_may_vote():
    (points, classes), (queries, truth) = cloud(1500, 1), cloud(4000, 2)
    evidence, whole = calibrated(points, classes)
    narrow = Calibration(
        Evidence.restore(*evidence.export()), np.where(classes < 3, classes, -1), np.bincount(classes), whole
    )
    search = brute_force(points, np.flatnonzero(classes < 3))
    labels, chances = top(narrow, search, classes, queries[truth < 3], Settings(k=1))
    assert chances.mean() == pytest.approx((labels[:, 0] == truth[truth < 3]).mean(), abs=0.04)
    assert chances.mean() > top(whole, search, classes, queries[truth < 3], Settings(k=1))[1].mean() + 0.1


@given(
    seed=st.integers(0, 2**32),
    count=st.integers(1, 40),
    most_classes=st.integers(1, 40),
    k=st.integers(1, 40),
    weights=st.sampled_from(["uniform", "distance", "softmax"]),
    ties=st.sampled_from(["nearest", "lowest"]),
    scale=st.sampled_from([0, 1e-30, 1, 1e14]),
)
def test_the_likeliest_classes_start_with_the_winner_and_fall(seed, count, most_classes, k, weights, ties, scale):
    rng = np.random.default_rng(seed)
    points, queries = rng.integers(3, size=(count, 2)) * scale, rng.integers(4, size=(20, 2)) * (scale or 1)
    classes = np.unique(rng.integers(most_classes, size=count), return_inverse=True)[1]
    sizes, search = np.bincount(classes), brute_force(points, np.arange(count))
    settings = Settings(k=min(k, count), weights=weights, ties=ties)
    ranked = partial(top, calibrated(points, classes)[1], search, classes, queries, settings)

    (labels, chances), found = ranked(len(sizes)), search(queries, settings.k)

    np.testing.assert_array_equal(labels[:, 0], vote(classes[found.ids], found.distances, sizes, settings))
    assert (np.sort(labels) == np.arange(len(sizes))).all()
    assert (np.diff(chances) <= 0).all()
    assert (chances >= 0).all()
    assert (chances.sum(axis=1) <= 1 + 1e-12).all()
    for ours, theirs in zip(ranked(min(2, len(sizes))), (labels, chances), strict=True):
        np.testing.assert_array_equal(ours, theirs[:, :2])
