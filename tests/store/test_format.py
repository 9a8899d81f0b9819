"""Indexes as formats 1 and 2 store them. Every later release must open them and give these answers.

Never rebuild them.
"""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from nearvote.datasets import load_sample
from nearvote.index import Index
from tests import oracle

STORED = Path(__file__).parent
ANSWERS = {
    f"{path.parent.name}/{name}": answers
    for path in sorted(STORED.glob("format-*/answers.json"))
    for name, answers in json.loads(path.read_text(encoding="utf-8")).items()
}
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
    if "known" in expected:
        assert votes.known.tolist() == expected["known"]


def held(index):
    ids, digest = index.ids, hashlib.sha256(index.vectors_of(index.ids).astype("<f8").tobytes())
    digest.update(b"".join(index.pictures_of(ids) or []))
    return {
        "labels": dict(zip(map(str, ids.tolist()), index.labels_of(ids).tolist(), strict=True)),
        "names": None if (names := index.names_of(ids)) is None else names.tolist(),
        "attributes": {name: values.tolist() for name, values in index.attributes_of(ids).items()},
        "vectors and pictures": digest.hexdigest(),
    }


@pytest.mark.parametrize("name", [name for name in ANSWERS if "held" in ANSWERS[name]])
def test_a_stored_index_holds_all_that_it_was_given_also_after_a_compaction(name, tmp_path):
    with Index.open(shutil.copytree(STORED / name, tmp_path / "index"), writable=True) as index:
        assert held(index) == ANSWERS[name]["held"]
        for request_id, ids in ANSWERS[name]["receipts"].items():
            assert index.add(queries(1), "again", request_id=request_id).tolist() == ids
        index.compact()
    assert held(Index.open(tmp_path / "index")) == ANSWERS[name]["held"]


def test_a_stored_empty_index_keeps_the_options_of_its_build(tmp_path):
    with Index.open(shutil.copytree(STORED / "format-2/empty", tmp_path / "index"), writable=True) as index:
        assert len(index) == 0
        assert index.add(queries(), ["a", "b", "c", "d"]).tolist() == [0, 1, 2, 3]
        assert (index.info().metric, index.info().k, index.info().keeps_pictures) == ("l1", 3, True)
        assert index.search(queries(), 1).labels.ravel().tolist() == ["a", "b", "c", "d"]


def test_pictures_are_decoded_as_they_were_also_once_it_is_saved_again(tmp_path):
    white_on_nothing = Image.merge("LA", [Image.new("L", (14, 14), 255), Image.fromarray(queries(1)[0])])
    Index.open(STORED / "format-1/flat").save(tmp_path / "again")
    for index in map(Index.open, (STORED / "format-1/flat", tmp_path / "again")):
        blank = index.search(np.full((14, 14), 255, np.uint8))
        assert (index.search(white_on_nothing).distances == blank.distances).all()


@pytest.mark.parametrize("name", [name for name in ANSWERS if not name.endswith(("gradients", "learned"))])
def test_the_stored_tables_still_find_the_true_neighbours(name):
    index = Index.open(STORED / name)
    references = load_sample().images[index.ids, ::2, ::2]
    positions, distances = oracle.nearest(references, queries(200), 10, index.info().metric)
    assert (index.search(queries(200), 10, recall=1).ids == index.ids[positions]).all()
    assert (index.search(queries(200), 10, recall=0.9).distances <= distances[:, -1:] + 1e-9).mean() > 0.87


@every_index
def test_a_stored_index_can_be_changed(name, tmp_path):
    folder = shutil.copytree(STORED / name, tmp_path / "index")
    with Index.edit(folder) as index:
        ids = index.add(queries(), ["new"] * 4)
    assert Index.open(folder).search(queries(), 1, recall=1).ids.ravel().tolist() == ids.tolist()
