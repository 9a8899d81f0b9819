"""Every kind gives the brute force's answer, and the same bits as every other kind."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from nearvote.datasets import load
from nearvote.search import References, Scan, Space
from tests import oracle
from tests.search import scenes
from tests.search.judging import (
    KINDS,
    METRICS,
    NORMALIZATIONS,
    assert_nearest,
    assert_same,
    build,
    hold_to_brute_force,
    true_distances,
)
from tests.search.scenes import PIXELS, SCENES, Case, make_case

every_metric = pytest.mark.parametrize("metric", METRICS)
every_normalization = pytest.mark.parametrize("normalize", NORMALIZATIONS)
every_kind = pytest.mark.parametrize("kind", KINDS)
every_scene = pytest.mark.parametrize("scene", SCENES, ids=lambda scene: scene.__name__)
# Around the sizes of vector registers, blocks and runs.
counts = st.sampled_from([1, 2, 3, 15, 16, 17, 63, 65, 130, 401])
widths = st.sampled_from([1, 2, 3, 7, 8, 9, 17, 31, 33, 57, 65, 131])
seeds = st.integers(0, 2**32)


@every_metric
@every_normalization
@settings(max_examples=50)
@given(scene=st.sampled_from(SCENES), count=counts, width=widths, seed=seeds, k=st.integers(1, 20))
def test_small_sets_of_any_size(metric, normalize, scene, count, width, seed, k):
    hold_to_brute_force(make_case(scene, count, width, seed), metric, normalize, {1, min(k, count), count})


@every_metric
@given(data=st.data(), count=st.integers(1, 40), width=st.integers(1, 9), normalize=st.sampled_from(NORMALIZATIONS))
def test_any_values(metric, data, count, width, normalize):
    # Smaller magnitudes have squares that float64 can't hold, in the brute force too.
    numbers = st.floats(-1e15, 1e15).map(lambda value: value if abs(value) > 1e-40 else 0.0) | st.integers(0, 255)
    rows = data.draw(arrays(np.float64, (count + 6, width), elements=numbers))
    rows[0, 0] = -0.5  # pixels divided by 255 have a test of their own
    hold_to_brute_force(Case(rows[:count], rows[-6:], rows[:3]), metric, normalize, {1, min(3, count)})


@every_metric
@every_scene
def test_sets_large_enough_to_prune(metric, scene):
    normalize = NORMALIZATIONS[(SCENES.index(scene) + METRICS.index(metric)) % len(NORMALIZATIONS)]
    hold_to_brute_force(make_case(scene, 2100, 45), metric, normalize, (1, 10, 100), kinds=("sieve", "flat"))


@pytest.mark.parametrize(
    ("metric", "normalize", "scene"),
    [
        ("l2", "minmax", scenes.detailed_images),
        ("l2", "standardize", scenes.embeddings),
        ("l1", "center", scenes.images),
        ("l1", "minmax", scenes.embeddings),
        ("cosine", "none", scenes.embeddings),
        ("cosine", "center", scenes.images),
    ],
)
def test_a_sieve_of_several_levels(metric, normalize, scene):
    check_several_levels(make_case(scene, 6000, 600), metric, normalize)


def test_a_sieve_of_several_levels_over_photographs(data_dir):
    """Under plain L2, bytes are so quick to measure that only wide ones call for a second level."""
    pixels = load(data_dir / "cifar-10-batches-bin", limit=8004).images.reshape(8004, -1)
    check_several_levels(Case(pixels[4:], pixels[:4], pixels[:2] + 0.3), "l2", "center")


def check_several_levels(case, metric, normalize):
    sieve = build(case.references, metric, "sieve", normalize, calibrate=False)
    assert len(sieve.export().arrays["starts"]) > 2, "These references no longer call for a second level."
    for queries in (case.queries, case.strangers):
        table = true_distances(case.references, queries, metric, normalize)
        for k in (1, 10, 1000):
            assert_nearest(sieve.search(queries, k), table, metric)

    # Nothing is nearer than 0, so every level's slack alone has to keep each reference in its own search.
    found = sieve.search(case.references, 1)
    np.testing.assert_array_equal(found.ids[:, 0], np.arange(len(case.references)))
    assert not found.distances.any()


@every_metric
@pytest.mark.parametrize(
    "scene", [scenes.grey_level_apart, scenes.float32_ulp_apart, scenes.float64_ulp_apart, scenes.on_a_line]
)
def test_slack_keeps_neighbours_that_the_codes_cannot_tell_apart(metric, scene):
    references = make_case(scene, 1200, 72).references
    sieve, scan = (build(references, metric, kind, "none", calibrate=False) for kind in ("sieve", "ivf"))
    for k in (1, 4):
        assert_same(sieve.search(references, k), scan.search(references, k))
    assert not sieve.search(references[references.any(axis=1)], 1).distances.any()


@every_metric
@pytest.mark.parametrize("normalize", ["none", "center"])
@pytest.mark.parametrize("scene", scenes.FLOATS, ids=lambda scene: scene.__name__)
def test_screening_in_float32_loses_no_neighbour(metric, normalize, scene):
    references, queries, strangers = make_case(scene, 900, 77)
    references, queries = (np.clip(part, -9e14, 9e14).astype(np.float32) for part in (references, queries))
    scan = Scan(space := Space.fit(references, metric, normalize), References.of(references, np.arange(900), space))
    for asked in (queries, strangers, queries.astype(float) * 1e-162):
        ranking = scan.search(asked, 900)  # nothing is ruled out before there is a k-th best
        for k in (1, 10):
            assert_same(scan.search(asked, k), ranking._make(part[:, :k] for part in ranking))


@every_metric
@every_normalization
@settings(max_examples=20)
@given(
    scene=st.sampled_from(PIXELS),
    count=counts,
    width=widths,
    seed=seeds,
    dtype=st.sampled_from([np.float32, np.float64]),
    kind=st.sampled_from(KINDS),
)
def test_pixels_divided_by_255(metric, normalize, scene, count, width, seed, dtype, kind):
    case, k = make_case(scene, count, width, seed), min(count, 5)
    searcher = build(case.references.astype(dtype) / 255, metric, kind, normalize, calibrate=False)
    assert searcher.export().arrays["references"].dtype == np.uint8
    whole, fractional = case.queries.astype(dtype) / 255, (case.queries + 0.37) / 255
    for queries, meant in ((whole, case.queries), (fractional, case.queries + 0.37)):
        table = true_distances(case.references, meant, metric, normalize, divisor=255)
        # The normalisation was fitted on the rounded quotients.
        assert_nearest(searcher.search(queries, k), table, metric, 1e-4 if dtype == np.float32 else 1e-11)

    mixed = searcher.search(np.vstack([whole, fractional.astype(dtype)]), k)
    assert_same(mixed._make(part[: len(whole)] for part in mixed), searcher.search(whole, k))


@pytest.mark.parametrize("metric", ["l2", "l1"])
@every_kind
def test_dividing_by_255_breaks_no_tie(metric, kind):
    references, queries, _ = make_case(scenes.grey_level_apart, 600, 20)
    ids, distances = oracle.nearest(references, queries, 10, metric)
    found = build(references / np.float32(255), metric, kind).search(queries / np.float32(255), 10)
    assert_same(found, found._make((ids, distances / 255)))


@pytest.mark.parametrize(("metric", "width"), [*((metric, 33_026) for metric in METRICS), ("l2", 140_001)])
def test_black_against_white_past_what_32_bits_sum(metric, width):
    references = np.array([[255], [0], [254], [1], [255]], np.uint8).repeat(width, axis=1)
    hold_to_brute_force(Case(references, references, references + 0.5), metric, "none", (1, 3, 5))


@every_metric
@every_kind
def test_the_type_that_holds_a_value_changes_nothing(metric, kind):
    references, queries, _ = make_case(scenes.images, 300, 21)
    expected = build(references, metric, kind, "standardize").search(queries, 7)
    for dtype in (np.int16, np.uint16, np.int64, np.float16, np.float32, np.float64, ">f8"):
        searcher = build(np.asfortranarray(references, dtype), metric, kind, "standardize", calibrate=False)
        assert_same(searcher.search(queries.astype(dtype).repeat(2, axis=1)[:, ::2], 7), expected)


@pytest.fixture(scope="module", params=[(metric, kind) for metric in METRICS for kind in KINDS[:3]], ids="-".join)
def answered(request):
    """A searcher, queries of which every seventh is fractional, and each one's answer when it is asked alone."""
    pixels = scenes.images(np.random.default_rng(0), 1300, 40)
    searcher, queries = build(pixels[:1000], *request.param, calibrate=False), pixels[1000:].astype(np.float32)
    queries[::7] += 0.25
    alone = [searcher.search(query[None], 6) for query in queries]
    return searcher, queries, alone[0]._make(map(np.vstack, zip(*alone, strict=True)))


@settings(max_examples=12)
@given(start=st.integers(0, 40), size=st.integers(0, 260), threads=st.integers(1, 5))
def test_batch_and_threads_change_nothing(answered, start, size, threads):
    searcher, queries, alone = answered
    part = slice(start, start + size)
    assert_same(searcher.search(queries[part], 6, threads=threads), alone._make(whole[part] for whole in alone))


@every_metric
@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_build_on_several_threads_is_exact(metric, kind):
    references, queries, _ = make_case(scenes.images, 2100, 40)
    found = build(references, metric, kind, threads=3, calibrate=False).search(queries, 10)
    assert_nearest(found, true_distances(references, queries, metric, "center"), metric)


@every_kind
def test_a_zero_vector_is_at_cosine_distance_1_from_everything(kind):
    references = np.array([[0, 0], [3, 0], [-3, 0], [0, 3], [0, 0]], float)
    found = build(references, "cosine", kind, "none").search(np.array([[0.0, 0.0], [1.0, 0.0]]), 5)
    assert found.ids.tolist() == [[0, 1, 2, 3, 4], [1, 0, 3, 4, 2]]
    assert found.distances.tolist() == [[1, 1, 1, 1, 1], [0, 1, 1, 1, 2]]
