"""Indexes as format 1 stores them. Every later release must open them and give these answers: never rebuild them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nearvote.datasets import load_sample
from nearvote.index import Index
from tests import oracle

STORED = Path(__file__).parent / "format-1"
ANSWERS = json.loads((STORED / "answers.json").read_text(encoding="utf-8"))
every_index = pytest.mark.parametrize("name", ANSWERS)


def queries(count=4):
    """The indexes hold the sample's first training images, thinned like these."""
    return load_sample("test").images[:count, ::2, ::2]


@every_index
@pytest.mark.parametrize("mmap", [False, True])
def test_a_stored_index_gives_its_answers(name, mmap):
    index, expected = Index.open(STORED / name, mmap=mmap), ANSWERS[name]
    votes = index.classify(queries(), recall=1)
    assert (index.info().kind, len(index)) == (expected["kind"], expected["count"])
    assert votes.labels.tolist() == expected["labels"]
    assert votes.neighbors.ids.tolist() == expected["ids"]
    assert (None if votes.neighbors.names is None else votes.neighbors.names.tolist()) == expected["names"]
    np.testing.assert_allclose(votes.neighbors.distances, expected["distances"], rtol=1e-12)


def test_pictures_are_decoded_as_they_were_also_once_it_is_saved_again(tmp_path):
    white_on_nothing = Image.merge("LA", [Image.new("L", (14, 14), 255), Image.fromarray(queries(1)[0])])
    Index.open(STORED / "flat").save(tmp_path / "again")
    for index in map(Index.open, (STORED / "flat", tmp_path / "again")):
        blank = index.search(np.full((14, 14), 255, np.uint8))
        assert (index.search(white_on_nothing).distances == blank.distances).all()


@pytest.mark.parametrize("name", ["flat", "ivf", "sieve-l1", "sieve-l2", "sharded"])
def test_the_stored_tables_still_find_the_true_neighbours(name):
    index = Index.open(STORED / name)
    references = load_sample().images[index.ids, ::2, ::2]
    positions, distances = oracle.nearest(references, queries(200), 10, index.info().metric)
    assert (index.search(queries(200), 10, recall=1).ids == index.ids[positions]).all()
    assert (index.search(queries(200), 10, recall=0.9).distances <= distances[:, -1:] + 1e-9).mean() > 0.87


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_index_can_be_changed(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    with Index.edit(folder) as index:
        ids = index.add(queries(), ["new"] * 4)
    assert Index.open(folder).search(queries(), 1, recall=1).ids.ravel().tolist() == ids.tolist()
