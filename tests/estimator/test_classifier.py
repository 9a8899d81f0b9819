import inspect
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn import neighbors
from sklearn.datasets import load_digits, load_wine
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearvote.contract import InvalidInputError
from nearvote.estimator import KNeighborsClassifier
from tests import oracle

METRICS = [{}, {"p": 1}, {"metric": "cosine"}, {"metric": "cityblock"}, {"metric": "l2", "p": 1}]


def both(samples, labels, **parameters):
    return (kind(**parameters).fit(samples, labels) for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier))


def blobs(count=60, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 5)), rng.integers(0, 3, count)


@parametrize_with_checks([KNeighborsClassifier(), KNeighborsClassifier(p=1, weights="distance")])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_the_parameters_and_their_defaults_are_scikit_learns():
    def described(kind):
        return [(item.name, item.kind, item.default) for item in inspect.signature(kind).parameters.values()]

    assert described(KNeighborsClassifier) == described(neighbors.KNeighborsClassifier)


@given(
    st.integers(0, 2**16),
    st.integers(1, 12),
    st.sampled_from(METRICS),
    st.sampled_from(["uniform", "distance", None, lambda distances: np.exp(-distances)]),
)
def test_answers_match_scikit_learns(seed, k, metric, weights):
    (samples, labels), (queries, _) = blobs(seed=seed), blobs(20, seed + 1)
    ours, theirs = both(samples, labels * 7 - 7, n_neighbors=k, weights=weights, **metric)
    for asked in (queries, None):
        np.testing.assert_array_equal(ours.predict(asked), theirs.predict(asked))  # tied votes included
        np.testing.assert_allclose(ours.predict_proba(asked), theirs.predict_proba(asked), atol=1e-9)
        np.testing.assert_allclose(ours.kneighbors(asked), theirs.kneighbors(asked), atol=1e-9)


@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
def test_infinite_weights_vote_as_in_scikit_learn():
    samples, labels = blobs()
    samples = np.rint(samples[:, :2])  # many copies, with rival labels
    queries = np.vstack([samples, samples[:10] + 0.123])
    ours, theirs = both(samples, labels, n_neighbors=60, weights=lambda distances: 1 / distances)
    np.testing.assert_array_equal(ours.predict(queries), theirs.predict(queries))
    shares, expected = ours.predict_proba(queries), theirs.predict_proba(queries)
    infinite = np.isnan(expected)  # scikit-learn divides infinity by itself
    expected = np.where(infinite, 1 / np.maximum(infinite.sum(axis=1, keepdims=True), 1), expected)
    np.testing.assert_allclose(shares, expected)


def test_the_number_of_neighbours_may_be_left_to_each_call():
    samples, labels = blobs()
    ours, theirs = both(samples, labels, n_neighbors=None)
    np.testing.assert_allclose(ours.kneighbors(samples, 3), theirs.kneighbors(samples, 3), atol=1e-7)
    with pytest.raises(InvalidInputError, match="n_neighbors must be"):
        ours.predict(samples)


@pytest.mark.parametrize("mode", ["connectivity", "distance"])
def test_the_graph_matches_scikit_learns(mode):
    ours, theirs = (model.kneighbors_graph(n_neighbors=3, mode=mode) for model in both(*blobs()))
    assert type(ours) is type(theirs)
    np.testing.assert_allclose(ours.toarray(), theirs.toarray())


def test_fitted_attributes_match_scikit_learns():
    ours, theirs = both(*blobs(), p=1)
    for name in (name for name in vars(theirs) if name.endswith("_")):
        np.testing.assert_equal(getattr(ours, name), getattr(theirs, name))


def test_several_outputs_match_scikit_learns():
    samples, labels = blobs()
    ours, theirs = both(samples, np.stack([labels, labels[::-1] % 2], axis=1), weights="distance")
    np.testing.assert_array_equal(ours.predict(samples + 0.1), theirs.predict(samples + 0.1))
    for our_shares, their_shares in zip(ours.predict_proba(samples), theirs.predict_proba(samples), strict=True):
        np.testing.assert_allclose(our_shares, their_shares)


def test_string_labels_work_with_l1():
    samples, labels = blobs()
    names = np.array(["ant", "bee", "猫"])
    by_name = KNeighborsClassifier(p=1, algorithm="brute").fit(samples, names[labels]).predict(samples)
    by_number = neighbors.KNeighborsClassifier(p=1).fit(samples, labels).predict(samples)
    np.testing.assert_array_equal(by_name, names[by_number])


@pytest.mark.parametrize(("p", "metric"), [(1, "l1"), (2, "l2")])
def test_bytes_neither_wrap_around_nor_lose_ties(p, metric):
    digits = load_digits()
    pixels = (digits.data * 15).astype(np.uint8)
    distances, rows = KNeighborsClassifier(p=p).fit(pixels[100:], digits.target[100:]).kneighbors(pixels[:100])
    np.testing.assert_array_equal((rows, distances), oracle.nearest(pixels[100:], pixels[:100], 5, metric))


def test_a_sample_is_not_its_own_neighbour_even_among_copies():
    rows = KNeighborsClassifier(2).fit(np.ones((6, 3)), [0, 1] * 3).kneighbors(return_distance=False)
    assert rows.tolist() == [[1, 2], [0, 2]] + [[0, 1]] * 4


def test_a_grid_search_over_a_pipeline_scores_as_scikit_learn_does():
    grid = {"kneighborsclassifier__n_neighbors": [1, 4, 9], "kneighborsclassifier__p": [1, 2]}
    ours, theirs = (
        GridSearchCV(make_pipeline(StandardScaler(), kind()), grid).fit(*load_wine(return_X_y=True))
        for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier)
    )
    np.testing.assert_array_equal(ours.cv_results_["mean_test_score"], theirs.cv_results_["mean_test_score"])


@pytest.mark.parametrize("count", [60, 6000])
def test_a_pickle_answers_alike(count):
    (samples, labels), (queries, _) = blobs(count), blobs(30, 1)
    model = KNeighborsClassifier().fit(samples, labels)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).kneighbors(queries), model.kneighbors(queries))


def test_changing_the_callers_array_changes_no_answer():
    (samples, labels), (queries, _) = blobs(), blobs(30, 1)
    model = KNeighborsClassifier().fit(samples, labels)
    before = model.kneighbors(queries)
    samples[:] = 0
    np.testing.assert_array_equal(model.kneighbors(queries), before)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"p": 3}, "p=1 or p=2"),
        ({"metric_params": {"p": 3}}, "p=1 or p=2"),
        ({"metric": "precomputed"}, "euclidean"),
        ({"metric": np.dot}, "euclidean"),
        ({"metric_params": {"w": [1, 2, 3, 4, 5]}}, r"metric_params\['w'\]"),
        ({"weights": "softmax"}, "weights must be"),
        ({"weights": np.zeros_like}, "only zeros"),
        ({"weights": np.negative}, "from 0"),
        ({"algorithm": "annoy"}, "algorithm must be"),
        ({"n_neighbors": 0}, "n_neighbors must be"),
        ({"n_neighbors": 61}, "61, and there are only 60"),
        ({"n_jobs": 0}, "n_jobs must be"),
    ],
)
def test_what_is_not_supported_is_named(parameters, message):
    samples, labels = blobs()
    with pytest.raises(InvalidInputError, match=message):
        KNeighborsClassifier(**parameters).fit(samples, labels).predict(samples)


def test_sparse_samples_are_refused():
    samples, labels = blobs()
    with pytest.raises(TypeError, match="dense data is required"):
        KNeighborsClassifier().fit(sparse.csr_array(samples), labels)


def test_a_failed_fit_leaves_it_unfitted():
    samples, labels = blobs()
    model = KNeighborsClassifier()
    with pytest.raises(InvalidInputError, match="row 0"):
        model.fit(samples * 1e30, labels)
    with pytest.raises(NotFittedError):
        model.predict(samples)
