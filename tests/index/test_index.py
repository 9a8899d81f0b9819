import copy
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest

from nearvote.contract import InvalidInputError, LimitError, NotFoundError
from nearvote.index import Index, building
from tests import oracle

POINTS = [[1.0, 1.1], [1.0, 1.0], [0.9, 1.0], [0.0, 0.0], [0.0, 0.1], [0.1, 0.0]]
LABELS = ["A", "A", "A", "B", "B", "B"]
IMAGES = np.random.default_rng(0).integers(256, size=(60, 6, 5), dtype=np.uint8)
DIGITS = np.arange(60) % 4


def test_six_points_as_plain_lists():
    votes = Index.build(POINTS, LABELS).classify([[0.2, 0.1], [0.8, 1.1]], k=3)
    assert votes.labels.tolist() == ["B", "A"]
    assert votes.probabilities.tolist() == [[0, 1], [1, 0]]
    assert votes.neighbors.ids.tolist() == [[5, 4, 3], [2, 0, 1]]
    assert votes.neighbors.labels.tolist() == [["B"] * 3, ["A"] * 3]
    assert votes.known.all()


@pytest.mark.parametrize("kind", ["auto", "flat", "ivf", "sieve"])
@pytest.mark.parametrize("metric", ["l2", "l1", "cosine"])
def test_search_equals_brute_force_with_string_labels(kind, metric):
    labels = np.array(["猫", "007", "NA", "é"])[DIGITS]
    index = Index.build(IMAGES[:50], labels[:50], metric=metric, kind=kind)
    ids, distances = oracle.nearest(IMAGES[:50], IMAGES[50:], 7, metric)

    found = index.search(IMAGES[50:], 7, recall=1)

    np.testing.assert_array_equal(found.ids, ids)
    np.testing.assert_allclose(found.distances, distances, rtol=1e-12)
    np.testing.assert_array_equal(found.labels, labels[ids])
    assert found.names is None
    assert found.version == index.version


def test_info_describes_the_index(caplog):
    with caplog.at_level(logging.INFO, "nearvote"):
        info = Index.build(IMAGES[:58], DIGITS[:58], metric="l1", k=3, weights="distance").info()
    assert (info.count, info.classes, info.class_sizes, info.shape) == (58, (0, 1, 2, 3), (15, 15, 14, 14), (6, 5))
    assert (info.metric, info.normalize, info.features, info.shards) == ("l1", "center", "pixels", 1)
    assert (info.k, info.weights, info.ties, info.recall, info.max_distance) == (3, "distance", "nearest", 1, None)
    assert info.kind in ("flat", "sieve")
    assert f"the {info.kind} kind" in caplog.text


def test_defaults_follow_the_metric_and_the_kind():
    assert Index.build(IMAGES, DIGITS, metric="cosine").info().normalize == "none"
    assert Index.build(IMAGES, DIGITS, kind="ivf").info().recall == 0.99
    assert Index.build(IMAGES, DIGITS, kind=None, k=None, metric=None).info().k == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "L2"}, "l2, l1, cosine, not 'L2'"),
        ({"kind": "hnsw"}, "auto, flat, ivf, sieve"),
        ({"normalize": True}, "normalize must be one of"),
        ({"k": 0}, "k must be a whole number"),
        ({"k": 61}, "61.* 60 references"),
        ({"weights": "softmax"}, "needs the cosine metric"),
        ({"nlist": 4}, "nlist is for kind='ivf'"),
        ({"shards": 61}, "60 references can't fill 61"),
        ({"reject": 5}, "below 1, such as 0.05"),
        ({"reject": 0.1, "max_distance": 3}, "either reject or max_distance"),
        ({"grayscale": "no"}, "True or False"),
        ({"threads": 0}, "threads"),
        ({"n_neighbors": 3}, "no option 'n_neighbors'"),
    ],
)
def test_wrong_build_options_are_named(options, message):
    with pytest.raises(InvalidInputError, match=message):
        Index.build(IMAGES, DIGITS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 61}, "61.* 60 references"),
        ({"k": 1.0}, "whole number"),
        ({"k": True}, "whole number"),
        ({"k": [3]}, "whole number"),
        ({"recall": 0}, "above 0 and at most 1"),
        ({"recall": 99}, "above 0 and at most 1"),
        ({"recall": float("nan")}, "above 0 and at most 1"),
        ({"max_distance": -1}, "from 0"),
        ({"max_distance": 10**400}, "from 0"),
        ({"ties": "random"}, "nearest, lowest"),
        ({"nprobe": 2}, "for ivf indexes"),
        ({"metric": "l1"}, "no option 'metric'"),
    ],
)
def test_wrong_request_options_are_named(options, message):
    index = Index.build(IMAGES, DIGITS)
    index.classify(IMAGES[0], k=1)
    with pytest.raises(InvalidInputError, match=message):
        index.classify(IMAGES[0], **options)


def test_nprobe_and_recall_exclude_each_other():
    index = Index.build(IMAGES, DIGITS, kind="ivf", nlist=6)
    assert (index.search(IMAGES, 30, nprobe=1).ids >= 0).all()
    with pytest.raises(InvalidInputError, match="either recall or nprobe"):
        index.search(IMAGES, nprobe=1, recall=0.9)


def test_an_index_smaller_than_its_default_k_uses_all_that_it_has():
    index = Index.build(IMAGES[:3], DIGITS[:3])
    index.warm()
    assert index.classify(IMAGES[1], k=1).labels == [1]
    with pytest.raises(InvalidInputError, match=r"k is 5.* 3 references"):
        index.classify(IMAGES[1], k=5)
    assert index.classify(IMAGES[1]).neighbors.ids.shape == (1, 3)


def test_one_number_is_no_batch():
    with pytest.raises(InvalidInputError, match="one number"):
        Index.build(3.0, [])


def test_the_shard_limit_holds_for_build_and_add(monkeypatch):
    monkeypatch.setattr(building, "MAX_SHARD_SIZE", 50)
    with pytest.raises(LimitError, match="50 references at most, not 60"):
        Index.build(IMAGES, DIGITS)
    with pytest.raises(LimitError, match="not 51"):
        Index.build(IMAGES[:50], DIGITS[:50]).add(IMAGES[50], [0])
    assert len(Index.build(IMAGES, DIGITS, shards=2)) == 60


@pytest.mark.parametrize("shards", [1, 2])
def test_an_index_pickles_and_its_copies_change_apart(shards):
    index = Index.build(IMAGES, DIGITS, shards=shards)
    for other in copy.copy(index), pickle.loads(pickle.dumps(index)):
        np.testing.assert_array_equal(other.search(IMAGES).ids, index.search(IMAGES).ids)
        other.set(k=2)
    assert index.info().k == 5


def test_the_index_keeps_its_own_copy():
    images, labels = IMAGES.copy(), DIGITS.copy()
    index = Index.build(images, labels)
    images[:], labels[:] = 0, 9
    votes = index.classify(IMAGES, 1)
    np.testing.assert_array_equal(votes.labels, DIGITS)
    with pytest.raises(ValueError, match="read-only"):
        votes.classes[0] = 7


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([[3], [-1]], np.int8), [3, -1]),
        ([3.0, 1.0], [3, 1]),
        ([2**62 + 1, 2**62], [2**62 + 1, 2**62]),
        (range(2), [0, 1]),
        (["007", "7"], ["007", "7"]),
        (np.array(["b", "a"], object), ["b", "a"]),
        (np.array(["b", "a"], np.dtypes.StringDType()), ["b", "a"]),
        ([b"cat", "猫".encode()], ["cat", "猫"]),
        ([np.array(4), np.array(2)], [4, 2]),
    ],
)
def test_labels_come_back_as_they_went_in(labels, expected):
    result = Index.build(IMAGES[:2], labels, k=1).classify(IMAGES[:2]).labels.tolist()
    assert result == expected
    assert type(result[0]) is type(expected[0])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([1], "2 images and 1 labels"),
        (np.eye(2), r"labels of shape \(2, 2\)"),
        ([1, "a"], "row 1 has 'a'"),
        (["a", None], "row 1 has None"),
        (["a", float("nan")], "row 1 has nan"),
        ([1, 0.5], "row 1 has 0.5"),
        ([1, float("nan")], "row 1 has nan"),
        (np.array([1, 2**63], np.uint64), "64-bit"),
        ([1, 2**70], "integers or strings"),
        (["a", "a\0"], "NUL"),
        (["a", "b" * 1001], "1,001 characters"),
    ],
)
def test_wrong_labels_are_named(labels, message):
    with pytest.raises(InvalidInputError, match=message):
        Index.build(IMAGES[:2], labels)


def test_neighbours_come_back_with_their_names(tmp_path):
    names = ["猫/1.png", Path("dog/2.png"), 77, "bad\udcff.png"]
    Index.build(IMAGES[:4], DIGITS[:4], names=names).save(tmp_path)
    index = Index.open(tmp_path)
    expected = ["猫/1.png", "dog/2.png", "77", "bad\\udcff.png"]
    assert index.search(IMAGES[:4], 1).names[:, 0].tolist() == expected
    assert index.names_of(index.ids).tolist() == expected
    with pytest.raises(InvalidInputError, match="4 images and 3 names"):
        Index.build(IMAGES[:4], DIGITS[:4], names=names[:3])


def test_references_can_be_read_back():
    index = Index.build(IMAGES, DIGITS)
    ids = np.array([[5, 0], [59, 5]])
    np.testing.assert_array_equal(index.images_of(ids), IMAGES[ids])
    np.testing.assert_array_equal(index.labels_of(ids), DIGITS[ids])
    assert index.vectors_of([]).shape == (0, 30)
    assert Index.build(POINTS, LABELS).images_of([0]) is None
    for wrong in (60, -1):
        with pytest.raises(NotFoundError, match=f"id {wrong}"):
            index.labels_of([1, wrong])


def test_a_reference_is_left_out_of_its_own_result_by_id():
    images = np.concatenate([np.repeat(IMAGES[:1], 6, axis=0), IMAGES[1:20]])
    index = Index.build(images, DIGITS[:25])
    table = oracle.distances(images, images, "l2")
    np.fill_diagonal(table, np.inf)

    found = index.search_references(index.ids, index.resolve(3))

    np.testing.assert_array_equal(found.ids, np.argsort(table, axis=1, kind="stable")[:, :3])
    with pytest.raises(InvalidInputError, match="only 24 others"):
        index.search_references([0], index.resolve(25))
