import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.neighbors import KNeighborsClassifier

from nearvote.contract import InvalidInputError, LimitError
from nearvote.datasets import load_sample
from nearvote.features import create_extractor
from nearvote.features.learning import LearnedMetric, fitting_rows


def cluttered(sizes, features=40, seed=0):
    """Classes that differ a little everywhere, beneath strong noise in a few directions that all of them share."""
    shared, rng = np.random.default_rng(0), np.random.default_rng(seed)
    means, clutter = shared.normal(size=(len(sizes), features)), shared.normal(size=(4, features))
    classes = np.arange(len(sizes)).repeat(sizes)
    noise = rng.normal(size=(len(classes), features)) + 2 * rng.normal(size=(len(classes), 4)) @ clutter
    return means[classes] + noise, classes


def accuracy(references, classes, queries, truth, k=1):
    return KNeighborsClassifier(k, metric="cosine").fit(references, classes).score(queries, truth)


def test_it_does_as_well_as_linear_discriminant_analysis():
    (points, classes), (queries, truth) = cluttered([40] * 10), cluttered([40] * 10, seed=1)
    metric = LearnedMetric.fit(points, classes)
    learned = accuracy(metric(points), classes, metric(queries), truth)
    assert learned > accuracy(points, classes, queries, truth) + 0.1
    assert learned > LinearDiscriminantAnalysis().fit(points, classes).score(queries, truth) - 0.02


@pytest.mark.parametrize("seen", [True, False], ids=["fitted with it", "added later"])
def test_it_helps_a_class_of_one_reference(seen):
    (points, classes), (queries, truth) = cluttered([30] * 20 + [1] * 5), cluttered([0] * 20 + [40] * 5, seed=1)
    metric = LearnedMetric.fit(points, classes) if seen else LearnedMetric.fit(points[:600], classes[:600])
    assert accuracy(metric(points), classes, metric(queries), truth) > accuracy(points, classes, queries, truth)


@pytest.mark.parametrize("count", [100, 5000], ids=["fewer references than features", "subclasses"])
def test_it_helps_on_clothes(count):
    train, test, extract = load_sample(), load_sample("test"), create_extractor("gradients")
    points, queries, classes = extract(train.images[:count], 1), extract(test.images, 1), train.labels[:count]
    metric = LearnedMetric.fit(points, classes)
    learned = accuracy(metric(points), classes, metric(queries), test.labels, k=5)
    assert learned > accuracy(points, classes, queries, test.labels, k=5)


@settings(max_examples=40, deadline=None)
@given(
    count=st.integers(1, 30),
    features=st.integers(1, 20),
    classes=st.integers(1, 30),
    scale=st.sampled_from([0, 1e-200, 1, 1e14]),
    seed=st.integers(0, 2**32),
)
def test_any_data_gives_the_unit_vectors_of_the_formula(count, features, classes, scale, seed):
    rng = np.random.default_rng(seed)
    points = rng.integers(3, size=(count, features)) * scale
    metric = LearnedMetric.fit(points, rng.integers(classes, size=count))
    queries = rng.normal(size=(5, features)) * (scale or 1)
    expected = np.hstack([(queries - metric.mean) @ metric.matrix, np.full((5, 1), metric.lift)]) / (scale or 1)
    np.testing.assert_allclose(metric(queries), expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-4)


def test_a_vector_is_the_same_in_any_batch_type_or_copy_of_the_metric():
    points = np.random.default_rng(0).integers(256, size=(700, 37), dtype=np.uint8)
    metric = LearnedMetric.fit(points, np.arange(700) % 3)
    stored, arrays = metric.export()
    restored, expected = LearnedMetric.restore(json.loads(json.dumps(stored)), arrays), metric(points, threads=2)
    np.testing.assert_array_equal(np.concatenate([restored(row[None]) for row in points]), expected)
    for dtype in (np.int16, np.float32, np.float64):
        np.testing.assert_array_equal(metric(points.astype(dtype, order="F")), expected)


def test_a_sample_of_many_references_keeps_the_small_classes_whole():
    classes = np.random.default_rng(0).permutation(np.concatenate([np.zeros(200_000, int), np.arange(1, 10_001)]))
    rows = fitting_rows(classes, 4096)
    assert len(rows) < 20_000
    assert len(np.unique(classes[rows])) == 10_001


def test_a_query_far_beyond_the_references_keeps_its_direction():
    points, classes = cluttered([20, 20])
    metric = LearnedMetric.fit(points * 1e-30, classes)
    np.testing.assert_allclose(metric(points * 1e14), metric(points * 1e-15), atol=1e-5)


def test_bad_vectors_are_named():
    points, classes = cluttered([150, 150])
    metric = LearnedMetric.fit(points, classes)
    points[290, 3] = np.nan
    for call in (lambda: metric(points), lambda: LearnedMetric.fit(points, classes)):
        with pytest.raises(InvalidInputError, match="row 290"):
            call()
    with pytest.raises(InvalidInputError, match=r"\(n, 40\)"):
        metric(points[:, :3])
    with pytest.raises(LimitError, match="4,096 features"):
        LearnedMetric.fit(np.zeros((2, 5000)), np.arange(2))
