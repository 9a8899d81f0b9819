import itertools
import math
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearvote.contract import ConflictError, InvalidInputError, NotFoundError
from nearvote.datasets import load
from nearvote.index import Index
from tests import oracle

IMAGES = np.random.default_rng(0).integers(256, size=(40, 6, 5), dtype=np.uint8)
LABELS = np.array(["cat", "dog"] * 20)
NAMES = np.array([f"{label}/{row}.png" for row, label in enumerate(LABELS)])

ROWS = {
    "dim": lambda rng, shape: rng.integers(4, size=shape, dtype=np.uint8),
    "bytes": lambda rng, shape: rng.integers(256, size=shape, dtype=np.uint8),
    "extreme": lambda rng, shape: rng.choice(np.array([0, 255], np.uint8), shape),
    "quarters": lambda rng, shape: rng.integers(-2000, 2000, shape) / 4,
    "far": lambda rng, shape: 1e6 + rng.integers(8, size=shape).astype(np.float32),
}
STEPS = st.tuples(st.sampled_from([*ROWS, "remove", "remove", "reopen"]), st.integers(1, 4) | st.integers(1, 60))


@pytest.fixture
def index():
    return Index.build(IMAGES[:30], LABELS[:30], names=NAMES[:30])


@pytest.mark.parametrize("kind", ["flat", "ivf", "sieve"])
@settings(max_examples=25)
@given(
    metric=st.sampled_from(["l2", "l1", "cosine"]),
    start=st.sampled_from(list(ROWS)),
    count=st.sampled_from([1, 9, 300]),
    width=st.sampled_from([1, 5, 70]),
    steps=st.lists(STEPS, min_size=2, max_size=6),
    seed=st.integers(0, 2**32),
)
def test_any_adds_and_removes_equal_brute_force(tmp_path_factory, kind, metric, start, count, width, steps, seed):
    rng = np.random.default_rng(seed)
    rows, labels = ROWS[start](rng, (count, width)), rng.integers(3, size=count)
    index = Index.build(rows, labels, metric=metric, kind=kind, recall=1)
    live = np.ones(count, bool)
    for step, size in steps:
        if step == "remove":
            gone = rng.permutation(np.flatnonzero(live))[: min(size, live.sum() - 1)]
            index.remove(gone)
            live[gone] = False
        elif step == "reopen":
            index.save(folder := tmp_path_factory.mktemp("index"))
            index = Index.open(folder, mmap=size % 2 == 0)
        else:
            more, more_labels = ROWS[step](rng, (size, width)), rng.integers(-size, size, size)
            np.testing.assert_array_equal(index.add(more, more_labels), len(rows) + np.arange(size))
            rows, labels = np.concatenate([rows, more]), np.concatenate([labels, more_labels])
            live = np.concatenate([live, np.ones(size, bool)])

        ids, k = np.flatnonzero(live), min(size, live.sum())
        queries = np.concatenate([rows[rng.integers(len(rows), size=4)], ROWS["bytes"](rng, (2, width))])
        order, distances = oracle.nearest(rows[ids], queries, k, metric)
        found = index.search(queries, k)
        if metric == "cosine":  # whose ties rounding decides, so the ids are judged by their true distances
            true = np.take_along_axis(oracle.distances(rows, queries, metric), found.ids, axis=1)
            np.testing.assert_allclose(true, distances, atol=1e-12)
            assert live[found.ids].all()
        else:
            np.testing.assert_array_equal(found.ids, ids[order])
        np.testing.assert_allclose(found.distances, distances, rtol=1e-12, atol=1e-12)
        np.testing.assert_array_equal(found.labels, labels[found.ids])
        np.testing.assert_array_equal(index.ids, ids)
        np.testing.assert_array_equal(index.vectors_of(ids[::-1]), rows[ids[::-1]])
        classes, sizes = np.unique(labels[ids], return_counts=True)
        info = index.info()
        assert (info.classes, info.class_sizes) == (tuple(classes), tuple(sizes))


@pytest.mark.parametrize("kind", ["flat", "ivf", "sieve"])
def test_a_few_changes_copy_no_references_and_are_all_saved(kind, tmp_path):
    rows = np.random.default_rng(2).integers(3, size=(406, 2000), dtype=np.uint8)
    rows[400:402] = rows[7]  # ties between old and new references
    for thread in threading.enumerate():  # tracemalloc sees those that other tests have left at work
        if thread.name == "nearvote-compaction":
            thread.join()
    for _ in range(2):  # the first round may load code
        index = Index.build(rows[:400], np.arange(400) % 3, kind=kind, recall=1)
        tracemalloc.start()
        for row in rows[400:]:
            index.add(row, 0)
        index.remove([0, 7, 401])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < rows.nbytes / 4

    live, queries = np.delete(np.arange(406), [0, 7, 401]), rows[[0, 7, 50, 405]]
    copied, version = pickle.loads(pickle.dumps(index)), index.version
    index.save(tmp_path)
    for answering, k in itertools.product([copied, index, Index.open(tmp_path)], [1, 5, 403]):
        found = answering.search(queries, k)
        np.testing.assert_array_equal(found.ids, live[oracle.nearest(rows[live], queries, k, "l2")[0]])
        assert found.version == version


@pytest.mark.parametrize("kind", ["flat", "sieve"])
def test_added_rows_get_the_stored_normalisation(kind):
    rng = np.random.default_rng(1)
    first, more, queries = rng.normal(size=(50, 4)), rng.normal(9, 30, (50, 4)), rng.normal(5, 9, (10, 4))
    index = Index.build(first, np.zeros(50), normalize="standardize", kind=kind)
    index.add(more, np.ones(50))
    ids, distances = oracle.nearest(np.concatenate([first, more]) / first.std(0), queries / first.std(0), 5, "l2")
    found = index.search(queries)
    np.testing.assert_array_equal(found.ids, ids)
    np.testing.assert_allclose(found.distances, distances)


def test_an_ivf_with_more_cells_than_references_is_saved(tmp_path):
    rows = np.random.default_rng(0).random((300, 64), np.float32)
    index = Index.build(rows, np.arange(300) % 3, kind="ivf", nlist=300)
    index.remove(np.arange(99))
    index.save(tmp_path)
    assert Index.open(tmp_path).search(rows[200], 1).ids.tolist() == [[200]]


def test_a_fraction_added_among_divided_pixels_keeps_its_value():
    index, between = Index.build(IMAGES / 255, LABELS), (IMAGES[:1] // 2 + 0.5) / 255
    ids = index.add(between, ["cat"], names=["between"])
    index.info()
    assert index.search(between, 1).distances.tolist() == [[0]]
    assert index.add(between, ["cat"], names=["between"]) == ids


def test_a_class_comes_and_goes(index):
    ids = index.add(IMAGES[30:33], ["a much longer label"] * 3)
    assert index.classify(IMAGES[[31, 1]], 1).labels.tolist() == ["a much longer label", "dog"]
    assert index.search(IMAGES[[31, 1]], 1).names.tolist() == [[""], ["dog/1.png"]]
    index.remove(ids)
    assert index.classify(IMAGES[31]).classes.tolist() == ["cat", "dog"]


def test_an_id_is_never_used_again(index, tmp_path):
    index.remove(29)
    index.save(tmp_path)
    assert Index.open(tmp_path).add(IMAGES[29], "dog", names=NAMES[29]).tolist() == [30]


def test_remove_takes_ids_and_names(index):
    assert index.remove(["dog/3.png", 7, np.int64(7), "cat/0.png"]).tolist() == [0, 3, 7]
    assert index.remove("cat/2.png").tolist() == [2]
    assert index.remove([]).tolist() == []
    assert len(index) == 26


def test_a_numeric_name_is_not_an_id():
    index = Index.build(IMAGES[:3], LABELS[:3], names=[2, 1, 0], k=1)
    assert index.remove("2").tolist() == [0]


def test_adding_the_same_names_and_content_again_changes_nothing(index):
    version = index.version
    assert index.add(IMAGES[5:8].astype(float), LABELS[5:8], names=NAMES[5:8]).tolist() == [5, 6, 7]
    assert index.version == version
    rows = [31, 2, 31, 30]
    assert index.add(IMAGES[rows], LABELS[rows], names=NAMES[rows]).tolist() == [30, 2, 30, 31]
    np.testing.assert_array_equal(index.images_of([30, 31]), IMAGES[[31, 30]])
    assert len(index) == 32


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_repeats_are_recognised_on_the_unit_scale(dtype):
    images = IMAGES.astype(dtype) / 255
    index = Index.build(images, LABELS, names=NAMES)
    assert index.add(images[:2], LABELS[:2], names=NAMES[:2]).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda index: index.add(IMAGES[30:32], LABELS[:2], names=["new", NAMES[1]]), ConflictError, "dog/1.png"),
        (lambda index: index.add(IMAGES[0], "dog", names=NAMES[0]), ConflictError, "cat/0.png"),
        (lambda index: index.add(IMAGES[30:32], LABELS[:2], names=["x", "x"]), ConflictError, "'x'"),
        (lambda index: index.add(IMAGES[30:32], [1, 2]), InvalidInputError, "are strings.* are integers"),
        (lambda index: index.add(IMAGES[30:32], ["cat"]), InvalidInputError, "2 images and 1 labels"),
        (lambda index: index.add(IMAGES[30:32] / 255, LABELS[:2]), InvalidInputError, "scale"),
        (lambda index: index.remove([1, 30]), NotFoundError, "id 30"),
        (lambda index: index.remove([1, 2**70]), NotFoundError, str(2**70)),
        (lambda index: index.remove([1, "fox/1.png"]), NotFoundError, "fox/1.png"),
        (lambda index: index.remove(""), NotFoundError, "''"),
        (lambda index: index.remove([1.0]), InvalidInputError, "1.0"),
        (lambda index: index.remove(index.ids > 5), InvalidInputError, "mask"),
        (lambda index: index.set(k=31), InvalidInputError, "31.* 30"),
        (lambda index: index.set(k=3, weights="softmax"), InvalidInputError, "cosine"),
        (lambda index: index.set(metric="l1"), InvalidInputError, "no option 'metric'"),
    ],
)
def test_a_refused_change_changes_nothing(index, change, error, message):
    before = index.info()
    with pytest.raises(error, match=message):
        change(index)
    assert index.info() == before


def test_set_changes_what_requests_default_to(index):
    version = index.classify(IMAGES[0]).neighbors.version
    index.set(k=2, weights="distance", ties=None)
    votes = index.classify(IMAGES[0])
    assert votes.neighbors.ids.shape == (1, 2)
    assert votes.probabilities.tolist() == [[1, 0]]
    assert votes.neighbors.version != version


def test_searches_see_whole_versions_while_another_thread_changes_the_index(index):
    def churn():
        for _ in range(40):
            index.remove(index.add(IMAGES[35], "ant"))

    writer = threading.Thread(target=churn)
    writer.start()
    while writer.is_alive():
        votes = index.classify(IMAGES[[35, 1]], 1)
        assert votes.labels[1] == "dog"
        assert (votes.labels[0] == "ant") == (votes.neighbors.distances[0, 0] == 0) == (len(votes.classes) == 3)
    writer.join()


def test_max_distance_is_off_by_default_and_stored_or_per_request():
    index = Index.build([[0.0], [1.0], [9.0]], ["a", "a", "b"], k=3)
    queries = [[2.0], [3.0], [100.0]]
    assert index.classify(queries).known.tolist() == [True, True, True]
    assert index.classify(queries, max_distance=0).known.tolist() == [False, False, False]
    index.set(max_distance=1)
    assert index.classify(queries).known.tolist() == [True, False, False]
    assert index.classify(queries, max_distance=2).known.tolist() == [True, True, False]
    assert index.classify(queries, max_distance=math.inf).known.all()
    index.set(max_distance=math.inf)
    assert index.info().max_distance is None


@pytest.mark.parametrize("copies", [1, 3, 30])
def test_reject_marks_that_share_of_new_points_whatever_the_duplicates(copies):
    rng = np.random.default_rng(2)
    points = np.repeat(rng.normal(size=(1000, 4)), copies, axis=0)
    index = Index.build(points, np.zeros(len(points)), reject=0.1)
    assert 0.07 < 1 - index.classify(rng.normal(size=(3000, 4))).known.mean() < 0.13


def test_reject_follows_the_references_until_it_is_replaced(tmp_path):
    rng = np.random.default_rng(3)
    Index.build(rng.normal(size=(100, 4)), np.zeros(100), reject=0.1).save(tmp_path)
    index = Index.open(tmp_path)
    index.add(rng.normal(size=(1900, 4)), np.zeros(1900))
    assert 0.07 < 1 - index.classify(rng.normal(size=(3000, 4))).known.mean() < 0.13
    index.set(max_distance=2.5)
    index.remove(range(1000))
    assert index.info().max_distance == 2.5
    index.set(reject=0)
    assert index.info().max_distance is None


@pytest.mark.parametrize("count", [1, 20])
def test_reject_needs_references_that_differ(count):
    with pytest.raises(InvalidInputError, match="differ"):
        Index.build(np.ones((count, 3)), np.zeros(count), reject=0.05)


def test_reject_tells_clothes_from_digits(data_dir):
    train = load(data_dir / "MNIST")
    index = Index.build(train.images, train.labels, reject=0.05)
    digits, clothes = (load(data_dir / name, "test", limit=2000).images for name in ("MNIST", "FashionMNIST"))
    assert 0.03 <= 1 - index.classify(digits).known.mean() <= 0.08
    assert 1 - index.classify(clothes).known.mean() >= 0.9


def test_reject_marks_its_share_under_a_filter_too():
    points, new = np.split(np.random.default_rng(0).normal(size=(12_000, 6)), [10_000])
    index = Index.build(points, np.arange(10_000) % 2, attributes={"store": np.arange(10_000) // 400}, reject=0.1)
    assert (~index.classify(new, where={"store": 3}).known).mean() == pytest.approx(0.1, abs=0.05)
    given = index.classify(new, where={"store": 3}, max_distance=1.0)
    np.testing.assert_array_equal(given.known, given.neighbors.distances[:, 0] <= 1.0)
