"""Faults that users of other search libraries report, and input that has to be refused."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from nearvote.contract import InvalidInputError
from nearvote.datasets import load
from nearvote.search import Found, Space, build_searcher
from tests import oracle
from tests.search import scenes
from tests.search.judging import KINDS, METRICS, assert_nearest, assert_same, build
from tests.search.scenes import make_case

every_kind = pytest.mark.parametrize("kind", KINDS)
SMALL = make_case(scenes.embeddings, 50, 6)


@pytest.fixture(scope="module")
def cifar(data_dir):
    return load(data_dir / "cifar-10-batches-bin", limit=300).images.reshape(300, -1)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["flat", "sieve", "ivf"])
def test_a_stored_cifar_image_is_at_distance_0(cifar, metric, kind):
    found = build(cifar, metric, kind, calibrate=False).search(cifar[:64], 1)
    assert found.ids[:, 0].tolist() == list(range(64))
    assert found.distances.tobytes() == bytes(64 * 8)  # not -0.0 either


@pytest.mark.parametrize(("kind", "recall"), [("flat", 1), ("sieve", 1), ("ivf", 1), ("sieve", 0.8), ("ivf", 0.8)])
def test_a_query_alone_and_in_a_batch_of_1024(kind, recall):
    rows = scenes.embeddings(np.random.default_rng(0), 3024, 160) + np.float32(30)
    searcher, queries = build(rows[:2000], kind=kind, normalize="none"), rows[2000:]
    batch = searcher.search(queries, 10, recall=recall, threads=2)
    for row in range(0, 1024, 11):
        alone = searcher.search(queries[[row]], 10, recall=recall)
        assert_same(alone, Found(batch.ids[[row]], batch.distances[[row]]))


@every_kind
def test_two_far_clusters_keep_their_true_order(kind):
    random = np.random.default_rng(0)
    rows = (random.normal(size=(4020, 32)) + random.choice([-1e4, 1e4], (4020, 1))).astype(np.float32)
    found = build(rows[:4000], kind=kind, calibrate=False).search(rows[4000:], 10)
    np.testing.assert_array_equal(found.ids, oracle.nearest(rows[:4000], rows[4000:], 10, "l2")[0])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [5, 60, 200])
def test_ivf_probes_further_when_its_cells_hold_fewer_than_k(metric, k):
    references, queries, _ = make_case(scenes.embeddings, 200, 12)
    found = build(references, metric, "ivf", "none", nlist=100).search(queries, k, nprobe=1)
    assert all(len(set(ids)) == k and min(ids) >= 0 for ids in found.ids)
    table = oracle.distances(references, queries, metric)
    np.testing.assert_allclose(found.distances, np.take_along_axis(table, found.ids, axis=1), atol=1e-12)
    assert (np.diff(found.distances) >= 0).all()


def test_nprobe_past_the_cells_is_exact():
    found = build(SMALL.references, kind="ivf").search(SMALL.queries, 5, nprobe=10**6)
    assert_nearest(found, oracle.distances(SMALL.references, SMALL.queries, "l2"), "l2")


@every_kind
def test_threads_that_search_at_once_get_their_own_answers(kind):
    rows = scenes.images(np.random.default_rng(0), 2500, 40)
    searcher = build(rows[:2200], kind=kind)
    calls = [{"k": k, "recall": recall, "threads": 2} for k in (1, 3, 10, 30) for recall in (0.5, 0.9, 1)]
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda call: searcher.search(rows[2200:], **call), calls))
    for call, found in zip(calls, answers, strict=True):
        assert_same(found, searcher.search(rows[2200:], **call))


@every_kind
def test_the_callers_array_is_neither_changed_nor_kept(kind):
    references, queries = SMALL.references.copy(), SMALL.queries.copy()
    searcher = build(references, "cosine", kind, "standardize")
    before = searcher.search(queries, 3)
    np.testing.assert_array_equal(references, SMALL.references)
    np.testing.assert_array_equal(queries, SMALL.queries)
    references[:] = 0
    assert_same(searcher.search(queries, 3), before)


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (np.inf, "inf"), (-np.inf, "-inf"), (2e15, r"2e\+15")])
@every_kind
def test_a_value_that_is_no_usable_number_is_named_by_row(kind, value, shown):
    spoilt, searcher = SMALL.references.copy(), build(SMALL.references, kind=kind)
    spoilt[37, 4] = value
    for call in (
        lambda: Space.fit(spoilt, "l2", "center"),
        lambda: Space.fit(iter([spoilt[:20], spoilt[20:]]), "l2", "center"),
        lambda: build_searcher(spoilt, searcher.space, kind),
        lambda: searcher.search(spoilt, 1),
        lambda: build_searcher(spoilt, searcher.space, like=searcher),
    ):
        with pytest.raises(InvalidInputError, match=f"row 37 holds {shown}"):
            call()


def test_a_nan_deep_in_a_large_array_is_named_by_its_own_row():
    rows = np.full((9000, 1000), 0.5, np.float32)
    space = Space.fit(rows[:1], "l2", "center")
    rows[8765, 4] = np.nan
    with pytest.raises(InvalidInputError, match="row 8765"):
        Space.fit(rows, "l2", "center")
    with pytest.raises(InvalidInputError, match="row 8765"):
        build_searcher(rows, space)


def test_fractions_deep_in_a_large_array_of_pixels_are_kept():
    rows = scenes.noise(np.random.default_rng(0), 9000, 1000).astype(float)
    rows[5000, 0], rows[8999, 0] = 0.5, 0.1  # the first needs float32, and the second float64
    np.testing.assert_array_equal(build(rows, kind="flat").vectors(np.arange(9000)), rows)


@every_kind
def test_a_k_below_1_never_reaches_a_kernel(kind):
    with pytest.raises(InvalidInputError, match="at least 1, not 0"):
        build(SMALL.references, kind=kind).search(SMALL.queries, 0)


@pytest.mark.parametrize("shape", [(0, 6), (6, 0)])
def test_nothing_to_index_is_refused(shape):
    with pytest.raises(InvalidInputError, match="nothing to index"):
        Space.fit(np.zeros(shape), "l2", "center")


@pytest.mark.parametrize("shape", [(3, 5), (3, 24), (6,), (3, 6, 1)])
def test_queries_of_another_shape_never_reach_a_kernel(shape):
    with pytest.raises(InvalidInputError, match=r"\(n, 6\)"):
        build(SMALL.references).search(np.zeros(shape, np.uint8), 1)


def test_ivf_options_are_checked():
    with pytest.raises(InvalidInputError, match="50 references, not 51"):
        build(SMALL.references, kind="ivf", nlist=51)
    with pytest.raises(InvalidInputError, match="nlist is for kind ivf"):
        build(SMALL.references, kind="flat", nlist=4)
