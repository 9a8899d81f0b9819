"""A masked search is the brute force over the allowed rows, and a chain of searchers answers as one."""

import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nearvote.search import MISSING, Found, Mask, Queries, References, Scan, Space, build_searcher
from tests.search import scenes
from tests.search.judging import METRICS, assert_nearest, assert_same, true_distances
from tests.search.scenes import make_case

ENGINES = ("sieve", "flat", "ivf", "scan")
SCENES = (scenes.images, scenes.ties, scenes.duplicates, scenes.embeddings, scenes.far_clusters, scenes.zero_vectors)
COUNT, WIDTH = 4001, 200  # so that even a sparse mask leaves too many for a sieve to scan
every_engine = pytest.mark.parametrize("engine", ENGINES)
every_metric = pytest.mark.parametrize("metric", METRICS)
seeds = st.integers(0, 2**32)
shares = st.sampled_from([0, 0.001, 0.02, 0.11, 0.5, 0.9, 1])


def make(engine, vectors, ids, space, **options):
    if engine == "scan":
        return Scan(space, References.of(vectors, ids, space))
    return build_searcher(vectors, space, engine, ids=ids, calibrate=False, **options)


@cache
def ranked(scene, metric):
    """References, their space, queries, and each query's whole ranking, held to the oracle."""
    references, queries, strangers = make_case(scene, COUNT, WIDTH)
    queries = np.vstack([queries, strangers]) if scene is scenes.embeddings else queries
    space = Space.fit(references, metric, "none")
    ranking = make("scan", references, np.arange(COUNT), space).search(queries, COUNT)
    assert_nearest(ranking, true_distances(references, queries, metric, "none"), metric)
    return references, space, queries, ranking


@cache
def whole(engine, scene, metric):
    references, space, _, _ = ranked(scene, metric)
    return make(engine, references, np.arange(COUNT), space)


def first_allowed(ranking, allowed, k):
    expected = Found(np.full((len(ranking.ids), k), MISSING), np.full((len(ranking.ids), k), np.inf))
    for query, (ids, distances) in enumerate(zip(*ranking, strict=True)):
        places = np.flatnonzero(allowed[ids])[:k]
        expected.ids[query, : len(places)], expected.distances[query, : len(places)] = ids[places], distances[places]
    return expected


def draw_allowed(random, share, ranking, clustered):
    """At random, or those furthest from the first query."""
    return (np.argsort(ranking.ids[0, ::-1]) if clustered else random.permutation(COUNT)) < share * COUNT


@every_engine
@every_metric
@settings(max_examples=25)
@given(
    scene=st.sampled_from(SCENES),
    share=shares,
    clustered=st.booleans(),
    k=st.sampled_from([1, 2, 10, 150, COUNT + 5]),
    copies=st.sampled_from([1, 7]),
    threads=st.integers(1, 3),
    seed=seeds,
)
def test_a_masked_search_is_the_brute_force(engine, metric, scene, share, clustered, k, copies, threads, seed):
    searcher, (_, _, queries, ranking) = whole(engine, scene, metric), ranked(scene, metric)
    random, copies = np.random.default_rng(seed), 1 if k > COUNT else copies
    allowed = draw_allowed(random, share, ranking, clustered)
    mask = Mask(allowed)
    for _ in range(2):
        expected = first_allowed(ranking, allowed, k)
        assert_same(searcher.search(queries[:1], k, allowed=mask), Found(*(part[:1] for part in expected)))
        # A large batch makes a sieve repack a sparse mask, and takes flat through its matrix product.
        found = searcher.search(np.tile(queries, (copies, 1)), k, allowed=mask, threads=threads)
        assert_same(found, Found(*(np.tile(part, (copies, 1)) for part in expected)))
        gone = np.append(ranking.ids[:, :3], np.maximum(expected.ids[:, 0], 0))
        mask, allowed = mask.without(gone), allowed & ~np.isin(np.arange(COUNT), gone)


@every_engine
@every_metric
@settings(max_examples=6)
@given(
    scene=st.sampled_from(SCENES),
    other=st.sampled_from(ENGINES),
    share=shares,
    k=st.sampled_from([1, 10, 300]),
    shared=st.booleans(),
    seed=seeds,
)
def test_a_chain_of_searchers_with_mingled_ids_answers_as_one(engine, metric, scene, other, share, k, shared, seed):
    references, space, queries, ranking = ranked(scene, metric)
    random = np.random.default_rng(seed)
    allowed, owners = draw_allowed(random, share, ranking, False), random.choice(4, COUNT, p=[0.5, 0.3, 0.19, 0.01])
    ids = [np.flatnonzero(owners == owner) for owner in range(4)]
    main = make(engine, references[ids[0]], ids[0], space)
    chain = [main, make(engine, references[ids[1]], ids[1], space, like=main)]
    chain += [make(other, references[own], own, space) for own in ids[2:]]
    asked, found = Queries(queries, space) if shared else queries, None
    for place in random.permutation(4):
        best, before = found, pickle.dumps(found)
        found = chain[place].search(asked, k, allowed=Mask(allowed[ids[place]]), best=best, threads=2)
        assert pickle.dumps(best) == before
    assert_same(found, first_allowed(ranking, allowed, k))


@pytest.mark.parametrize(
    ("engine", "options"), [("sieve", {"recall": 0.8}), ("ivf", {"recall": 0.8}), ("ivf", {"nprobe": 2})]
)
@pytest.mark.parametrize(("share", "clustered"), [(0, False), (0.002, True), (0.11, False), (0.5, True), (0.7, False)])
def test_an_approximate_answer_is_allowed_full_and_the_same_alone(engine, options, share, clustered):
    _, _, queries, ranking = ranked(scenes.images, "l2")
    searcher, allowed = calibrated(engine), draw_allowed(np.random.default_rng(0), share, ranking, clustered)
    mask = Mask(allowed)
    alone = [searcher.search(query[None], 10, allowed=mask, **options) for query in queries]
    found = searcher.search(np.tile(queries, (9, 1)), 10, allowed=mask, **options)
    assert_same(found, Found(*(np.tile(np.vstack(part), (9, 1)) for part in zip(*alone, strict=True))))
    assert ((found.ids != MISSING).sum(axis=1) == min(10, mask.count)).all()
    assert allowed[found.ids[found.ids != MISSING]].all()


@cache
def calibrated(engine):
    references, space, _, _ = ranked(scenes.images, "l2")
    return build_searcher(references, space, engine)


def test_one_mask_can_serve_two_searchers_in_turn():
    _, _, queries, ranking = ranked(scenes.images, "l2")
    allowed = np.arange(COUNT) % 3 > 0
    mask = Mask(allowed)
    for metric in ("l2", "l1", "l2"):
        ranking = ranked(scenes.images, metric)[-1]
        found = whole("sieve", scenes.images, metric).search(queries, 5, allowed=mask)
        assert_same(found, first_allowed(ranking, allowed, 5))


@given(size=st.integers(0, 200), seed=seeds)
def test_a_mask_is_an_immutable_set_of_rows(size, seed):
    random = np.random.default_rng(seed)
    given_array, other = random.random((2, size)) < 0.7
    rows, gone = set(np.flatnonzero(given_array)), random.integers(max(size, 1), size=size // 3)
    mask = Mask(given_array)
    given_array[:] = False
    results = [mask.without(gone), mask & Mask(other), pickle.loads(pickle.dumps(mask)), mask]
    for result, expected in zip(
        results, [rows - set(gone), rows & set(np.flatnonzero(other)), rows, rows], strict=True
    ):
        assert (result.rows.tolist(), result.count, result.size) == (sorted(expected), len(expected), size)


def test_what_does_not_fit_never_reaches_a_kernel():
    searcher, queries = whole("sieve", scenes.images, "l2"), ranked(scenes.images, "l2")[2]
    with pytest.raises(ValueError, match=f"{COUNT} rows, but got one of 5"):
        searcher.search(queries, 1, allowed=Mask(np.ones(5, bool)))
    with pytest.raises(ValueError, match=r"\(12, 3\), but got \(12, 2\)"):
        searcher.search(queries, 3, best=searcher.search(queries, 2))
    with pytest.raises(TypeError, match="int64"):
        Mask(np.arange(5))
    for row in (-1, 5):
        with pytest.raises(IndexError, match="5 rows"):
            Mask(np.ones(5, bool)).without(np.array([row]))
