"""Searchers stay exact through additions, removals, storage and sharding."""

import json
import pickle

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearvote.contract import InvalidInputError, NotFoundError
from nearvote.search import Found, Space, Stored, build_searcher, merge, restore_searcher
from tests.search import scenes
from tests.search.judging import KINDS, METRICS, NORMALIZATIONS, assert_nearest, assert_same, build, true_distances
from tests.search.scenes import SCENES, make_case

every_kind = pytest.mark.parametrize("kind", KINDS)
every_metric = pytest.mark.parametrize("metric", METRICS)
CASE = make_case(scenes.images, 700, 30)
changes = st.tuples(st.sampled_from(SCENES), st.sampled_from([0, 1, 20, 200]), st.sampled_from([0, 0.03, 0.4, 1]))


@every_kind
@every_metric
@settings(max_examples=6)
@given(first=st.sampled_from(SCENES), normalize=st.sampled_from(NORMALIZATIONS), steps=st.lists(changes, max_size=3))
def test_any_changes_leave_it_exact(kind, metric, first, normalize, steps):
    """What is added comes from other scenes: of another type, and far off the grid that the build chose."""
    original, queries, _ = make_case(first, 500, 19)
    searcher, random = build(original, metric, kind, normalize, calibrate=False), np.random.default_rng(0)
    held, ids = original.astype(float), np.arange(500)
    for number, (scene, added, share) in enumerate([(scenes.images, 10, 0.01), *steps], 1):
        fresh, fresh_ids = scene(random, added + 3, 19), 1000 * number + np.arange(added)
        searcher = searcher.added(fresh[:added], fresh_ids)
        held, ids = np.vstack([held, fresh[:added]]), np.append(ids, fresh_ids)
        gone = random.permutation(len(ids))[: min(int(share * len(ids)), len(ids) - 1)]
        searcher = searcher.removed(ids[gone])
        held, ids = np.delete(held, gone, axis=0), np.delete(ids, gone)

        assert sorted(searcher.ids) == ids.tolist()
        np.testing.assert_array_equal(searcher.vectors(ids), held)
        asked = np.vstack([queries, fresh[-6:]])
        found = searcher.search(asked, min(8, len(ids)))
        assert np.isin(found.ids, ids).all()
        table = true_distances(held, asked, metric, normalize, fitted_on=original)
        assert_nearest(Found(np.searchsorted(ids, found.ids), found.distances), table, metric)


@every_kind
def test_a_change_makes_a_copy(kind):
    searcher = build(CASE.references, kind=kind)
    before = searcher.search(CASE.queries, 5, recall=0.9)
    grown = searcher.added(CASE.queries, 700 + np.arange(len(CASE.queries)))
    shrunk = searcher.removed(before.ids[:, 0])
    assert not grown.search(CASE.queries, 1, recall=0.9).distances.any()
    assert not np.isin(shrunk.search(CASE.queries, 5, recall=0.9).ids, before.ids[:, 0]).any()
    assert_same(searcher.search(CASE.queries, 5, recall=0.9), before)


def test_a_tiny_index_can_outgrow_its_scan():
    references, queries, _ = make_case(scenes.images, 3000, 30)
    searcher = build(references[:10], kind="auto").added(references[10:], np.arange(10, 3000))
    assert searcher.export().settings["engine"] == "Sieve"
    assert_nearest(searcher.search(queries, 10), true_distances(references, queries, "l2", "none"), "l2", 0)


@every_kind
def test_fractions_can_join_pixels_that_were_divided_by_255(kind):
    references, fresh = CASE.references / 255, (CASE.queries + 0.3) / 255
    searcher = build(references, kind=kind).added(fresh, 700 + np.arange(len(fresh)))
    held = np.vstack([references, fresh])
    np.testing.assert_allclose(searcher.vectors(np.arange(len(held))), held, rtol=1e-15)
    assert_nearest(searcher.search(fresh, 5), true_distances(held, fresh, "l2", "none"), "l2")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_pixels_are_rounded_to_multiples_of_a_255th(dtype):
    fresh = np.resize(np.array([1000000.0625, 40000.5, -77777.25], dtype), CASE.queries[:1].shape)
    searcher = build(CASE.references / 255, kind="flat").added(fresh, np.array([700]))
    np.testing.assert_array_equal(searcher.vectors(np.array([700])), fresh)


def test_impossible_changes_are_refused():
    searcher = build(CASE.references[:3], ids=np.array([2, 4, 6]))
    with pytest.raises(NotFoundError, match="id 5"):
        searcher.removed(np.array([4, 5]))
    with pytest.raises(NotFoundError, match="id 7"):
        searcher.vectors(np.array([7]))
    with pytest.raises(InvalidInputError, match="all 3 references"):
        searcher.removed(np.array([2, 4, 6]))
    with pytest.raises(InvalidInputError, match="above 6"):
        searcher.added(CASE.queries[:1], np.array([6]))
    with pytest.raises(InvalidInputError, match="ascending"):
        searcher.added(CASE.queries[:2], np.array([9, 8]))


def through_files(stored, folder):
    """The state as an index folder gives it back: JSON, and read-only mapped arrays."""
    folder.mkdir()
    for name, array in stored.arrays.items():
        np.save(folder / f"{name}.npy", array, allow_pickle=False)
    arrays = {name: np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r")) for name in stored.arrays}
    return Stored(json.loads(json.dumps(stored.settings, allow_nan=False)), arrays)


@every_kind
@every_metric
def test_a_restored_or_unpickled_searcher_answers_and_changes_alike(kind, metric, tmp_path):
    searcher = build(CASE.references / 255, metric, kind, "standardize", ids=np.arange(700) * 3)
    space = Space.restore(through_files(searcher.space.export(), tmp_path / "space"))
    restored = restore_searcher(through_files(searcher.export(), tmp_path / "searcher"), space)

    def answers(one):
        changed = one.removed(np.array([0, 300])).added(CASE.queries[:2] / 255, np.array([5000, 5001]))
        return [each.search(CASE.queries / 255, 10, recall=recall) for each in (one, changed) for recall in (0.5, 1)]

    for copy in (restored, pickle.loads(pickle.dumps(searcher))):
        assert (copy.kind, len(copy)) == (searcher.kind, 700)
        for found, expected in zip(answers(copy), answers(searcher), strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize("kind", ["flat", "ivf"])
def test_faiss_reads_the_stored_index_of_centred_vectors(kind):
    index = faiss.deserialize_index(build(CASE.references, kind=kind).export().arrays["index.faiss"])
    centred = CASE.references - CASE.references.mean(axis=0)
    np.testing.assert_allclose(index.reconstruct_n(0, 700), centred, atol=1e-4)


@every_metric
@settings(max_examples=8)
@given(
    scene=st.sampled_from(SCENES), kinds=st.lists(st.sampled_from(KINDS), min_size=2, max_size=4), k=st.integers(1, 90)
)
def test_merged_shards_answer_as_one_searcher(metric, scene, kinds, k):
    references, queries, _ = make_case(scene, 90, 11)
    space, parts = Space.fit(references, metric, "standardize"), []
    for shard, kind in enumerate(kinds):
        ids = np.arange(shard, 90, len(kinds))
        searcher = build_searcher(references[ids], space, kind, ids=ids, calibrate=False)
        parts.append(searcher.search(queries, min(k, len(ids))))
    assert_same(merge(parts[::-1], k), build_searcher(references, space).search(queries, k))
