import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

from nearvote.evaluation import scores, tables


@given(st.integers(1, 10_000).flatmap(lambda count: st.tuples(st.integers(0, count), st.just(count))))
def test_the_accuracy_interval_is_wilsons(case):
    expected = binomtest(*case).proportion_ci(method="wilson")
    assert scores.accuracy_interval(*case) == pytest.approx(tuple(expected), abs=1e-12)


@pytest.mark.parametrize(("lost", "gained"), [(0.002, 0), (0.004, 0.002), (0.02, 0.02), (0.1, 0.01)])
@pytest.mark.parametrize("count", [100, 2000])
def test_the_paired_interval_holds_the_true_loss_95_times_in_100(lost, gained, count):
    draws = np.random.default_rng(0).random((1000, count))
    intervals = [scores.loss_interval((draw < lost) | (draw > 0.5), draw >= 0.5 - gained) for draw in draws]
    assert np.mean([low <= lost - gained <= high for low, high in intervals]) >= 0.935


def test_pairing_is_far_tighter_than_either_accuracy_yet_never_certain():
    right = np.arange(2000) % 2 == 0
    low, high = scores.loss_interval(right, right)
    alone = scores.accuracy_interval(1000, 2000)
    assert 0 < high == -low < (alone.high - alone.low) / 20


def test_recall_counts_a_tie_as_found():
    exact = np.array([[1.0, 2.0], [0.0, 5.0]])
    assert scores.recall_by_distance(np.array([[2.0, 2.0], [5.0, 5.1]]), exact) == 0.75


def test_the_frontier_keeps_equals_and_drops_the_beaten():
    assert scores.frontier([1, 2, 2, 3, 1, 3], [9, 8, 8, 5, 8, 4]) == [True, True, True, True, False, False]


@given(st.lists(st.tuples(st.sampled_from(["a", "bb", "c", "猫"]), st.sampled_from(["a", "bb", "ddd"])), min_size=1))
def test_class_scores_and_confusion_equal_scikit_learns(pairs):
    truth, predicted = (np.array(labels) for labels in zip(*pairs, strict=True))
    found = scores.class_scores(truth, predicted)
    expected = precision_recall_fscore_support(
        truth, predicted, labels=found.classes, average=None, zero_division=np.nan
    )
    np.testing.assert_allclose([found.precision, found.recall, found.f1, found.support], expected)
    some = np.unique([truth[0], "a", "ddd"])
    np.testing.assert_array_equal(
        scores.confusion(truth, predicted, some), confusion_matrix(truth, predicted, labels=some)
    )


def test_numbers_read_well():
    assert list(map(tables.figure, (0, 0.04567, 1, 99.99, 123456.7))) == ["0", "0.0457", "1.00", "100", "123,457"]


def test_a_printed_command_is_safe_to_paste():
    line = tables.command_line("set", "my $(dir)", recall=1.0, max_distance=2.5, balance=False, size=(2, 3), k=None)
    assert line == "nearvote set 'my $(dir)' --recall 1 --max-distance 2.5 --no-balance --size 2x3"
