"""Indexes of an encoder's embeddings, as they start empty and are rebuilt."""

import numpy as np
import pytest
from PIL import Image

from nearvote.index import Index, rebuild
from tests.features.models import dinov2, saved

PHOTOS = [Image.fromarray(one) for one in np.random.default_rng(0).integers(0, 256, (4, 300, 300, 3), np.uint8)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    saved(folder, dinov2())
    return str(folder)


@pytest.mark.parametrize("first", [PHOTOS[0].convert("L"), PHOTOS[0].resize((8, 8))], ids=["grey", "small"])
def test_an_odd_first_picture_does_not_shape_the_later_ones(model, first):
    taught = Index.build([], [], features=model, learn=False)
    taught.add(first, "a")
    built = Index.build(PHOTOS, list("abab"), features=model, learn=False)
    np.testing.assert_array_equal(taught.vectors_of(taught.add(PHOTOS, list("abab"))), built.vectors_of(built.ids))


def test_an_empty_start_keeps_the_size_and_greyness_that_were_asked_for(model):
    taught = Index.build([], [], features=model, size=12, grayscale=True)
    taught.add(PHOTOS[0], "a")
    assert taught.info().shape == (12, 12)


def test_another_effort_keeps_the_chosen_model(model, tmp_path):
    before = Index.build(PHOTOS, list("abab"), features=model, learn=False, keep_pictures=True)
    before.save(tmp_path)
    after = rebuild(tmp_path, effort="plain", learn=False)
    assert (after.features, after.effort) == (before.info().features, "plain")


@pytest.mark.parametrize("start", ["built", "rebuilt"])
def test_an_index_that_starts_small_votes_and_learns_as_it_grows(model, tmp_path, start):
    index = Index.build([], [], features=model, keep_pictures=True)
    index.add(PHOTOS[0], "a")
    (Index.build(PHOTOS[:1], ["a"], features=model) if start == "built" else index).save(tmp_path)
    if start == "rebuilt":
        rebuild(tmp_path)
    grown = Index.open(tmp_path)
    grown.add(PHOTOS[1:], list("bab"))
    assert grown.info().learned
    assert grown.search(PHOTOS[0]).ids.shape == (1, 4)
