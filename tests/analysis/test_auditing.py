import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from nearvote.contract import InvalidInputError
from nearvote.datasets import load, load_sample
from nearvote.evaluation.summaries import removable
from nearvote.index import Index, audit
from tests import oracle


def noisy(images, rng):
    return np.clip(images + rng.integers(-3, 4, images.shape), 0, 255).astype(np.uint8)


def clusters(sizes, seed=0):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return np.random.default_rng(seed).normal(size=(len(labels), 30)) + 20 * labels[:, None], labels


def test_flipped_mnist_labels_lead_the_list(data_dir):
    train, rng = load(data_dir / "MNIST"), np.random.default_rng(0)
    flipped, labels = rng.choice(60_000, 1200, replace=False), train.labels.copy()
    labels[flipped] = (labels[flipped] + rng.integers(1, 10, 1200)) % 10
    found = audit(Index.build(train.images, labels))
    top, removed = found.suspects[:1200], np.isin(removable(found, "suspects"), flipped)
    assert removed.mean() >= 0.95
    assert removed.sum() >= 0.5 * 1200
    assert np.isin([suspect.id for suspect in top], flipped).sum() >= 0.9 * 1200
    assert sum(suspect.suggested == train.labels[suspect.id] for suspect in top) >= 0.9 * 1200


@pytest.mark.parametrize(
    "options", [{}, {"metric": "l1"}, {"metric": "cosine"}, {"features": "gradients"}, {"kind": "ivf"}, {"shards": 3}]
)
def test_planted_duplicates_and_leaks_are_all_found(options):
    sample, rng = load_sample(), np.random.default_rng(0)
    images, test = sample.images[:1000].copy(), load_sample("test").images[:100].copy()
    pair, many, near_pair, near_many, blank = np.split(rng.permutation(1000)[:84], [2, 42, 44, 69])
    for group in (pair, many, near_pair, near_many):
        images[group] = images[group[0]]
    images[near_pair], images[near_many] = noisy(images[near_pair], rng), noisy(images[near_many], rng)
    images[blank] = 0
    sources = np.setdiff1d(np.arange(1000), np.concatenate([pair, many, near_pair, near_many, blank]))[:2]
    test[[5, 50, 70]] = images[sources[0]], noisy(images[sources[1]], rng), images[blank[0]]

    found = audit(Index.build(images, sample.labels[:1000], **options), test)
    planted = {(tuple(sorted(group)), True) for group in (pair, many, blank)}
    planted |= {(tuple(sorted(group)), False) for group in (near_pair, near_many)}
    assert {(group.ids, group.exact) for group in found.duplicates} == planted
    leaks = [(leak.position, leak.id, leak.exact) for leak in found.leaks]
    assert leaks == [(5, sources[0], True), (70, blank.min(), True), (50, sources[1], False)]


@given(st.integers(0, 2**16), st.integers(2, 150), st.sampled_from([0, 1]))
def test_groups_are_those_of_brute_force(seed, count, near):
    points = np.random.default_rng(seed).choice([0, 1, 2, 5, 6, 9, 20], (count, 1))
    found = audit(Index.build(points, np.zeros(count, int)), near_distance=near)
    component = connected_components(oracle.distances(points, points, "l2") <= near)[1]
    groups = {tuple(np.flatnonzero(component == number)) for number in np.flatnonzero(np.bincount(component) > 1)}
    assert {group.ids for group in found.duplicates} == groups
    assert all(group.exact == (np.ptp(points[list(group.ids)]) == 0) for group in found.duplicates)


def test_a_suspect_comes_with_its_evidence_and_its_id_feeds_remove():
    vectors, numbers = clusters([30, 30])
    labels = np.array(["cat", "dog"])[numbers]
    labels[40] = "cat"
    index = Index.build(vectors, labels, names=[f"{row}.png" for row in range(60)])
    index.remove([0, 1, 35])  # ids are no longer rows
    found = audit(index)
    (suspect,) = found.suspects
    assert dataclasses.astuple(suspect)[:4] == (40, "40.png", "cat", "dog")
    others = index.ids[oracle.nearest(vectors[index.ids], vectors[index.ids], 21, "l2")[0][:, 1:]]
    assert suspect.neighbors == tuple(others[index.ids == 40][0])
    against = 20 + (others == 40).sum()
    assert suspect.score == against / (against + 2)
    assert (found.count, found.duplicates, found.leaks) == (57, (), None)
    index.remove(suspect.id)
    assert audit(index).suspects == ()


def test_copies_with_conflicting_labels_show_both_and_only_the_wrong_one_is_suspect():
    vectors, labels = clusters([30, 30])
    vectors[45] = vectors[3]
    found = audit(Index.build(vectors, labels, names=range(60)), vectors[3:5])
    assert [dataclasses.astuple(group) for group in found.duplicates] == [((3, 45), ("3", "45"), (0, 1), True, 0)]
    assert [suspect.id for suspect in found.suspects] == [45]
    assert json.loads(json.dumps(dataclasses.asdict(found)))["leaks"][1]["name"] == "4"


def test_small_classes_are_not_suspect_for_being_small():
    assert audit(Index.build(*clusters([2, 100, 3, 5, 100]))).suspects == ()


def test_a_label_that_occurs_once_among_another_class_is_suspect():
    vectors, labels = clusters([30, 30])
    labels[7] = 99
    assert [(suspect.id, suspect.suggested) for suspect in audit(Index.build(vectors, labels)).suspects] == [(7, 0)]


def test_mistakes_are_named():
    index = Index.build(*clusters([5, 5]))
    with pytest.raises(InvalidInputError, match="near_distance must be"):
        audit(index, near_distance=-1)
    with pytest.raises(InvalidInputError, match="shape"):
        audit(index, np.zeros((2, 7)))
    with pytest.raises(InvalidInputError, match="holds 1"):
        audit(Index.build([[1.0]], ["a"]))
