import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold, ShuffleSplit, StratifiedKFold, StratifiedShuffleSplit, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from nearvote.analysis.tuning.folds import Splitting
from nearvote.contract import InvalidInputError
from nearvote.datasets import Dataset, load, load_sample
from nearvote.features.gradients import Gradients
from nearvote.index import Index, build_tuned, tune
from tests import oracle
from tests.voting.scenes import cloud, shots

CIFAR_KS = [1, 3, 5, 8, 10, 12, 15, 20, 50, 100]
CIFAR_CORRECT = [
    [291, 269, 275, 290, 289, 296, 287, 287, 285, 283],
    [313, 299, 312, 313, 313, 320, 325, 327, 301, 285],
    [294, 290, 301, 315, 320, 324, 317, 309, 294, 279],
    [275, 278, 314, 320, 323, 332, 319, 307, 290, 285],
    [308, 296, 309, 310, 313, 318, 321, 306, 293, 277],
]
SCALERS = {
    "none": None,
    "center": StandardScaler(with_std=False),
    "minmax": MinMaxScaler(),
    "standardize": StandardScaler(),
}


def blobs(count=90, seed=0):
    """Overlapping classes with outliers, so that a normalisation fitted on the wrong rows changes the scores."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) % 3)
    return (rng.standard_t(2, (count, 4)) + labels[:, None]) * [1, 10, 0.1, 3], labels


def scikit_learns_scores(trial, vectors, labels, splitter):
    model = KNeighborsClassifier(trial.k, weights=trial.weights, metric=trial.metric)
    return cross_val_score(make_pipeline(SCALERS[trial.normalize], model), vectors, labels, cv=splitter)


def grid_of(tuning, *names):
    return [tuple(getattr(trial, name) for name in names) for trial in tuning.trials]


def test_the_cifar_cross_validation_table(data_dir):
    train = load(data_dir / "cifar-10-batches-py", limit=5000)
    tuning = tune(train.images, train.labels, k=CIFAR_KS, metric="l1", ties="lowest", contiguous=True)
    assert [trial.k for trial in tuning.trials] == CIFAR_KS
    assert [trial.fold_accuracy for trial in tuning.trials] == [
        tuple(row) for row in np.transpose(CIFAR_CORRECT) / 1000
    ]
    assert (tuning.best.k, tuning.fold_sizes) == (12, (1000,) * 5)


@given(
    st.integers(0, 2**16),
    st.sampled_from(["l1", "l2", "cosine"]),
    st.sampled_from(list(SCALERS)),
    st.sampled_from(["uniform", "distance"]),
    st.sampled_from(["stratified", "contiguous", "holdout"]),
)
def test_scores_match_a_scikit_learn_pipeline_fitted_inside_each_fold(seed, metric, normalize, weights, splitting):
    vectors, labels = blobs(61, seed)
    options, splitter = {
        "stratified": ({"folds": 3}, StratifiedKFold(3, shuffle=True, random_state=seed)),
        "contiguous": ({"folds": 3, "contiguous": True}, KFold(3)),
        "holdout": ({"holdout": 0.3}, StratifiedShuffleSplit(1, test_size=0.3, random_state=seed)),
    }[splitting]
    grid = {"k": [2, 9], "metric": metric, "normalize": normalize, "weights": weights}
    for trial in tune(vectors, labels, **grid, ties="lowest", seed=seed, **options).trials:
        np.testing.assert_allclose(trial.fold_accuracy, scikit_learns_scores(trial, vectors, labels, splitter))


@given(st.integers(0, 2**16), st.integers(1, 40), st.sampled_from([0, 3, 1000]))
def test_a_folds_neighbours_are_exact_however_its_own_rows_crowd_them(seed, k, drift):
    rng = np.random.default_rng(seed)
    vectors, labels = rng.integers(0, 4, (120, 3)), rng.integers(0, 3, 120)  # many equal distances
    vectors[:, 0] += np.arange(120) * drift // 120
    expected = []
    for references, scored in KFold(3).split(vectors):
        voters = labels[references][oracle.nearest(vectors[references], vectors[scored], k, "l1")[0]]
        expected.append(np.mean([np.bincount(row).argmax() for row in voters] == labels[scored]))
    tuning = tune(vectors, labels, k=k, metric="l1", weights="uniform", ties="lowest", folds=3, contiguous=True)
    assert tuning.best.fold_accuracy == tuple(expected)


@pytest.mark.parametrize("balance", [False, True])
def test_the_winner_scores_the_same_once_built(balance):
    vectors, labels = blobs(300)
    labels = np.array(["rare", "common", "common"])[labels]
    tuning = tune(vectors, labels, holdout=0.25, contiguous=True, balance=balance)
    for trial in (tuning.best, *tuning.trials[::5]):
        options = dataclasses.replace(tuning, trials=(trial,)).build_options
        votes = Index.build(vectors[:225], labels[:225], **options).classify(vectors[225:])
        assert trial.fold_accuracy == (np.mean(votes.labels == labels[225:]),)
    assert tuning.best.mean == max(trial.mean for trial in tuning.trials)


def test_with_no_grid_every_metric_and_weighting_is_tried():
    pairs = set(grid_of(tune(*blobs()), "metric", "weights"))
    plain = {(metric, weights) for metric in ("l2", "l1", "cosine") for weights in ("uniform", "distance")}
    assert pairs == plain | {("cosine", "softmax")}


def test_a_listed_grid_gets_nothing_added():
    tuning = tune(*blobs(), k=np.array([3, 1, 3]), metric=("l1", "cosine"))
    assert grid_of(tuning, "metric", "normalize", "weights", "k") == [
        ("l1", "center", "uniform", 1),
        ("l1", "center", "uniform", 3),
        ("cosine", "none", "uniform", 1),
        ("cosine", "none", "uniform", 3),
    ]
    row = json.loads(json.dumps(dataclasses.asdict(tuning.best)))
    assert list(row) == [
        "k",
        "metric",
        "weights",
        "normalize",
        "features",
        "fold_accuracy",
        "learn",
        "cautious_accuracy",
    ]
    assert tuning.best.spread == pytest.approx(np.std(row["fold_accuracy"]))


def test_a_k_past_a_folds_references_is_left_out_with_a_message(caplog):
    assert grid_of(tune(*blobs(30), k=[1, 24, 25, 100]), "k") == [(1,), (24,)]
    assert "k = 25, 100: a fold has only 24 references" in caplog.text


def test_softmax_is_left_out_of_other_metrics_with_a_message(caplog):
    tuning = tune(*blobs(), k=3, metric=["l2", "cosine"], weights=["uniform", "softmax"])
    assert grid_of(tuning, "metric", "weights") == [("l2", "uniform"), ("cosine", "uniform"), ("cosine", "softmax")]
    assert "softmax weights for l2" in caplog.text


def test_features_are_an_axis_and_deskew_goes_to_gradients():
    sample = load_sample()
    tuning = tune(sample.images[:300], sample.labels[:300], k=5, features=["pixels", "gradients"], deskew=True)
    assert grid_of(tuning, "features", "learn") == [("pixels", False), ("gradients", False), ("gradients", True)]
    assert (tuning.build_options["features"], tuning.build_options["deskew"]) == ("gradients", True)


def test_a_sample_of_queries_is_seeded_and_votes_among_all_references():
    vectors, labels = np.arange(200.0)[:, None], np.arange(200) // 4
    first, again, other = (tune(*blobs(300), k=[1, 5], queries=52, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert first.fold_sizes == (11, 11, 10, 10, 10)
    # Each class is a tight cluster of 4, so a query is right only if its class's other rows are references.
    assert tune(vectors + 100 * labels[:, None], labels, k=1, metric="l2", folds=4, queries=8).best.mean == 1
    assert tune(vectors, labels, k=1, folds=4, queries=1000).fold_sizes == (50,) * 4


def test_classes_too_small_to_stratify_still_tune(caplog):
    vectors, labels = blobs(20)
    labels[0] = 9
    assert sum(tune(vectors, labels).fold_sizes) == sum(tune(vectors, np.arange(20) // 2).fold_sizes) == 20
    assert "no reference of their class" in caplog.text
    trial = tune(vectors, labels, k=1, metric="l2", holdout=0.5).trials[0]
    expected = scikit_learns_scores(trial, vectors, labels, ShuffleSplit(1, test_size=0.5, random_state=0))
    np.testing.assert_allclose(trial.fold_accuracy, expected)


@pytest.mark.parametrize("copies", [1, 2], ids=["sorted", "two sorted parts"])
def test_contiguous_folds_of_sorted_data_are_blocks_within_each_class(copies, caplog):
    vectors, labels = blobs(100)
    order = np.concatenate([part[np.argsort(labels[part])] for part in np.split(np.arange(100), copies)])
    vectors, labels = vectors[order], labels[order]
    trial = tune(vectors, labels, k=1, metric="l2", folds=4, contiguous=True).trials[0]
    np.testing.assert_allclose(trial.fold_accuracy, scikit_learns_scores(trial, vectors, labels, StratifiedKFold(4)))
    assert not caplog.text


def test_a_contiguous_holdout_of_sorted_data_is_the_end_of_each_class():
    labels = np.repeat([0, 1, 2], [8, 4, 12])
    (fold,) = Splitting(holdout=0.25, contiguous=True).split(labels, np.arange(24)[:, None])
    assert fold.scored.tolist() == [6, 7, 11, 21, 22, 23]


def test_a_nan_is_named_by_its_row_in_the_whole_set():
    vectors, labels = blobs()
    vectors[77, 2] = np.nan
    with pytest.raises(InvalidInputError, match="row 77"):
        tune(vectors, labels)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": [73, 80]}, "73 or more, and a fold has only 72"),
        ({"k": [0, 1]}, "k must be"),
        ({"k": []}, "at least one value"),
        ({"metric": ["l2", "l3"]}, "metric must be"),
        ({"weights": "heavy"}, "weights must be"),
        ({"metric": "l1", "weights": "softmax"}, "needs the cosine"),
        ({"folds": 1}, "folds must be"),
        ({"folds": 91}, "91 folds need"),
        ({"folds": 3, "holdout": 0.2}, "either folds or holdout"),
        ({"holdout": 20}, "holdout must be"),
        ({"holdout": 0.999}, "leaves no references"),
        ({"queries": 3}, "queries must be a whole number from 5"),
        ({"seed": -1}, "seed must be"),
        ({"learn": "yes"}, "learn must be"),
        ({"effort": "fast"}, "effort goes with"),
        ({"groups": [1, 2]}, "one value for each of the 90"),
        ({"groups": [1] * 90}, "one group"),
        ({"groups": range(90), "contiguous": True}, "groups decide"),
        ({"validate": blobs(9), "folds": 3}, "in place of folds"),
        ({"validate": (blobs(9)[0], [7] * 9)}, "No image in validate"),
        ({"validate": "val"}, "takes a data set"),
        ({"deskew": True}, "deskew goes with"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InvalidInputError, match=message):
        tune(*blobs(), **options)


def test_an_empty_set_is_named():
    with pytest.raises(InvalidInputError, match="holds 0"):
        tune([], [])


def test_build_tuned_stores_the_winner_and_extracts_features_once(tmp_path, monkeypatch):
    sample, extracted, extract = load_sample(), [], Gradients.__call__
    images, labels = sample.images[:500], sample.labels[:500]
    expected = tune(images, labels, features="gradients", metric="l1", ties="lowest")

    def counting(self, images, threads):
        extracted.append(len(images))
        return extract(self, images, threads)

    monkeypatch.setattr(Gradients, "__call__", counting)
    index, tuning = build_tuned(images, labels, names=range(500), features="gradients", metric="l1", ties="lowest")
    assert (tuning, extracted) == (expected, [500])
    index.save(tmp_path)
    info = Index.open(tmp_path).info()
    assert (info.k, info.weights, info.metric, info.ties) == (tuning.best.k, tuning.best.weights, "l1", "lowest")
    assert info.learned == tuning.best.learn
    assert index.search(images[3], k=1).names.item() == "3"


@pytest.mark.parametrize("splitting", [{}, {"holdout": 0.5}, {"contiguous": True}])
def test_no_image_is_labelled_by_its_own_copy(splitting):
    rng = np.random.default_rng(0)
    images, labels = rng.integers(256, size=(200, 16), dtype=np.uint8), rng.integers(10, size=200)
    once = tune(images, labels, k=1, metric="l2", weights="uniform", **splitting)
    twice = tune(np.tile(images, (2, 1)), np.tile(labels, 2), k=1, metric="l2", weights="uniform", **splitting)
    assert twice.best.fold_accuracy == once.best.fold_accuracy
    assert twice.best.mean < 0.2


def test_repeated_shots_show_two_figures_and_the_cautious_one_decides():
    vectors, labels, _ = shots(240, 1)
    grid = {"k": [1, 50], "metric": "l2", "weights": "uniform"}
    tuning, shuffled = tune(vectors, labels, **grid), tune(vectors, labels, **grid, shuffled=True)
    assert grid_of(tuning, "fold_accuracy") == grid_of(shuffled, "fold_accuracy")
    assert (shuffled.best.k, shuffled.best.cautious_accuracy) == (1, ())
    queries, truth = cloud(2000, 2)
    on_new = {k: (Index.build(vectors, labels).classify(queries, k).labels == truth).mean() for k in grid["k"]}
    assert tuning.best.k == max(on_new, key=on_new.get) == 50
    assert tuning.trials[0].cautious < on_new[1] + 0.05 < 0.8 < tuning.trials[0].mean


def test_named_groups_stay_whole():
    vectors, labels, groups = shots(60, 1)
    named = [f"scene {group}" for group in groups]
    for fold in Splitting().split_groups(labels, groups):
        assert not set(groups[fold.scored]) & set(groups[fold.references])
    given = tune(vectors, labels, k=1, metric="l2", groups=named)
    assert given == tune(Dataset(vectors, labels, groups=np.array(named)), k=1, metric="l2")
    assert (given.scheme, sum(given.fold_sizes), given.best.cautious_accuracy) == ("groups", 360, ())
    assert given.best.mean < 0.7


def test_a_val_split_scores_what_the_built_index_would():
    (vectors, labels), validation = cloud(300, 1), Dataset(*cloud(200, 2))
    grid = {"k": [1, 9], "learn": [False, True]}
    tuning = tune(Dataset(vectors, labels, validation=lambda: validation), **grid)
    assert tuning == tune(vectors, labels, validate=(validation.images, validation.labels), **grid)
    assert (tuning.scheme, tuning.fold_sizes) == ("validation", (200,))
    for trial in tuning.trials:
        index = Index.build(vectors, labels, **dataclasses.replace(tuning, trials=(trial,)).build_options)
        assert trial.fold_accuracy == ((index.classify(validation).labels == validation.labels).mean(),)


def test_the_metric_is_learned_inside_each_fold():
    rng = np.random.default_rng(0)
    best = tune(rng.normal(size=(200, 150)), rng.integers(2, size=200), k=5, learn=True).best
    assert best.learn
    assert max(best.mean, best.cautious) < 0.65, "the labels are random"
