import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.calibration import calibration_curve

from nearvote.client import Client
from nearvote.contract import InvalidInputError
from nearvote.datasets import SAMPLE, load
from nearvote.evaluation import evaluate
from nearvote.evaluation.reliability import calibration_error, threshold
from nearvote.evaluation.reports import write_evaluation_report
from nearvote.features import DEFAULT_ENCODER
from nearvote.index import Index
from nearvote.server import running
from tests.evaluation.support import save_pictures

pytestmark = pytest.mark.usefixtures("brief_timing")


@given(st.integers(0, 2**32), st.integers(1, 200))
def test_the_calibration_error_matches_scikit_learns_curve(seed, count):
    rng = np.random.default_rng(seed)
    confidence, right = rng.random(count), rng.random(count) < 0.7
    accuracy, mean = calibration_curve(right, confidence, pos_label=True, n_bins=10)
    counts = np.histogram(confidence, 10, (0, 1))[0]
    assert calibration_error(confidence, right) == pytest.approx(np.abs(accuracy - mean) @ counts[counts > 0] / count)


@given(st.integers(0, 2**32), st.integers(1, 60), st.sampled_from([0.5, 0.9, 1]))
def test_the_threshold_is_the_lowest_that_reaches_the_precision(seed, count, precision):
    rng = np.random.default_rng(seed)
    confidence = rng.integers(9, size=count) / 8
    right = rng.random(count) < confidence
    reaching = [cut for cut in confidence if right[confidence >= cut].mean() >= precision]
    found = threshold(confidence, right, precision)
    assert (found and found.confidence) == min(reaching, default=None)
    if found:
        kept = confidence >= found.confidence
        assert (found.kept, found.precision) == (kept.mean(), right[kept].mean())


@pytest.mark.parametrize("split", ["test", "lone folder"])
def test_an_evaluation_judges_confidence_alike_through_a_server(split, clothes, tmp_path):
    index, data = Index.build(clothes[0][:500], k=10), SAMPLE
    if split == "lone folder":
        save_pictures(data := tmp_path / "held", clothes[1].images[:100], clothes[1].labels[:100])
    with running({"a": index}) as server, Client(server.address, "a") as client:
        result = evaluate({"here": index, "there": client}, data, limit=100, precision=0.9)
    truth, votes = result.runs[0].queries.labels, index.classify(result.runs[0].queries)
    right = votes.labels == truth
    for setting in result.settings:
        assert setting.top3_accuracy == (votes.top(3)[0] == truth[:, None]).any(axis=1).mean() > setting.accuracy
        assert setting.calibration_error == pytest.approx(calibration_error(votes.confidence, right))
        assert right[votes.confidence >= setting.threshold.confidence].mean() >= 0.9
    write_evaluation_report(evaluate({"a": index}, data, limit=100, precision=0.9), page := tmp_path / "page.html")
    assert all(mark in page.read_text() for mark in ('id="reliability"', 'id="threshold"', "Threshold for 90% right"))


def test_an_encoder_is_swept_over_efforts_and_not_recalls(clothes, data_dir, tmp_path):
    for split, data in zip(("train", "test"), clothes, strict=True):
        save_pictures(tmp_path / "data" / split, data.images[:12], data.labels[:12])
    index = Index.build(load(tmp_path / "data"), features=DEFAULT_ENCODER)
    result = evaluate({"mine": index}, tmp_path / "data", sweep=True)
    assert [(s.target, s.effort, s.recall) for s in result.settings] == [
        ("mine", "balanced", 1),
        ("effort fast", "fast", 1),
    ]
    write_evaluation_report(result, page := tmp_path / "page.html")
    assert all(words in page.read_text() for words in ("mine (balanced)", "Accuracy against throughput"))
    assert [s.effort for s in evaluate({"mine": index}, tmp_path / "data", effort=["plain"]).settings] == [
        "balanced",
        "plain",
    ]


@pytest.mark.parametrize(
    ("options", "message"), [({"precision": 95}, "such as 0.95"), ({"effort": ["fast"]}, "an encoder")]
)
def test_mistakes_are_named(options, message, clothes):
    with pytest.raises(InvalidInputError, match=message):
        evaluate({"a": Index.build(clothes[0][:50])}, SAMPLE, limit=10, **options)
