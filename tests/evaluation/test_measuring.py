from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearvote.client import Client
from nearvote.contract import ConflictError, DatasetError, InvalidInputError
from nearvote.datasets import SAMPLE, Dataset
from nearvote.evaluation import Target, evaluate, summaries
from nearvote.evaluation.answers import at_zero, settings_for, without_own
from nearvote.index import Index
from nearvote.server import running
from tests import oracle
from tests.evaluation.support import plurality, save_pictures

pytestmark = pytest.mark.usefixtures("brief_timing")


@pytest.fixture(scope="module")
def index(clothes):
    return Index.build(clothes[0].images[:1500], clothes[0].labels[:1500], kind="ivf", nlist=40)


def left_out_labels(images, labels, k):
    """Each reference's label by the vote of the others."""
    table = oracle.distances(images, images, "l2")
    np.fill_diagonal(table, np.inf)
    return plurality(labels[np.argsort(table, axis=1, kind="stable")[:, :k]])


def test_figures_equal_brute_force_in_process_and_through_a_server(index, clothes):
    train, test = clothes
    images, truth = test.images[:150], test.labels[:150]
    ids, distances = oracle.nearest(train.images[:1500], images, 5, "l2")
    exact_labels, rough = plurality(train.labels[ids]), index.classify(images, recall=0.8)
    with running({"a": index}) as server, Client(server.address, "a") as client:
        result = evaluate({"here": index, "there": client}, SAMPLE, limit=150, recall=[1, 0.8], concurrency=3)

    assert [(s.target, s.recall) for s in result.settings] == [("here", 0.8), ("here", 1), ("there", 0.8), ("there", 1)]
    for approximate, exact in (result.settings[:2], result.settings[2:]):
        assert (exact.correct, exact.measured_recall, exact.agreement) == ((exact_labels == truth).sum(), 1, 1)
        assert approximate.accuracy == (rough.labels == truth).mean()
        assert approximate.agreement == (rough.labels == exact_labels).mean()
        assert approximate.measured_recall == (rough.neighbors.distances <= distances[:, -1:]).mean() < 1
        assert exact.under_load.calls >= 3
        assert exact.size_bytes == index.info().size_bytes


def test_the_default_is_the_stored_recall_and_flat_has_only_exact_search(index, clothes):
    flat = Index.build(clothes[0].images[:100], clothes[0].labels[:100], kind="flat")
    assert [s.recall for s in evaluate({"a": index, "b": flat}, clothes[1], limit=20).settings] == [0.99, 1]
    assert [s.recall for s in evaluate({"b": flat}, clothes[1], limit=20, recall=[0.5, 0.9]).settings] == [1]


def test_features_taken_once_give_the_answers_of_classify(clothes):
    train, test = clothes
    index = Index.build(train.images[:300], train.labels[:300], features="gradients", max_distance=400)
    votes = index.classify(test.images[:60], k=3, weights="distance")
    (run,) = evaluate({"a": index}, test, limit=60, k=3, weights="distance").runs
    assert run.answers.labels.tolist() == votes.labels.tolist()
    assert run.setting.unknown == np.mean(~votes.known)


@pytest.mark.parametrize("k", [1, 4])
def test_a_source_without_a_test_split_never_scores_a_reference_against_itself(clothes, tmp_path, k):
    images, labels = clothes[0].images[:200], clothes[0].labels[:200]
    np.savez(tmp_path / "all.npz", images=images, labels=labels)
    index = Index.build(images, labels, k=k)
    with running({"a": index}) as server, Client(server.address, "a") as client:
        result = evaluate({"here": index, "there": client}, tmp_path / "all.npz")
    for run in result.runs:
        assert run.answers.labels.tolist() == left_out_labels(images, labels, k).tolist()
    assert "holds 200 of the queries; each was left out" in summaries.method(result)[-1]


def test_a_lone_folder_may_mix_references_and_new_images(clothes, tmp_path):
    images, labels = clothes[0].images[:90], np.unique(clothes[0].labels[:90], return_inverse=True)[1]
    save_pictures(tmp_path, images, labels)
    index = Index.build(images[:60], labels[:60], k=1)
    (run,) = evaluate({"a": index}, tmp_path).runs
    expected = np.concatenate([left_out_labels(images[:60], labels[:60], 1), index.classify(images[60:]).labels])
    assert (run.setting.correct, run.answers.left_out) == ((expected == labels).sum(), 60)


def test_an_index_of_the_test_split_is_not_scored_against_itself_either(clothes):
    images, labels = clothes[1].images[:100], clothes[1].labels[:100]
    (setting,) = evaluate({"a": Index.build(images, labels, k=1)}, SAMPLE, limit=100).settings
    assert setting.correct == (left_out_labels(images, labels, 1) == labels).sum() < 100


def test_a_few_leaks_are_scored_as_published_and_pointed_out(clothes):
    train, test = clothes
    images, labels = (
        np.concatenate([a[:100], b[:3]]) for a, b in [(train.images, test.images), (train.labels, test.labels)]
    )
    index = Index.build(images, labels, k=1)
    result = evaluate({"a": index}, test, limit=50)
    assert result.settings[0].correct == (index.classify(test.images[:50]).labels == test.labels[:50]).sum()
    assert "copies of 3 of the queries" in summaries.method(result)[-1]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2)), min_size=2, max_size=20), st.data())
def test_among_duplicates_the_query_itself_is_the_one_left_out(rows, data):
    points, labels = np.array(rows, np.uint8)[:, :1], np.array(rows)[:, 1]
    names, k = np.array([f"n{row}" for row in range(len(rows))]), data.draw(st.integers(1, len(rows) - 1))
    index = Index.build(points, labels, names=names, k=k)
    info = index.info()
    answers = without_own(
        index, index.search(points, k + 1), Dataset(points, labels, names), info, settings_for(info, {})
    )
    assert answers.labels.tolist() == left_out_labels(points, labels, k).tolist()


def test_labels_are_matched_by_name_when_the_test_set_lacks_classes(index, clothes):
    test = clothes[1]
    rows = np.isin(test.labels, ["Trouser", "Sneaker"])
    (setting,) = evaluate({"a": index}, Dataset(test.images[rows], test.labels[rows])).settings
    assert setting.correct == (index.classify(test.images[rows]).labels == test.labels[rows]).sum() > rows.sum() * 0.7


@pytest.mark.parametrize(
    ("labels", "error", "message"),
    [([1, 2], InvalidInputError, "labels are strings"), (["x", "y"], DatasetError, "shares no label")],
)
def test_foreign_labels_are_an_error(index, clothes, labels, error, message):
    with pytest.raises(error, match=message):
        evaluate({"a": index}, Dataset(clothes[1].images[:2], labels))


@pytest.mark.parametrize(
    "options",
    [{"recall": [0.9, 99]}, {"max_loss": -1}, {"max_loss": np.nan}, {"concurrency": 0}, {"limit": 0}, {"k": 0}],
    ids=str,
)
def test_a_wrong_option_is_named(index, clothes, options):
    with pytest.raises(InvalidInputError, match=f"^{next(iter(options))} "):
        evaluate({"a": index}, clothes[1], **options)


def test_leaving_one_out_needs_more_than_k_references(tmp_path):
    np.savez(tmp_path / "few.npz", images=np.eye(5), labels=range(5))
    with pytest.raises(InvalidInputError, match="4 references to offer, and k is 5"):
        evaluate({"a": Index.build(np.eye(5), range(5))}, tmp_path / "few.npz", k=5)
    assert evaluate({"a": Index.build(np.eye(5), range(5))}, tmp_path / "few.npz").settings[0].k == 4


def test_an_index_that_changes_meanwhile_is_a_conflict(clothes):
    index = Index.build(clothes[0].images[:50], clothes[0].labels[:50])

    class Changing:
        info, search = index.info, index.search

        def classify(self, *arguments, **options):
            index.set(k=3)
            return index.classify(*arguments, **options)

    with pytest.raises(ConflictError, match="changed while"):
        evaluate([Target("a", Changing())], clothes[1], limit=10)


def test_a_limit_on_data_that_is_sorted_by_class_keeps_every_class(index, clothes):
    order = np.argsort(clothes[1].labels, kind="stable")
    result = evaluate({"a": index}, Dataset(clothes[1].images[order], clothes[1].labels[order]), limit=30)
    assert (result.count, len(set(result.runs[0].queries.labels))) == (30, 10)


def test_a_near_photo_under_a_learned_metric_is_not_taken_for_the_query_itself(index):
    info = replace(index.info(), features="facebook/dinov2-small", metric="cosine")
    # The same picture from another device lies within 2% of the length. Its classmates gather at about 0.01.
    distances = np.array([[1 - np.cos(0.02), 0.008, 0.6]])
    assert at_zero(distances, info).tolist() == [[True, False, False]]
