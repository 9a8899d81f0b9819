"""Searchers stay exact through merging, storage and sharding."""

import json
import pickle

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearvote.contract import InvalidInputError, NotFoundError
from nearvote.search import Found, References, Scan, Space, Stored, build_searcher, merge, restore_searcher
from nearvote.search.kernels.traversal import traverse
from tests.search import scenes
from tests.search.judging import (
    KINDS,
    METRICS,
    NORMALIZATIONS,
    assert_nearest,
    assert_same,
    build,
    compacted,
    true_distances,
)
from tests.search.scenes import SCENES, make_case

every_kind = pytest.mark.parametrize("kind", KINDS)
every_metric = pytest.mark.parametrize("metric", METRICS)
CASE = make_case(scenes.images, 700, 30)
changes = st.tuples(st.sampled_from(SCENES), st.sampled_from([0, 1, 20, 200]), st.sampled_from([0, 0.03, 0.4, 1]))


@every_kind
@every_metric
@settings(max_examples=6)
@given(first=st.sampled_from(SCENES), normalize=st.sampled_from(NORMALIZATIONS), steps=st.lists(changes, max_size=3))
def test_a_searcher_built_like_another_is_exact(kind, metric, first, normalize, steps):
    """What is added comes from other scenes: of another type, and far off the grid that the build chose."""
    original, queries, _ = make_case(first, 500, 19)
    searcher, random = build(original, metric, kind, normalize, calibrate=False), np.random.default_rng(0)
    held, ids = original.astype(float), np.arange(500)
    for number, (scene, added, share) in enumerate([(scenes.images, 10, 0.01), *steps], 1):
        fresh, fresh_ids = scene(random, added + 3, 19), 1000 * number + np.arange(added)
        kept = random.permutation(len(ids)) >= min(int(share * len(ids)), len(ids) - 1)
        searcher = compacted(searcher, fresh[:added], fresh_ids, kept, calibrate=False)
        held, ids = np.vstack([held[kept], fresh[:added]]), np.append(ids[kept], fresh_ids)

        assert sorted(searcher.ids) == ids.tolist()
        np.testing.assert_array_equal(searcher.vectors(ids), held)
        asked = np.vstack([queries, fresh[-6:]])
        found = searcher.search(asked, min(8, len(ids)))
        assert np.isin(found.ids, ids).all()
        table = true_distances(held, asked, metric, normalize, fitted_on=original)
        assert_nearest(Found(np.searchsorted(ids, found.ids), found.distances), table, metric)


@pytest.mark.parametrize("learned", ["centres", "components"])
def test_what_a_sieve_learned_is_reused_until_it_is_outgrown(learned):
    references = make_case(scenes.images, 6000, 30).references
    first = build(references[:700], calibrate=False)
    for count, reused in ((300, True), (1400, True), (6000, False)):
        other = build_searcher(references[-count:], first.space, like=first, calibrate=False)
        assert np.array_equal(other.export().arrays[learned], first.export().arrays[learned]) == reused


@pytest.mark.parametrize(
    ("nlist", "count", "expected"), [(None, 1, 26), (None, 1400, 26), (None, 6000, 77), (3, 6000, 3)]
)
def test_an_ivf_gets_more_cells_as_it_grows_unless_few_were_chosen(nlist, count, expected):
    references = make_case(scenes.images, 6000, 30).references
    first = build(references[:700], kind="ivf", nlist=nlist, calibrate=False)
    assert build_searcher(references[:count], first.space, like=first, calibrate=False).index.nlist == expected


def test_merging_interleaves_ids_and_widens_only_the_result():
    space = Space.fit(CASE.references, "l2", "center")
    pixels = References.of(CASE.references[:3], np.array([0, 4, 8]), space)
    fractions = References.of(CASE.references[3:5] + 0.5, np.array([2, 9]), space)
    merged = References.merged([(fractions, None), (pixels, None)])
    assert merged.ids.tolist() == [0, 2, 4, 8, 9]
    np.testing.assert_array_equal(merged.values, CASE.references[[0, 3, 1, 2, 4]] + np.array([[0, 0.5, 0, 0, 0.5]]).T)
    assert (pixels.values.dtype, merged.values.dtype) == (np.uint8, np.float32)


@every_kind
def test_no_references_give_only_padding(kind):
    space = Space.fit(CASE.references, "l2", "center")
    searcher = restore_searcher(build_searcher(CASE.references[:0], space, kind).export(), space)
    found = searcher.search(CASE.queries, 2)
    assert (found.ids == -1).all()
    assert (found.distances == np.inf).all()
    with pytest.raises(NotFoundError, match="id 0"):
        searcher.vectors(np.array([0]))


def test_a_scan_reads_only_its_prefix_of_a_buffer():
    space, values = Space.fit(CASE.references, "l2", "center"), CASE.references.copy()
    scan = Scan(space, References(values[:70], np.arange(700)[:70]))
    values[70 : 70 + len(CASE.queries)] = CASE.queries
    assert_nearest(scan.search(CASE.queries, 5), true_distances(values[:70], CASE.queries, "l2", "none"), "l2", 0)


def test_a_tiny_index_can_outgrow_its_scan():
    references, queries, _ = make_case(scenes.images, 3000, 30)
    searcher = compacted(build(references[:10], kind="auto"), references[10:], np.arange(10, 3000))
    assert searcher.export().settings["engine"] == "Sieve"
    assert_nearest(searcher.search(queries, 10), true_distances(references, queries, "l2", "none"), "l2", 0)


@every_kind
def test_fractions_can_join_pixels_that_were_divided_by_255(kind):
    references, fresh = CASE.references / 255, (CASE.queries + 0.3) / 255
    searcher = compacted(build(references, kind=kind), fresh, 700 + np.arange(len(fresh)))
    held = np.vstack([references, fresh])
    np.testing.assert_allclose(searcher.vectors(np.arange(len(held))), held, rtol=1e-15)
    assert_nearest(searcher.search(fresh, 5), true_distances(held, fresh, "l2", "none"), "l2")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_pixels_are_rounded_to_multiples_of_a_255th(dtype):
    fresh = np.resize(np.array([1000000.0625, 40000.5, -77777.25], dtype), CASE.queries[:1].shape)
    searcher = compacted(build(CASE.references / 255, kind="flat"), fresh, np.array([700]))
    np.testing.assert_array_equal(searcher.vectors(np.array([700])), fresh)


def test_absent_repeated_and_unordered_ids_are_refused():
    searcher = build(CASE.references[:3], ids=np.array([2, 4, 6]))
    for absent in (1, 5, 7):
        with pytest.raises(NotFoundError, match=f"id {absent}"):
            searcher.vectors(np.array([4, absent]))
    with pytest.raises(InvalidInputError, match="the id 6"):
        compacted(searcher, CASE.queries[:1], np.array([6]))
    with pytest.raises(InvalidInputError, match="ascending"):
        compacted(searcher, CASE.queries[:2], np.array([9, 8]))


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
        changed = compacted(one, CASE.queries[:2] / 255, np.array([5000, 5001]), one.ids % 300 > 0, calibrate=False)
        return [each.search(CASE.queries / 255, 10, recall=recall) for each in (one, changed) for recall in (0.5, 1)]

    for copy in (restored, pickle.loads(pickle.dumps(searcher))):
        assert (copy.kind, len(copy)) == (searcher.kind, 700)
        for found, expected in zip(answers(copy), answers(searcher), strict=True):
            assert_same(found, expected)
    assert len(traverse.signatures) <= 1, "It was compiled again, for another type of some array."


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
