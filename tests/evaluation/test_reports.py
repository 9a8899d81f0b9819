import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from nearvote.client import Client
from nearvote.contract import StorageError
from nearvote.datasets import Dataset, load
from nearvote.evaluation import evaluate
from nearvote.evaluation.reports import write_audit_report, write_evaluation_report, write_tuning_report
from nearvote.evaluation.reports.gallery import Gallery
from nearvote.index import Index, audit, tune
from nearvote.server import running
from tests.evaluation.browser import chromium
from tests.evaluation.support import save_pictures

pytestmark = pytest.mark.usefixtures("brief_timing")

HOSTILE = [
    "<script>window.ran=1</script>",
    "$x^$",
    '"><img src=x.png onerror=window.ran=1>',
    "猫 & {{ 7*7 }}",
    "w" * 300,
]


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def pages(clothes, tmp_path_factory, brief_timing):
    """Each report, with every text that a user controls made hostile."""
    folder = tmp_path_factory.mktemp("pages")
    images = np.concatenate([clothes[0].images[:150], clothes[0].images[:10], clothes[1].images[:5]])
    labels = np.resize(HOSTILE, len(images))
    index = Index.build(images, labels, names=[f"{label}{row}" for row, label in enumerate(labels)])
    test = Dataset(clothes[1].images[:60], labels[:60], labels[:60])
    write_evaluation_report(
        evaluate(dict.fromkeys(HOSTILE, index), test, max_loss=99, recall=[1]), folder / "evaluation.html"
    )
    write_audit_report(audit(index, test.images), index, folder / "audit.html", test=test)
    tuning = tune(images, labels, k=[1, 3], folds=2, metric="l2", weights="uniform")
    trials = tuple(replace(trial, features=name) for name in HOSTILE for trial in tuning.trials)
    write_tuning_report(replace(tuning, trials=trials), folder / "tuning.html")
    return folder


@pytest.mark.parametrize("width", [1200, 360])
@pytest.mark.parametrize("name", ["evaluation", "tuning", "audit"])
def test_a_report_loads_nothing_keeps_labels_as_text_and_fits_the_screen(tab, pages, name, width):
    assert tab.open(pages / f"{name}.html", width) == []
    assert tab.evaluate("[window.ran, document.scripts.length]") == [None, 0]
    assert all(label in tab.evaluate("document.body.textContent") for label in HOSTILE)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.evaluate("[...document.images].every(image => image.naturalWidth === 28)")
    if name != "audit":
        legend = tab.evaluate("[...document.querySelectorAll('.legend, .plot')].map(e => e.innerText).join()")
        assert all(label in legend for label in HOSTILE)
        assert "Accuracy" in tab.evaluate("[...document.querySelectorAll('svg text')].map(text => text.textContent)")
        assert tab.evaluate("document.querySelector('#frontier, #winner').getBBox().width") > 0


def test_the_browser_would_notice_a_load_and_a_script(tab, tmp_path):
    (tmp_path / "bad.html").write_text("".join(HOSTILE) + "<img src=y.png>", "utf-8")
    assert (tmp_path / "y.png").as_uri() in tab.open(tmp_path / "bad.html", 800)
    assert tab.evaluate("window.ran") == 1


def shown_images(page):
    encoded = re.findall(r'src="data:image/png;base64,([^"]+)"', page.read_text("utf-8"))
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in encoded]


def test_the_pictures_are_the_mean_and_the_surest_mistake_with_its_neighbours(clothes, tmp_path):
    (train, test), page = clothes, tmp_path / "page.html"
    index = Index.build(train.images[:300], train.labels[:300])
    write_evaluation_report(evaluate({"a": index}, test, limit=100), page)
    mean, query, centred, mistake, *neighbors = shown_images(page)

    np.testing.assert_allclose(mean, train.images[:300].mean(axis=0), atol=0.5)
    np.testing.assert_array_equal(query, test.images[0])
    assert np.corrcoef(centred.ravel(), (query - mean.astype(float)).ravel())[0, 1] > 0.999
    votes = index.classify(test.images[:100])
    (row,) = np.flatnonzero((test.images[:100] == mistake).all(axis=(1, 2)))
    wrong = votes.labels != test.labels[:100]
    assert wrong[row]
    assert votes.confidence[row] == votes.confidence[wrong].max()
    np.testing.assert_array_equal(neighbors[:5], train.images[votes.neighbors.ids[row]])


@pytest.mark.parametrize("source", ["folder", "arrays"])
def test_pictures_come_from_the_training_split_and_are_never_the_wrong_ones(clothes, tmp_path, source):
    order = np.argsort(clothes[0].labels[:80], kind="stable")  # so that a limit picks other rows than the first
    labels = np.unique(clothes[0].labels[order], return_inverse=True)[1]
    for name, images in {"right": clothes[0].images[order], "wrong": clothes[1].images[:80]}.items():
        if source == "folder":
            save_pictures(tmp_path / name / "train", images, labels)
        else:
            (tmp_path / name).mkdir()
            np.savez(tmp_path / name / "set.npz", images=images, labels=labels)
    train = load(tmp_path / "right", limit=40)
    index = Index.build(train.images, train.labels, names=train.names, features="gradients")
    names = {row: None if train.names is None else train.names[row] for row in (1, 20, 39)}

    with running({"a": index}) as server, Client(server.address) as client:
        for classifier in (index, client):
            found = Gallery(classifier, tmp_path / "right", {}).references(names)
            np.testing.assert_array_equal([found[row] for row in names], train.images[list(names)])
            assert Gallery(classifier, tmp_path / "wrong", {}).references(names) == {}


def test_many_classes_of_plain_vectors_make_a_small_page(tmp_path):
    points = np.random.default_rng(0).random((2000, 3))
    labels = np.arange(1000)
    result = evaluate({"a": Index.build(points[:1000], labels, k=1)}, Dataset(points[1000:], labels))
    write_evaluation_report(result, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "984 more are not shown" in page
    assert "<img" not in page
    assert len(page) < 400_000
    with pytest.raises(StorageError, match="absent"):
        write_evaluation_report(result, tmp_path / "absent" / "page.html")


def test_a_name_does_not_make_the_report_read_a_picture_outside_the_data(clothes, tmp_path):
    images = clothes[0].images
    save_pictures(tmp_path / "data", images[2:6], "aabb")
    outside = save_pictures(tmp_path, images[:2], ["private"] * 2)
    names = {0: str(outside[0]), 1: "../private/002.png"}
    index = Index.build(images[:2], ["a", "b"], features="gradients", k=1)
    assert Gallery(index, tmp_path / "data", {}).references(names) == {}
