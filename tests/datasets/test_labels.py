from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nearvote.datasets.labels import from_text, limited


@given(st.lists(st.integers(-(10**17), 10**17), min_size=1))
def test_text_that_round_trips_is_integers(numbers):
    assert from_text(np.array([str(number) for number in numbers])).tolist() == numbers


@pytest.mark.parametrize("odd", ["007", "+1", "-0", "1.0", "1e3", "1_0", "NA", "\u0663", "9" * 30])
def test_one_label_that_does_not_makes_all_text(odd):
    assert from_text(np.array(["7", odd])).tolist() == ["7", odd]


@given(sizes=st.lists(st.integers(1, 40), min_size=1, max_size=12), data=st.data())
def test_a_limit_on_sorted_labels_gives_every_class_its_share(sizes, data):
    labels = np.repeat(np.arange(len(sizes))[::-1], sizes)
    limit = data.draw(st.integers(len(sizes), len(labels)))
    rows = limited(labels, limit)
    assert len(rows) == limit
    assert (np.diff(rows) > 0).all()
    kept, had = Counter(labels[rows].tolist()), Counter(labels.tolist())
    assert kept.keys() == had.keys()
    assert max((kept[label] - 1) / had[label] for label in had) <= min(kept[label] / had[label] for label in had)


def test_sorted_parts_laid_end_to_end_count_as_sorted():
    labels = np.tile(np.repeat(np.arange(5), 20), 2)
    assert Counter(labels[limited(labels, 10)].tolist()) == dict.fromkeys(range(5), 2)


@pytest.mark.parametrize("odds", [[0.1] * 10, [0.95, 0.05]])
def test_a_limit_on_shuffled_labels_takes_the_first_rows(odds):
    labels = np.random.default_rng(0).choice(len(odds), 500, p=odds)
    assert limited(labels, 7).tolist() == list(range(7))
